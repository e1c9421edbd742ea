"""Two float32 operations in one instruction, from sm_100 on. Each operand has a value for each of the two."""

from collections.abc import Sequence

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction
from tcsched._tvm.aliases import PrimExpr

Pair = Sequence[PrimExpr]


def add(kernel: KernelBuilder, a: Pair, b: Pair) -> Pair:
    return _operation(kernel, "add", a=a, b=b)


def fma(kernel: KernelBuilder, a: Pair, b: Pair, c: Pair) -> Pair:
    return _operation(kernel, "fma", a=a, b=b, c=c)


def _operation(kernel: KernelBuilder, name: str, **operands: Pair) -> Pair:
    result, names = kernel.registers("pair", 2, "float32"), ", ".join(operands)
    packing = "".join(f"mov.b64 {operand}, {{{operand}}}; " for operand in operands)
    text = f".reg .b64 {names}; {packing}{name}.rn.f32x2 a, {names}; mov.b64 {{result}}, a;"
    instruction(kernel, text, result=Written(result), pure=True, **operands)
    return result
