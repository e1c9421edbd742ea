"""Walks a kernel's statements. Calls are inlined, so the core needs no stack."""

import math
import re
from functools import lru_cache

from tcsched._base.errors import Refused, unknown
from tcsched.emulator._ptx import (
    async_copies,
    clusters,
    comparisons,
    floats,
    integers,
    memory,
    moves,
    sync,
    tcgen05,
    tensor_cores,
)
from tcsched.emulator._ptx.builder import MAX_OPS, Builder, Scope
from tcsched.emulator._ptx.instruction import Decoder, Instruction, elements
from tcsched.emulator._ptx.program import Flow, Program, Source
from tcsched.emulator._ptx.syntax import (
    Block,
    Declaration,
    Function,
    Label,
    Malformed,
    Module,
    Statement,
    declarations,
    integer,
    read_body,
    read_module,
)

MAX_CALL_DEPTH = 8

_DECODERS: dict[str, Decoder] = {
    name: decoder
    for family in (integers, comparisons, moves, memory, clusters, async_copies, sync, tensor_cores, tcgen05)
    for name, decoder in family.DECODERS.items()
}
_module = lru_cache(maxsize=16)(read_module)


def kernel_names(ptx: str) -> list[str]:
    return [name for name, function in _module(ptx).functions.items() if function.is_entry]


def decode(ptx: str, name: str | None = None) -> Program:
    """Decodes one kernel of a module. Anything that the emulator does not know is refused, by name."""
    names = kernel_names(ptx)
    if not names:
        raise Refused("the PTX holds no kernel (.entry)")
    if name is None and len(names) > 1:
        raise Refused(f"the PTX holds {len(names)} kernels; pass name= with one of: {', '.join(names)}")
    if name is not None and name not in names:
        raise Refused(unknown("kernel", name, names))
    return _Walker(_module(ptx), name or names[0]).kernel()


def _parameters(text: str) -> list[Declaration]:
    params = [param for part in text.split(",") if text.strip() for param in declarations(part.strip())]
    if any(param.space != "param" for param in params):
        raise Malformed("parameters must be in .param space")
    return params


def _read_directives(text: str, program: Program) -> None:
    before, *directives = text.split(".")
    if before.strip():
        raise Malformed("cannot read the kernel's header")
    for directive in directives:
        name, *words = re.split(r"[\s,]+", directive.strip())
        values = [integer(word) for word in words]
        if name == "explicitcluster" and not values:
            program.explicit_cluster = True
            continue
        if not 1 <= len(values) <= 3 or not all(0 < value <= 1024 for value in values):
            raise Malformed(f"unknown directive .{name}, or values out of range")
        if name == "maxntid":
            program.max_threads = math.prod(values)
        elif name == "reqntid":
            program.required_block = (*values, 1, 1)[:3]
        elif name == "reqnctapercluster":
            program.required_cluster = (*values, 1, 1)[:3]
        elif name == "maxclusterrank":
            program.max_cluster_size = values[0]
        elif name == "maxnreg":
            program.max_registers = values[0]
        elif name not in ("minnctapersm", "maxnctapersm"):
            raise Malformed(f"unknown directive .{name}")


class _Walker:
    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.builder = Builder(name, module.variables)
        self.returns: list[list[int]] = []  # for each call being inlined, the label after it
        self.work = 0

    def kernel(self) -> Program:
        builder = self.builder
        function = self.module.functions[builder.program.name]
        builder.scopes.append(Scope())
        try:
            for param in _parameters(function.params):
                builder.add_param(param)
            _read_directives(function.directives, builder.program)
        except Malformed as error:
            raise error.at(function.line, builder.program.name) from None
        self.block([read_body(function), Statement(function.body_line + function.body.count("\n"), "exit")])
        return builder.finish()

    def block(self, block: Block) -> None:
        builder = self.builder
        scope = Scope(labels={item.name: [0] for item in block if isinstance(item, Label)})
        builder.scopes.append(scope)
        for item in block:
            if isinstance(item, Label):
                scope.labels[item.name][0] = len(builder.program.ops)
            elif isinstance(item, Statement):
                try:
                    self.statement(item)
                except Malformed as error:
                    raise error.at(*item) from None
            else:
                self.block(item)
        builder.scopes.pop()

    def statement(self, statement: Statement) -> None:
        builder = self.builder
        if statement.text.startswith("."):
            for declaration in [] if statement.text.startswith(".pragma") else declarations(statement.text):
                builder.scopes[-1].declare(declaration)
            return
        instruction = Instruction(statement.text)
        builder.line, builder.negated = statement.line, instruction.negated
        builder.guard = builder.target(instruction.guard, "pred").row if instruction.guard else builder.true
        builder.program.sources.append(Source(len(builder.program.ops), statement.line, instruction.opcode))
        if instruction.name in ("bra", "ret", "exit", "call"):
            instruction.take("uni")
            self.control(instruction)
        elif floats.handles(instruction):
            floats.arithmetic(builder, instruction)
        elif instruction.name in _DECODERS:
            _DECODERS[instruction.name](builder, instruction)
        else:
            raise Malformed(f"unknown instruction {instruction.name}")
        if instruction.modifiers:
            raise Malformed(f"unknown modifier .{instruction.modifiers[0]} of {instruction.name}")

    def jump(self, label: list[int]) -> None:
        op = self.builder.emit("divert")
        op.flow, op.options = Flow.JUMP, label

    def control(self, instruction: Instruction) -> None:
        if instruction.name == "call":
            self.call(instruction)
        elif instruction.name == "bra":
            (name,) = instruction.expect(1)
            labels = [scope.labels[name] for scope in self.builder.scopes if name in scope.labels]
            if not labels:
                raise Malformed(f"no label {name[:60]}")
            self.jump(labels[-1])
        else:
            instruction.expect(0)
            if instruction.name == "ret" and self.returns:
                self.jump(self.returns[-1])
            else:
                self.builder.emit("divert").flow = Flow.EXIT

    def call(self, instruction: Instruction) -> None:
        builder = self.builder
        first, second, third = instruction.expect(1, 3)
        results, name, arguments = (first, second, third) if first.startswith("(") else ("()", first, second)
        if name == "__assertfail":
            builder.emit("trap")
            return
        function = self.module.functions.get(name)
        if not function or function.is_entry:
            raise Malformed(f"calls {name[:60]}, which this module does not define")
        self.work += len(function.body) + 64
        if len(self.returns) >= MAX_CALL_DEPTH or self.work > 16 * MAX_OPS:
            raise Malformed("calls recurse, nest too deeply or are too many")
        after = [0]
        builder.negated = not builder.negated
        self.jump(after)
        outer = builder.scopes, builder.in_function
        builder.scopes = [builder.scopes[0], self.bind(function, results, arguments)]
        builder.in_function = True
        self.returns.append(after)
        self.block(read_body(function))
        self.returns.pop()
        builder.scopes, builder.in_function = outer
        after[0] = len(builder.program.ops)

    def bind(self, function: Function, results: str, arguments: str) -> Scope:
        """The function's parameters become other names for the caller's .param variables."""
        formal = _parameters(function.results) + _parameters(function.params)
        actual = [name for name in elements(results) + elements(arguments) if name]
        if len(formal) != len(actual):
            raise Malformed(f"the function has {len(formal)} parameters and results, not {len(actual)}")
        return Scope({param.name: self.builder.variable(name) for param, name in zip(formal, actual, strict=True)})
