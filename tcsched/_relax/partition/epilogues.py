"""Fusing as much of the chain after a product as an epilogue can hold without losing precision.

The running value is float32, so a cast in the middle of a chain only keeps more than the model asked for. The loss to
guard against is in the tensors: a bias or a residual has the output's dtype, which may be narrower than the model's.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from tvm import relax

from tcsched._errors import Refused
from tcsched._graph.exprs import Expr, as_constant, cast, dtype_of, is_float, op_name, simplified
from tcsched._graph.rewrite import Graph
from tcsched._legality import why_illegal
from tcsched._relax.partition.chains import Link, chain_after
from tcsched._relax.partition.gemms import Product
from tcsched._workloads.epilogue import MAX_STEPS, Step
from tcsched._workloads.sizes import bind

# A step's kind and operand, as in a Link.
Term: TypeAlias = tuple[str, Any]

_WIDENINGS = {("float16", "float32"), ("int8", "float16"), ("int8", "float32"), ("int8", "int32")}


class _Unfit(Exception):
    """No epilogue does what these links do, as precisely."""


def with_epilogue(graph: Graph, product: Product, taken: Container[Expr]) -> tuple[Product, list[Expr]]:
    """The product with the longest epilogue that fits, and the variables that it covers. Channels are last."""
    channels = simplified(bind(product.workload.output_shape[-1], product.extents))
    links = list(chain_after(graph, product.result, channels, taken))
    while links:
        try:
            fused = _fused(graph, product, links, taken)
        except (_Unfit, Refused):
            links.pop()
            continue
        # A cast that the kernel reads past must not join another epilogue, which would leave its source uncomputed.
        casts = [link.operand for link in links if _cast_source(graph, link.operand, taken) is not None]
        read_past = [var for var in casts if not any(map(var.same_as, fused.inputs))]
        return fused, [*(link.result for link in links), *read_past]
    return product, []


def _fused(graph: Graph, product: Product, links: Sequence[Link], taken: Container[Expr]) -> Product:
    out, channels = dtype_of(links[-1].result), product.workload.output_shape[-1]
    if out not in ("float16", "float32", "int32", "int8"):
        raise _Unfit
    terms = _merged(_terms(dtype_of(product.result), links))
    if out == "int8":
        terms = _requantized(terms, channels)
    if out == "float16":
        terms = _with_split_biases(terms)
    steps = [_step(kind, operand) for kind, operand in terms]
    workload = replace(product.workload, epilogue=tuple(steps), out=out)
    if len(steps) > MAX_STEPS or why_illegal(workload):
        raise _Unfit
    operands = [term[1][0] if term[0] == "requantize" else term[1] for term in terms]
    operands = [operand for operand, step in zip(operands, steps, strict=True) if step.takes_tensor]
    tensors = [
        _tensor(graph, operand, spec.dtype, taken) for operand, spec in zip(operands, workload.inputs[2:], strict=True)
    ]
    return replace(product, workload=workload, inputs=(*product.inputs, *tensors), result=links[-1].result)


def _terms(dtype: str, links: Sequence[Link]) -> list[Term]:
    """The links without casts, but for the two that mean something: from the integer sum, and at last to int8."""
    terms: list[Term] = []
    for link in links:
        after = dtype_of(link.result)
        if link.kind != "same":
            if dtype == "int8":
                raise _Unfit
            terms.append(("integer_bias" if (link.kind, dtype) == ("bias", "int32") else link.kind, link.operand))
        elif dtype == "int32" and after in ("float16", "float32"):
            terms.append(("scale", np.array(1.0)))
        elif after != dtype and not (is_float(dtype) and after in ("float16", "float32", "int8")):
            raise _Unfit
        dtype = after
    return terms


def _merged(terms: Sequence[Term]) -> list[Term]:
    """Constant scales in a row become one, and so do constant biases, and clips."""
    merged: list[Term] = []
    for kind, operand in terms:
        previous: Any = merged[-1][1] if merged and merged[-1][0] == kind else None
        constants = isinstance(operand, np.ndarray) and isinstance(previous, np.ndarray)
        if kind == "clip" and previous and max(operand[0], previous[0]) <= min(operand[1], previous[1]):
            merged[-1] = (kind, (max(operand[0], previous[0]), min(operand[1], previous[1])))
        elif constants and kind != "residual":
            merged[-1] = (kind, np.asarray(previous * operand if kind == "scale" else previous + operand))
        elif kind == "scale" and isinstance(previous, np.ndarray) and (previous == 1).all():
            merged[-1] = (kind, operand)
        else:
            merged.append((kind, operand))
    return merged


def _requantized(terms: Sequence[Term], channels: Any) -> list[Term]:
    """Replace a closing [scale,] round, [zero point,] clip by the step that does them all."""
    if not terms:
        raise _Unfit
    *rest, (last, bounds) = terms
    zero_point = 0.0
    if rest and rest[-1][0] == "bias" and isinstance(rest[-1][1], np.ndarray) and np.ptp(rest[-1][1]) == 0:
        zero_point = float(rest.pop()[1][0])
    if last != "clip" or not rest or rest.pop()[0] != "round" or not isinstance(channels, int):
        raise _Unfit
    if not -128 <= bounds[0] <= bounds[1] <= 127:
        raise _Unfit
    factor = rest.pop()[1] if rest and rest[-1][0] == "scale" else np.array(1.0)
    factor = np.broadcast_to(factor, channels) if isinstance(factor, np.ndarray) else factor
    return [*rest, ("requantize", (factor, zero_point)), *([] if bounds == (-128, 127) else [("clip", bounds)])]


def _with_split_biases(terms: Sequence[Term]) -> list[Term]:
    """A bias that float16 cannot hold is added as two, the second being what the first lacks: 22 bits in all."""
    split: list[Term] = []
    for kind, operand in terms:
        if kind == "bias" and isinstance(operand, np.ndarray):
            if not (abs(operand) <= np.finfo(np.float16).max).all():
                raise _Unfit
            high = operand.astype(np.float16)
            low = (operand - high).astype(np.float16)
            split += [(kind, high), (kind, low)] if low.any() else [(kind, high)]
        else:
            split.append((kind, operand))
    return split


def _step(kind: str, operand: Any) -> Step:
    if kind == "round":
        raise _Unfit
    if kind == "clip":
        return Step("relu") if operand == (0, math.inf) else Step(kind, operand)
    if kind == "requantize":
        return Step(kind, (operand[1],))
    if kind == "scale" and isinstance(operand, np.ndarray) and operand.ndim == 0:
        return Step(kind, (float(operand),))
    return Step(kind.removeprefix("integer_"))


def _tensor(graph: Graph, operand: Any, dtype: str, taken: Container[Expr]) -> Expr:
    if isinstance(operand, np.ndarray):
        with np.errstate(all="ignore"):
            stored = operand.astype(dtype)
        if not (np.isfinite(stored).all() if dtype == "float32" else np.array_equal(stored, operand)):
            raise _Unfit
        return as_constant(stored)
    if dtype_of(operand) != dtype and (source := _cast_source(graph, operand, taken)) is not None:
        operand = source
    if dtype_of(operand) != dtype and (dtype_of(operand), dtype) not in _WIDENINGS:
        raise _Unfit
    return cast(operand, dtype)


def _cast_source(graph: Graph, operand: Any, taken: Container[Expr]) -> Expr | None:
    """What `operand` is a widened copy of. The cast may stand after the product, unseen by `graph.call`."""
    call: Any = graph.given(operand) if isinstance(operand, relax.Var) and operand not in taken else None
    widens = op_name(call) == "astype" and (dtype_of(call.args[0]), dtype_of(operand)) in _WIDENINGS
    return call.args[0] if widens else None
