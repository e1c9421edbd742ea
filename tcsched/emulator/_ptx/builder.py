"""Gives names their rows and addresses, and collects the ops of one kernel."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tcsched._base.sizes import round_up
from tcsched.emulator._ptx.program import MODULE_DATA, SHARED_START, Address, Op, Program, Space
from tcsched.emulator._ptx.syntax import BITS, MAX_VARIABLE_BYTES, NAME, Declaration, Malformed, integer, literal

MAX_OPS = 1 << 19
MAX_LOCAL_BYTES = 512 * 1024

_SPECIAL = re.compile(
    r"%(?:n?(?:tid|ctaid|clusterid)\.[xyz]|cluster_n?cta(?:id\.[xyz]|rank)"
    r"|laneid|warpid|lanemask_(?:eq|lt|le|gt|ge)|dynamic_smem_size)"
)
_NAME_AND_OFFSET = re.compile(rf"({NAME})(?:\+(-?\w+)|(-\w+))?")


class Register(NamedTuple):
    row: int
    bits: int


@dataclass
class Scope:
    """The names of one pair of braces."""

    declared: dict[str, Declaration] = field(default_factory=dict)
    numbered: dict[str, Declaration] = field(default_factory=dict)  # %r<9>, under "%r"
    registers: dict[str, Register] = field(default_factory=dict)
    labels: dict[str, list[int]] = field(default_factory=dict)  # each list is the options of the jumps to it

    def declare(self, declaration: Declaration) -> None:
        (self.declared if declaration.count is None else self.numbered)[declaration.name] = declaration

    def find(self, name: str) -> Declaration | None:
        if name in self.declared:
            return self.declared[name]
        prefix = name.rstrip("0123456789")
        family, number = self.numbered.get(prefix), name[len(prefix) :]
        return family if family and 0 < len(number) < 10 and int(number) < (family.count or 0) else None


class Builder:
    def __init__(self, name: str, variables: dict[str, Declaration]) -> None:
        self.program = Program(name)
        self.scopes = [Scope(declared=variables)]
        self._constants: dict[tuple[bool, int], int] = {}
        self._locations: dict[Declaration, tuple[Space, int]] = {}
        self._dynamic_shared_align = 16
        self._last_temporary = -1
        self.true, self.zero = self.constant(-1), self.constant(0)
        self.carry = self.new_row(32)
        self.line, self.guard, self.negated = 0, self.true, False
        self.in_function = False

    def new_row(self, bits: int) -> int:
        row = self.program.rows
        self.program.rows += 2 if bits == 64 else 1
        return row

    def constant(self, value: int, bits: int = 32) -> int:
        key = (bits == 64, value % (1 << max(bits, 32)))
        if key not in self._constants:
            self._constants[key] = self.new_row(bits)
            self.program.constants.append((self._constants[key], *key))
        return self._constants[key]

    def special(self, name: str) -> int:
        """A row that the core fills for each block."""
        if name not in self.program.specials:
            self.program.specials[name] = self.new_row(32)
        return self.program.specials[name]

    def register(self, name: str) -> Register | None:
        for scope in reversed(self.scopes):
            if name in scope.registers:
                return scope.registers[name]
            if declaration := scope.find(name):
                if declaration.space != "reg":
                    return None
                bits = BITS[declaration.type]
                return scope.registers.setdefault(name, Register(self.new_row(bits), bits))
        return None

    def variable(self, name: str) -> Declaration:
        for scope in reversed(self.scopes):
            if name in scope.declared:
                return scope.declared[name]
        raise Malformed(f"{name[:60]} is not declared")

    def add_param(self, param: Declaration) -> None:
        program = self.program
        offset = round_up(program.param_bytes, param.align)
        program.param_bytes = offset + param.size
        if program.param_bytes > 32764:
            raise Malformed("a kernel's parameters may take 32764 bytes at most")
        program.param_types.append(param.type)
        program.params.append((offset, param.size))
        self._locations[param] = (Space.PARAM, offset)
        self.scopes[-1].declare(param)

    def location_of(self, variable: Declaration) -> tuple[Space, int]:
        """A variable gets its memory when it is first used, so another kernel's costs nothing."""
        if variable not in self._locations:
            self._locations[variable] = self._allocate(variable)
        return self._locations[variable]

    def _allocate(self, variable: Declaration) -> tuple[Space, int]:
        program = self.program
        if variable.external:
            raise Malformed(f"{variable.name} is defined in another module")
        if variable.space == "shared":
            address = round_up(SHARED_START + program.static_shared_bytes, variable.align)
            program.static_shared_bytes = min(address + variable.size - SHARED_START, MAX_VARIABLE_BYTES)
            return Space.SHARED, address
        if variable.space in ("local", "param"):  # the parameters of calls live in local memory
            address = round_up(program.local_bytes, variable.align)
            program.local_bytes = address + variable.size
            if program.local_bytes > MAX_LOCAL_BYTES:
                raise Malformed(f"a thread may have {MAX_LOCAL_BYTES} bytes of local memory at most")
            return Space.LOCAL, address
        size = BITS[variable.type] // 8
        data = b"".join(literal(value, variable.type).to_bytes(size, "little") for value in variable.values)
        offset = round_up(len(program.module_data), variable.align)
        if variable.space == "reg" or len(data) > variable.size or offset + variable.size > MAX_VARIABLE_BYTES:
            raise Malformed(f"cannot place {variable.name} in memory")
        program.module_data = program.module_data.ljust(offset, b"\0") + data.ljust(variable.size, b"\0")
        return Space.GLOBAL, MODULE_DATA + offset

    def _locate(self, name: str) -> Address:
        variable = self.variable(name)
        if variable.space == "shared" and variable.external:
            self._dynamic_shared_align = max(self._dynamic_shared_align, variable.align)
            return Address(Space.SHARED, self.special("dynamic shared memory"), False, 0)
        space, address = self.location_of(variable)
        return Address(space, self.special("shared memory") if space == Space.SHARED else self.zero, False, address)

    def address(self, operand: str, space: Space) -> Address:
        """Reads [register + offset], [variable + offset] or [number]."""
        if not operand.startswith("["):
            raise Malformed(f"{operand[:40]!r} is not an address")
        match = _NAME_AND_OFFSET.fullmatch(operand[1:-1])
        if not match:
            return Address(space, self.zero, False, literal(operand[1:-1], "u64"))
        offset = integer(match[2] or match[3] or "0")
        if register := self.register(match[1]):
            if register.bits < 32:
                raise Malformed(f"{match[1]} cannot hold an address")
            space = Space.LOCAL if space == Space.PARAM and self.in_function else space
            return Address(space, register.row, register.bits == 64, offset % 2**64)
        found = self._locate(match[1])
        within = {Space.PARAM: Space.LOCAL, Space.SHARED_CLUSTER: Space.SHARED}.get(space)
        if space != Space.GENERIC and found.space not in (space, within):
            raise Malformed(f"{match[1]} is not in {space.name.lower()} memory")
        return found._replace(offset=(found.offset + offset) % 2**64)

    def read(self, operand: str, type: str, *, or_wider: bool = False) -> int:
        """The row that holds an operand: a register, a number, or a variable's address."""
        bits = BITS[type]
        if register := self.register(operand):
            if register.bits == bits:
                return register.row
            if not (or_wider and register.bits > bits):
                raise Malformed(f"{operand} has {register.bits} bits, and .{type} has {bits}")
            return self.compute("cvt.u32.u64", 32, register.row) if register.bits == 64 else register.row
        if type == "pred":
            if operand == "%is_explicit_cluster":
                return self.special(operand)
            if operand.startswith("!") and not operand.startswith("!!"):
                return self.negate(self.read(operand[1:], type))
            return self.true if integer(operand) else self.zero
        if _SPECIAL.fullmatch(operand) and bits <= 32:
            return self.special(operand)
        if operand == "WARP_SZ":
            return self.constant(32, bits)
        if operand.startswith("%") and not self.register(operand):
            raise Malformed(f"unknown register {operand[:60]}")
        if not _NAME_AND_OFFSET.fullmatch(operand):
            return self.constant(literal(operand, type), bits)
        found = self.address(f"[{operand}]", Space.GENERIC)
        if found.space == Space.GENERIC:
            raise Malformed(f"{operand} is not an operand")
        if found.row == self.zero:
            return self.constant(found.offset, bits)
        row = self.compute("add.u32", 32, found.row, self.constant(found.offset))
        return self.compute("cvt.u64.u32", 64, row) if bits == 64 else row

    def target(self, operand: str, type: str, *, or_wider: bool = False) -> Register:
        """The register that an instruction writes. `_` and a missing operand throw the value away."""
        bits = BITS[type]
        register = Register(self.new_row(bits), bits) if operand in ("_", "") else self.register(operand)
        if not register:
            raise Malformed(f"{operand[:60]} is not a register")
        if register.bits != bits and not (or_wider and register.bits > bits):
            raise Malformed(f"{operand} has {register.bits} bits, and .{type} has {bits}")
        return register

    def emit(
        self,
        name: str,
        outputs: Sequence[int] = (),
        inputs: Sequence[int] = (),
        addresses: Sequence[Address] = (),
        options: Sequence[int] = (),
    ) -> Op:
        if len(self.program.ops) >= MAX_OPS:
            raise Malformed(f"the kernel has over {MAX_OPS} instructions")
        op = Op(name, self.line, self.guard, self.negated, list(outputs), inputs, addresses, list(options))
        self.program.ops.append(op)
        self._last_temporary = -1
        return op

    def compute(self, name: str, bits: int, *inputs: int, rounding: int = 0) -> int:
        """Emits an op whose result goes to a new row."""
        row = self.new_row(bits)
        self.emit(name, [row], inputs).rounding = rounding
        self._last_temporary = row
        return row

    def negate(self, predicate: int) -> int:
        return self.compute("xor.pred", 1, predicate, self.true)

    def assign(self, operand: str, type: str, row: int, *, or_wider: bool = False) -> None:
        """Puts a value into an instruction's destination. `row` must not be used again."""
        target = self.target(operand, type, or_wider=or_wider)
        if target.bits == 64 and BITS[type] < 64:
            row = self.compute("cvt.u64.s32" if type[0] == "s" else "cvt.u64.u32", 64, row)
        if row == self._last_temporary:
            self.program.ops[-1].outputs[0] = target.row
            self._last_temporary = -1
        elif type == "pred":
            self.emit("or.pred", [target.row], [row, row])
        else:
            self.emit("mov.u64" if target.bits == 64 else "mov.u32", [target.row], [row])

    def finish(self) -> Program:
        program = self.program
        program.dynamic_shared_start = round_up(SHARED_START + program.static_shared_bytes, self._dynamic_shared_align)
        return program
