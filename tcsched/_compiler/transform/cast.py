"""`--cast float16`: narrowing the operands of float32 GEMMs, but for those that `cast_exemptions` names.

A narrowed GEMM still accumulates in float32, and gives float32. There is one exception, so that a convolution with its
bias, residual and activation stays one launch: where only GEMMs will read a result in the end, it is kept in float16
from the start. Softmax, normalisations, masks and the model's outputs are never in that set.
"""

import functools
import json
from collections.abc import Collection, Container, Iterable, Sequence

import ml_dtypes
import numpy as np
import tvm
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._base.text import shell_command
from tcsched._compiler.epilogue.steps import ACTIVATION_OPERATORS
from tcsched._compiler.graph.attention import ATTENTION, AttentionCall
from tcsched._compiler.graph.blocks import parts_of
from tcsched._compiler.graph.deferred import DeferredArray, Weight, is_deferred
from tcsched._compiler.graph.exprs import (
    array_in,
    as_weight,
    dims_of,
    dtype_of,
    is_constant,
    is_large,
    name_of,
    op_name,
    rebuilt,
)
from tcsched._compiler.graph.layers import label_of, layers_of, name_for
from tcsched._compiler.graph.layouts import transposed_from
from tcsched._compiler.graph.rewrite import Graph, inspect, rewrite
from tcsched._compiler.transform.cast_exemptions import (
    FLOAT16_MAX,
    exempt_gemms,
    is_wide_gemm,
    multiplied_operands,
    with_exemptions,
)
from tcsched._compiler.transform.cast_keep import labels_by_variable, with_folded_layers
from tcsched._compiler.transform.int8.signed import SELECTIONS
from tcsched._compiler.transform.packed.narrowing import extreme_values, narrowed_packed
from tcsched._tvm.aliases import Expr

CAST = "tcsched.cast"
NARROWED = "tcsched.narrowed"
NARROWED_LAYERS = "tcsched.narrowed_layers"  # a module attribute: the labels of each narrowed operator, as JSON

# Narrowing before one of these gives just what narrowing after it would.
_SELECTIONS = (*SELECTIONS, "broadcast_to", "repeat")
_EPILOGUE = ("add", "clip", *ACTIVATION_OPERATORS)


def narrow_gemms(mod: tvm.IRModule, names: list[tuple[str | None, int]], kept: Collection[int]) -> tvm.IRModule:
    """`names` is what `weight_names` gave before constants were folded. `kept` has the labels of `--keep`'s layers."""
    narrowing = _Narrowing(names, [layer.name for layer in layers_of(mod)], with_folded_layers(mod, kept))
    mod = rewrite(mod, narrowing.rule)
    # Raised inside TVM's pass, a refusal would come out as a RuntimeError.
    if narrowing.overflows:
        raise Refused(narrowing.overflows[0])
    mod = with_exemptions(mod, narrowing.exempt) if narrowing.exempt else mod
    attrs = {CAST: "float16", NARROWED: narrowing.count, NARROWED_LAYERS: json.dumps(narrowing.narrowed)}
    return mod.with_attrs(attrs) if narrowing.count else mod


