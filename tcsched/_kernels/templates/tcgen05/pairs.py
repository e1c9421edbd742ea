"""An epilogue's arithmetic on two outputs at once. From sm_100, one instruction adds or multiplies a pair of floats."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._kernels.templates.gemm.activations import ACTIVATIONS, function_name, pair_function
from tcsched._kernels.templates.gemm.device_steps import unsaturated
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.output import Destination
from tcsched._tvm.aliases import PrimExpr

_STEP_OF_FUNCTION = {function_name(step): step for step in ACTIVATIONS}


def finish_in_pairs(
    kernel: KernelBuilder,
    destination: Destination,
    accumulators: Sequence[PrimExpr],
    extras: Sequence[Sequence[PrimExpr]],
) -> list[PrimExpr]:
    """As `Destination.finish`, for an even number of accumulators."""
    outputs = [destination.epilogue(value, [extra[at] for extra in extras]) for at, value in enumerate(accumulators)]
    return _in_pairs(kernel, outputs)


def combine_in_pairs(kernel: KernelBuilder, destination: Destination, runs: Sequence[list[PrimExpr]]) -> list[PrimExpr]:
    """As `Destination.combine`."""
    return _in_pairs(kernel, list(map(destination.gate, *runs))) if destination.gate else runs[0]


def _in_pairs(kernel: KernelBuilder, outputs: Sequence[PrimExpr]) -> list[PrimExpr]:
    pairs = (_paired(kernel, outputs[first : first + 2]) for first in range(0, len(outputs), 2))
    return [kernel.let("result", unsaturated(value)) for pair in pairs for value in pair]


def _paired(kernel: KernelBuilder, expressions: Sequence[PrimExpr]) -> list[PrimExpr]:
    """Two expressions of one form. Each node that has a paired function is computed now, into a register."""
    nodes: tuple[list[tuple[str, PrimExpr, list[PrimExpr]]], ...] = ([], [])

    def with_registers(expression: PrimExpr, taken: list[tuple[str, PrimExpr, list[PrimExpr]]]) -> PrimExpr:
        def replacement(node: PrimExpr) -> PrimExpr:
            if not (found := _step_and_operands(node)):
                return node
            (register,) = kernel.registers("paired", 1, "float32")
            taken.append((found[0], register, found[1]))
            return register

        return tvm_ffi.structural_map(expression, [(tvm.ir.Call, replacement), (tirx.Add, replacement)])

    rest = [with_registers(expression, taken) for expression, taken in zip(expressions, nodes, strict=True)]
    # Operands come before the nodes that use them.
    for (step, low, low_operands), (_, high, high_operands) in zip(*nodes, strict=True):
        name, source = pair_function(step)
        operands = [value for pair in zip(low_operands, high_operands, strict=True) for value in pair]
        kernel.emit(tirx.Evaluate(cuda_func_call(name, low, high, *operands, source_code=source)))
    return rest


def _step_and_operands(node: PrimExpr) -> tuple[str, list[PrimExpr]] | None:
    if isinstance(node, tirx.Add):
        # A product is better fused with its sum.
        is_fused = isinstance(node.a, tirx.Mul) or isinstance(node.b, tirx.Mul)
        return ("add", [node.a, node.b]) if str(node.ty.dtype) == "float32" and not is_fused else None
    step = _STEP_OF_FUNCTION.get(getattr(node.args[0], "value", "")) if node.args else None
    return (step, [node.args[1]]) if step else None
