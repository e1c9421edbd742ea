"""Writes one kernel's body. A value is computed when it is first needed, and reused until its scope ends."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tcsched._compiler.fallback.cuda.memory import (
    VECTOR_BYTES,
    Access,
    Buffer,
    Vector,
    in_vectors,
    may_be_widened_past_the_end,
    packed,
    unpacked,
    vector_type,
)
from tcsched._compiler.fallback.cuda.syntax import C_TYPES, literal, operation
from tcsched._compiler.fallback.ir.checks import Check
from tcsched._compiler.fallback.ir.indices import Index, Number, index, term_range, variable
from tcsched._compiler.fallback.ir.tensors import placeholder, walk
from tcsched._compiler.fallback.ir.values import FALSE, TRUE, Value, all_of, any_of, itemsize


def _index_type(low: int, high: int) -> str:
    return "int" if max(-low, high) < 2**31 else "long long"


def _type_of(x: Index) -> str:
    """One that no partial sum overflows."""
    ranges = [term_range(*term) for term in x.terms.items()]
    return _index_type(0, abs(x.constant) + sum(max(-low, high) for low, high in ranges))


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sizes: dict[Value, str] = {}  # the dynamic extents that the kernel needs
        self.checks: dict[Check, int] = {}  # the place of each one's flag
        self.shared_bytes = 0
        self._names: dict[object, str] = {}
        self._pending: dict[Value, Vector] = {}
        self._numbers = itertools.count()
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _define(self, c_type: str, text: str, prefix: str = "v") -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"{c_type} {name} = {text};")
        return name

    @contextlib.contextmanager
    def scope(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        outer, self._names = self._names, dict(self._names)
        self._depth += 1
        yield
        self._depth -= 1
        self._names = outer
        self.line("}")

    def variable(self, name: str, text: str, extent: Number) -> Index:
        """A name for a C expression, which the caller knows to be from 0 to below `extent`."""
        result = variable(extent)
        for factor in result.factors():
            self._names[factor] = self._define(_index_type(0, factor.high), text, name)
        return result

    def leave_unless(self, condition: Value) -> None:
        if condition is not TRUE:
            self.line(f"if (!{self.name(condition)}) return;")

    @contextlib.contextmanager
    def loop(self, name: str, trips: Index, unroll: int = 1) -> Iterator[Index]:
        counter, end = f"count{next(self._numbers)}", self.index(trips)
        self.line(f"#pragma unroll {unroll}")
        with self.scope(f"for ({_index_type(0, trips.high)} {counter} = 0; {counter} < {end}; ++{counter})"):
            yield self.variable(name, counter, trips)

    def barrier(self) -> None:
        self.line("__syncthreads();")

    def shared(self, dtype: str, size: int) -> Buffer:
        buffer = Buffer(f"shared{next(self._numbers)}", dtype, index(size))
        self.shared_bytes += size * itemsize(dtype)
        self.line(f"__shared__ __align__({VECTOR_BYTES}) {buffer.c_type} {buffer.name}[{size}];")
        return buffer

    def opaque(self, dtype: str, text: str) -> Value:
        result = placeholder(dtype)
        self._names[result] = self._define(C_TYPES[dtype], text)
        return result

    def registers(self, initial: Sequence[Value]) -> list[Value]:
        """Variables that a loop may `assign` to, as its last statement."""
        return [self.opaque(each.dtype, name) for each, name in zip(initial, self.evaluate(initial), strict=True)]

    def assign(self, registers: Sequence[Value], new: Sequence[Value]) -> None:
        for register, name in zip(registers, self.evaluate(new), strict=True):
            self.line(f"{self._names[register]} = {name};")

    def evaluate(self, wanted: Sequence[Value]) -> list[str]:
        """Their names. All loads are issued first, so that their latencies overlap."""
        loads = [each for each in walk(wanted, self._names.__contains__) if each.op == "load"]
        for vector in in_vectors([Access(*each.args, each) for each in loads]):  # type: ignore[call-arg]
            self._pending.update((access.element, vector) for lane in vector for access in lane)
        for each in loads:
            self.name(each)
        return list(map(self.name, wanted))

    def store(self, accesses: Sequence[Access]) -> None:
        accesses = [access for access in accesses if access.guard is not FALSE]
        self.evaluate([part for access in accesses for part in (access.element, access.guard)])
        for vector in in_vectors(accesses):
            lanes = [lane[0] for lane in vector]
            buffer, elements = lanes[0].buffer, [self.name(each.element) for each in lanes]
            address, guards = self._address(lanes[0]), [each.guard for each in lanes]
            if len(lanes) == 1:
                self.line(f"{self._if(guards[0])}*({address}) = {elements[0]};")
                continue
            whole = f"*({vector_type(buffer.dtype, len(lanes))}*)({address}) = {packed(elements, buffer.dtype)};"
            self._whole_or_lanes(guards, whole, [f"({address})[{at}] = {each};" for at, each in enumerate(elements)])

    def _if(self, guard: Value) -> str:
        return "" if guard is TRUE else f"if ({self.name(guard)}) "

    def _address(self, access: Access) -> str:
        return f"{access.buffer.name} + {self.index(access.offset - access.offset.constant)} + {access.offset.constant}"

    def _whole_or_lanes(self, guards: Sequence[Value], whole: str, lanes: Sequence[str]) -> None:
        """A vector that straddles an end is accessed an element at a time."""
        tests = list(map(self._if, guards))
        self.line(f"{self._if(all_of(*guards))}{whole}")
        if len(set(guards)) > 1:
            self.line(f"else {{ {' '.join(test + lane for test, lane in zip(tests, lanes, strict=True))} }}")

    def _load(self, x: Value) -> None:
        vector = self._pending.get(x) or [[Access(*x.args, x)]]  # type: ignore[call-arg]
        for access in itertools.chain(*vector):
            self._pending.pop(access.element, None)
        guards = [any_of(*(access.guard for access in lane)) for lane in vector]
        buffer, width, address = vector[0][0].buffer, len(vector), self._address(vector[0][0])
        if may_be_widened_past_the_end(vector[0][0], width):
            address = f"{buffer.name} + hidden({self.index(vector[0][0].offset)})"
        c_type = C_TYPES[buffer.dtype]
        if width == 1:
            names = [self._define(c_type, self._guarded(guards[0], f"*({address})", "0"))]
        else:
            kind = vector_type(buffer.dtype, width)
            read = f"*(const {kind}*)({address})"
            # An aligned vector of such a buffer is inside it if any of its elements is.
            if len(set(guards)) == 1 or buffer.size.is_multiple_of(width):
                name = self._define(kind, "{}")
                self.line(f"{self._if(any_of(*guards))}{name} = {read};")
                names = [self._define(c_type, each) for each in unpacked(name, buffer.dtype, width)]
            else:
                names = [self._define(c_type, "0") for _ in vector]
                parts = zip(names, unpacked("whole", buffer.dtype, width), strict=True)
                whole = f"{{ {kind} whole = {read}; {' '.join(f'{name} = {part};' for name, part in parts)} }}"
                self._whole_or_lanes(guards, whole, [f"{name} = ({address})[{at}];" for at, name in enumerate(names)])
        self._names.update((access.element, name) for lane, name in zip(vector, names, strict=True) for access in lane)

    def _guarded(self, guard: Value, text: str, otherwise: str) -> str:
        return text if guard is TRUE else f"{self.name(guard)} ? {text} : {otherwise}"

    def index(self, x: Index) -> str:
        """A C expression of a type that holds it."""
        if not x.terms:
            return f"({x.constant})"
        if x.key not in self._names:
            c_type = _type_of(x - x.constant)
            terms = sorted(x.terms.items(), key=lambda term: [factor.serial for factor in term[0]])
            products = [
                f"({c_type})" + " * ".join([*map(self.name, monomial), *[f"({factor})"] * (factor != 1)])
                for monomial, factor in terms
            ]
            self._names[x.key] = self._define(c_type, " + ".join(products), "i")
        return f"(({_type_of(x)}){self._names[x.key]} + {x.constant})" if x.constant else self._names[x.key]

    def name(self, x: Value) -> str:
        pending = [x]  # A stack of our own, since a chain of operations may be longer than Python's.
        while pending:
            last = pending[-1]
            if last in self._names:
                pending.pop()
            elif last.op == "load":
                self._load(last)
            elif last.op in ("constant", "size"):
                is_size = last.op == "size"
                self._names[last] = self.sizes.setdefault(last, f"size{len(self.sizes)}") if is_size else literal(last)
            elif needed := [arg for arg in last.args if isinstance(arg, Value) and arg not in self._names]:
                pending += reversed(needed)
            elif last.op in ("after", "set_flag"):
                self._names[last] = self._names[last.args[0]]
                if last.op == "set_flag":
                    place = self.checks.setdefault(last.args[1], len(self.checks))
                    self.line(f"if ({self._names[last]}) flags[{place}] = 1;")
            else:
                c_type = _index_type(last.low, last.high) if last.dtype == "index" else C_TYPES[last.dtype]
                self._names[last] = self._define(c_type, self._expression(last, list(map(self._argument, last.args))))
        return self._names[x]

    def _argument(self, arg: Any) -> str:
        return self.index(arg) if isinstance(arg, Index) else self.name(arg)

    def _expression(self, x: Value, args: list[str]) -> str:
        if x.op == "not_negative":
            return f"{args[0]} >= 0"
        if x.op in ("index", "data"):
            return args[0]
        if x.op == "quotient":
            dividend, divisor = x.args
            c_type = _index_type(dividend.low, max(dividend.high, divisor.high))
            by = args[1] if divisor.low > 0 else f"maximum<{c_type}>({args[1]}, 1)"
            if dividend.low < 0:
                return f"integer_floor_divide<{c_type}>({args[0]}, {by})"
            return f"(unsigned {c_type}){args[0]} / (unsigned {c_type}){by}"
        return f"{args[0]} ? {args[1]} : {args[2]}" if x.dtype == "index" else operation(x, args)

    def parameters(self) -> list[str]:
        """Those after the tensors. The flags are volatile, since many threads may set one."""
        sizes = [f"{_index_type(0, size.high)} {name}" for size, name in self.sizes.items()]
        return sizes + ["volatile unsigned char* flags"] * bool(self.checks)