class _Narrowing:
    def __init__(self, names: list[tuple[str | None, int]], layers: Sequence[str], kept: set[int]) -> None:
        self.count = 0
        self.narrowed: list[list[int]] = []
        self.overflows: list[str] = []
        self.exempt: dict[Expr, str] = {}
        self._weight_names, self._layers, self._kept = names, layers, kept
        self._labels: dict[Expr, list[int]] = {}
        self._halves = functools.cache(self._halves_of)

    def _halves_of(self, graph: Graph) -> set[Expr]:
        self._labels |= (labels := labels_by_variable(graph))
        kept = {var for var in labels if not self._kept.isdisjoint(labels[var])}
        self.exempt |= exempt_gemms(graph, kept)
        return _stored_in_float16(graph, self.exempt, kept)

    def rule(self, graph: Graph, var: Expr, call: Expr) -> Expr | None:
        is_half = var in self._halves(graph)
        if is_wide_gemm(call):
            weights = [weight for arg in multiplied_operands(call) if (weight := _weight(graph, arg)) is not None]
            names = list(map(self._next_name, weights))
            if var in self.exempt:
                return self._labelled(graph, var, call)
            self.count += len(multiplied_operands(call)) - 1
            self.narrowed.append(self._labels[var])
            for weight, name in zip(weights, names, strict=True):
                self._check_fit(var, weight, name)
            for operand in multiplied_operands(call):
                if (extremes := extreme_values(graph, graph.before(operand, "astype", *_SELECTIONS))) is not None:
                    self._check_fit(var, extremes, None, dims_of(operand))
            result = _narrowed(graph, call, "float16" if is_half else dtype_of(var))
        elif is_half:
            result = rebuilt(call, [_half(graph, arg) if dtype_of(arg) == "float32" else arg for arg in call.args])
        else:
            return None
        return relax.op.astype(graph.emit(result), "float32") if is_half else result

    def _labelled(self, graph: Graph, var: Expr, call: Expr) -> Expr | None:
        """The report finds the reason for an exemption by the label of the GEMM's variable."""
        if label_of(var) is not None or not self._labels[var]:
            return None
        labelled = graph.builder.emit(call, name_for(self._labels[var][0]))
        self.exempt[labelled] = self.exempt.pop(var)
        return labelled

    def _next_name(self, weight: Weight) -> str | None:
        """Folding keeps the GEMMs in order and their weights' sizes, which tells whose weight this is."""
        sizes = [size for _, size in self._weight_names]
        return self._weight_names.pop(sizes.index(weight.size))[0] if weight.size in sizes else None

    def _check_fit(self, var: Expr, weight: Weight, name: str | None, shape: Sequence[int] = ()) -> None:
        if not _fits(weight):
            shown = repr(name) if name else f"of shape {tuple(shape) or weight.shape}"
            largest = max(float(abs(part[np.isfinite(part)]).max(initial=0)) for part in parts_of(weight))
            layer = shell_command([self._layers[self._labels[var][0]]]) if self._labels[var] else "LAYER"
            self.overflows.append(
                f"--cast float16 would overflow the weight {shown}: with "
                f"any batch norm folded in, it reaches {largest:g}, and float16 ends at {FLOAT16_MAX:g}. "
                f"Leave that layer in float32 with --keep {layer}, or rescale it."
            )


def _narrowed(graph: Graph, call: Expr, out_dtype: str) -> Expr:
    operands = [_half(graph, arg) if dtype_of(arg) == "float32" else arg for arg in multiplied_operands(call)]
    if op_name(call) != ATTENTION:
        return rebuilt(call, operands, out_dtype=tvm.DataType(out_dtype))
    query, transposed_key, value = map(graph.emit, operands)
    return AttentionCall(query, transposed_key, value, AttentionCall.of(call).steps, out_dtype).as_call()


def _weight(graph: Graph, operand: Expr) -> Weight | None:
    """A large one may still be bfloat16, behind the cast that widens it."""
    source, axes = transposed_from(graph, operand) or (operand, None)
    if not is_large(stored := graph.value(graph.operand(source, "astype"))):
        return graph.weight(operand)
    return array_in(stored) if axes is None else array_in(stored).transpose(axes)


def _fits(array: Weight) -> bool:
    """A weight that is stored apart is checked when it is loaded."""
    if isinstance(array, DeferredArray):
        return True
    parts = parts_of(array)
    return all(_part_fits(part.astype(np.float32) if part.dtype == ml_dtypes.bfloat16 else part) for part in parts)


