"""Fusing as much of the chain after a GEMM as an epilogue can hold without losing precision.

The running value is float32, so a cast in the middle of a chain only keeps more than the model asked for. The loss to
guard against is in the tensors: a bias or a residual has the output's dtype, which may be narrower than the model's.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._base.sizes import bind
from tcsched._compiler.epilogue.chains import Link, chain_after
from tcsched._compiler.epilogue.gates import Gate, gates_after
from tcsched._compiler.epilogue.requantize import for_int8_output, without_first_division, without_last_division
from tcsched._compiler.epilogue.terms import Bias, Multiply, Operand, Residual, Round, Scale, Term, Unfit, merged
from tcsched._compiler.graph.deferred import DeferredArray
from tcsched._compiler.graph.exprs import as_constant, cast, dtype_of, is_float, op_name, simplified
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.gemms import GemmMatch
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.records import Workload

_WIDENINGS = {("float16", "float32"), ("int8", "float16"), ("int8", "float32"), ("int8", "int32")}


def with_epilogue(
    graph: Graph, match: GemmMatch, taken: Container[Expr], has_kernel: Callable[[Workload], bool]
) -> tuple[GemmMatch, list[Expr]]:
    """The GEMM with the longest epilogue that fits, and the variables that it covers. Channels are last.

    A gate after the whole chain joins it too, if the GPU then still `has_kernel`.
    """
    channels = simplified(bind(match.workload.output_shape[-1], match.extents))
    links = list(chain_after(graph, match.result, channels, taken))
    end = links[-1].result if links else match.result
    gates = gates_after(graph, end, channels, taken) if isinstance(match.workload, Matmul) else ()
    attempts = [*((links, gate) for gate in gates), *((links[:count], None) for count in range(len(links), 0, -1))]
    for links, gate in attempts:
        try:
            fused = _fused(graph, match, links, gate, taken)
        except (Unfit, Refused):
            continue
        if gate and not has_kernel(fused.workload):
            continue
        # A cast that the kernel reads past must not join another epilogue, which would leave its source uncomputed.
        operands: list[Operand] = [tensor for link in links if link.term for tensor in link.term.tensors]
        casts = [operand for operand in operands if _cast_source(graph, operand, taken) is not None]
        read_past = [var for var in casts if not any(map(var.same_as, fused.inputs))]
        return fused, [*(link.result for link in links), *(gate.variables if gate else ()), *read_past]
    return match, []


def _fused(
    graph: Graph, match: GemmMatch, links: Sequence[Link], gate: Gate | None, taken: Container[Expr]
) -> GemmMatch:
    """Raises Refused if the workload record does not take the steps, as when they are too many."""
    result = gate.variables[-1] if gate else links[-1].result
    out = dtype_of(result)
    if out not in ("float16", "float32", "int32", "int8"):
        raise Unfit
    if out == "float32" and _would_copy_to_widen(links):
        raise Unfit
    terms = merged(_terms(dtype_of(match.result), links))
    if dtype_of(match.result) == "int32":
        terms = without_first_division(terms)
    elif any(isinstance(term, Round) for term in terms):
        dtypes = {dtype_of(match.result), *(dtype_of(link.result) for link in links)}
        if "float16" in dtypes or out != "int8":
            raise Unfit  # it would see the accumulator, where the model has rounded that to float16 first
    if out == "int8":
        terms = for_int8_output(without_last_division(terms), match.workload.output_shape[-1])
    if out == "float16":
        whole = [*terms, Multiply(result)] if gate else terms  # a gate magnifies errors as that step does
        terms = merged([part for at, term in enumerate(terms) for part in term.for_float16_output(whole[at + 1 :])])
    workload = replace(match.workload, epilogue=tuple(term.step() for term in terms), out=out)
    if gate:
        workload = replace(workload, gate=gate.activation, gate_last=gate.is_last)
    if why_illegal(workload):
        raise Unfit
    operands = [tensor for term in terms for tensor in term.tensors]
    specs = workload.inputs[len(match.inputs) :]
    tensors = [_tensor(graph, operand, spec.dtype, taken) for operand, spec in zip(operands, specs, strict=True)]
    return replace(match, workload=workload, inputs=(*match.inputs, *tensors), result=result)


def _would_copy_to_widen(links: Sequence[Link]) -> bool:
    """Whether the steps end in float16 and read a whole tensor, which a float32 output would need in float32 too.

    That copy would be a launch, where the reader of the result can usually do the closing cast for nothing.
    """
    steps = [link for link in links if link.term]
    whole = (link.term.values for link in steps if isinstance(link.term, Residual | Multiply))
    return any(isinstance(each, relax.Var) for each in whole) and dtype_of(steps[-1].result) == "float16"


def _terms(dtype: str, links: Sequence[Link]) -> list[Term]:
    """The links' terms. Of the casts, two mean something: from the int32 accumulator, and at last to int8."""
    terms: list[Term] = []
    for link in links:
        after = dtype_of(link.result)
        if link.term is not None:
            cancels = terms and isinstance(terms[-1], Bias) and terms[-1].is_cancelled_by(link.term)
            # Such a pair is there for the rounding between its halves, and the running value is not float16.
            if dtype == "int8" or (cancels and dtype == "float16"):
                raise Unfit
            terms.append(link.term.applied_to(dtype))
        elif dtype == "int32" and after in ("float16", "float32"):
            terms.append(Scale(np.array(1.0)))
        elif after != dtype and not (is_float(dtype) and after in ("float16", "float32", "int8")):
            raise Unfit
        dtype = after
    return terms


def _tensor(graph: Graph, operand: Operand, dtype: str, taken: Container[Expr]) -> Expr:
    if isinstance(operand, DeferredArray):
        if not operand.is_exactly(dtype):
            raise Unfit
        return as_constant(operand, dtype)
    if isinstance(operand, np.ndarray):
        with np.errstate(all="ignore"):
            stored = operand.astype(dtype)
        if not (np.isfinite(stored).all() if dtype == "float32" else np.array_equal(stored, operand)):
            raise Unfit
        return as_constant(stored)
    if dtype_of(operand) != dtype and (source := _cast_source(graph, operand, taken)) is not None:
        operand = source
    if dtype_of(operand) != dtype and (dtype_of(operand), dtype) not in _WIDENINGS:
        raise Unfit
    return cast(operand, dtype)


def _cast_source(graph: Graph, operand: Operand, taken: Container[Expr]) -> Expr | None:
    """What `operand` is a widened copy of. The cast may stand after the GEMM, unseen by `graph.call`."""
    call: Expr = graph.given(operand) if isinstance(operand, relax.Var) and operand not in taken else None
    widens = op_name(call) == "astype" and (dtype_of(call.args[0]), dtype_of(operand)) in _WIDENINGS
    return call.args[0] if widens else None