def _part_fits(array: np.ndarray) -> bool:
    if not array.size or max(array.max(), -array.min()) <= FLOAT16_MAX:
        return True
    with np.errstate(over="ignore"):
        return bool((np.isfinite(array.astype(np.float16)) == np.isfinite(array)).all())


def _half(graph: Graph, operand: Expr) -> Expr:
    if isinstance(array := _weight(graph, operand), DeferredArray):
        return array.narrowed().as_call()
    if array is not None:
        with np.errstate(over="ignore"):
            return as_weight(array, "float16")
    if (packed := narrowed_packed(graph, operand)) is not None:
        return packed
    source = graph.operand(operand, "astype")
    return source if source is not None and dtype_of(source) == "float16" else relax.op.astype(operand, "float16")


def _stored_in_float16(graph: Graph, exempt: Container[Expr], kept: Container[Expr]) -> set[Expr]:
    """The greatest set of values that only GEMMs and other members read, and that narrow nothing else."""
    calls: dict[Expr, Expr] = {binding.var: graph.given(binding.var) for binding in graph.bindings}
    gemms = {var for var, call in calls.items() if is_wide_gemm(call) and var not in exempt}
    operands = {arg for var in gemms for arg in multiplied_operands(calls[var])}
    masks = {each for var in gemms for arg in calls[var].args[3:] for each in relax.analysis.free_vars(arg)}
    after_gemm = set(gemms)
    for var, call in calls.items():
        if op_name(call) in _SELECTIONS + _EPILOGUE and any(arg in after_gemm for arg in call.args):
            after_gemm.add(var)

    def may_read(args: Iterable[Expr]) -> bool:
        return all(
            _fits(array_in(arg)) if is_constant(arg) else arg in operands or (arg in halves and arg in after_gemm)
            for arg in args
            if dtype_of(arg) and not is_deferred(calls.get(arg))
        )

    def adds_constant(var: Expr) -> bool:
        args = calls[var].args if op_name(calls[var]) == "add" else ()
        return any(is_constant(arg) or is_deferred(calls.get(arg)) for arg in args)

    def may_stay(var: Expr) -> bool:
        # Two constants in a row may cancel, and leave only what float16 made of them.
        if adds_constant(var) and any(map(adds_constant, graph.users(var))):
            return False
        if not all(user in gemms or user in halves for user in graph.users(var)):
            return False
        return op_name(calls[var]) not in _EPILOGUE or may_read(calls[var].args)

    halves = {
        var
        for var, call in calls.items()
        if isinstance(var, relax.DataflowVar) and dtype_of(var) == "float32" and var not in masks and var not in kept
        # A transposed weight is narrowed by its GEMM, which checks that it fits.
        if var in after_gemm or (op_name(call) in _SELECTIONS and _weight(graph.as_given(), var) is None)
    }
    while True:
        count = len(halves)
        for var in reversed(calls):
            if var in halves and not may_stay(var):
                halves.remove(var)
        if len(halves) == count:
            return halves


def weight_names(mod: tvm.IRModule) -> list[tuple[str | None, int]]:
    """The name and size of each float32 GEMM's weight, in the model's order."""
    names = []

    def look(graph: Graph, _: Expr, call: Expr) -> None:
        for operand in multiplied_operands(call) if is_wide_gemm(call) else ():
            if weights := _constants_behind(graph, operand):
                weight = max(weights, key=lambda one: np.prod(one.value.shape))
                names.append((name_of(weight), int(np.prod(weight.value.shape))))

    inspect(mod, look)
    return names


def _constants_behind(graph: Graph, expr: Expr, depth: int = 4) -> list[Expr]:
    """The constants that `expr` is computed from; none if it reads anything else."""
    value = graph.value(expr)
    if is_constant(value):
        return [value]
    if not depth or not op_name(value):
        return []
    parts = [_constants_behind(graph, arg, depth - 1) for arg in value.args if dtype_of(arg)]
    return [weight for part in parts for weight in part] if all(parts) else []
