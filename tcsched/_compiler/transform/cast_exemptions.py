"""The float32 GEMMs that `--cast float16` leaves alone: those that would gain nothing, and those that would lose much.

A position or a count is right only to the last digit. float16 holds whole numbers up to 2,048, and rounding the
frequency that multiplies position 500 turns a rotary angle by up to a quarter of a radian.
"""

import json
from collections.abc import Container

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.attention import ATTENTION, AttentionCall
from tcsched._compiler.graph.blocks import parts_of
from tcsched._compiler.graph.exprs import GEMMS, RESHAPES, dtype_of, is_one, is_static, op_name, shape_of, size_of
from tcsched._compiler.graph.layers import label_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

EXEMPTIONS = "tcsched.cast_exemptions"  # a module attribute: the reasons, by the label of each GEMM's layer

_SHORTEST_MMA = 8  # the k of mma.m16n8k8
FLOAT16_MAX = float(np.finfo(np.float16).max)
_WIDE_INTEGERS = ("int32", "uint32", "int64", "uint64")
_SAMPLES = ("int8", "uint8", "int16", "uint16")  # the dtypes of pixels, sound and quantized values
# These give counts where their first argument has some.
_OF_FIRST = (
    *(*RESHAPES, "permute_dims", "strided_slice", "dynamic_strided_slice", "split", "broadcast_to", "repeat", "tile"),
    *("flip", "nn.pad", "take", "gather_elements", "gather_nd", "index_tensor", "tril", "triu", "astype"),
    *("negative", "abs", "floor", "ceil", "round", "trunc", "clip", "nn.relu", "sum", "mean", "max", "min"),
)
_OF_ANY = ("add", "subtract", "maximum", "minimum", "where", "concat", "stack")
_PRODUCTS = ("multiply", "divide", "floor_divide", "mod", "floor_mod")

_LEFT = "--cast float16 left it in float32, because"
_KEPT = f"{_LEFT} --keep names its layer."
_TOO_SHORT = (
    f"{_LEFT} it sums fewer than {_SHORTEST_MMA} products for each output, which tensor cores would not speed up."
)
_DOT_PRODUCT = f"{_LEFT} it is a dot product, which tensor cores would not speed up."
_ANGLES = f"{_LEFT} it turns the model's inputs into angles, whose sines float16 would spoil."
_COUNTS = (
    f"{_LEFT} an operand holds positions or counts, which float16 would round. "
    "If the loss is acceptable, cast both operands to float16 in the model."
)


def multiplied_operands(call: Expr) -> list[Expr]:
    """Of a GEMM or an attention, which counts as two."""
    return list(call.args[:3])


def is_wide_gemm(call: Expr) -> bool:
    if op_name(call) == ATTENTION:
        return {"float32"} <= set(map(dtype_of, multiplied_operands(call))) <= {"float16", "float32"}
    return op_name(call) in GEMMS and all(dtype_of(arg) == "float32" for arg in call.args)


def exempt_gemms(graph: Graph, kept: Container[Expr]) -> dict[Expr, str]:
    """The reason for each, by its variable. `kept` has the variables of the layers that `--keep` names."""
    graph = graph.as_given()
    counts, angles = _positions_and_counts(graph), _angles_of_inputs(graph)
    reasons = {}
    for var, call in ((binding.var, binding.value) for binding in graph.bindings if is_wide_gemm(binding.value)):
        if var in kept:
            reasons[var] = _KEPT
        elif any(arg in counts or _has_rounded_whole_numbers(graph.constant(arg)) for arg in multiplied_operands(call)):
            reasons[var] = _COUNTS
        elif reason := _why_no_faster(call):
            reasons[var] = reason
        elif var in angles:
            reasons[var] = _ANGLES
        if var in reasons and op_name(call) == ATTENTION:  # its first matmul may be another layer's
            reasons[relax.Var(AttentionCall.of(call).steps[0].variable or var.name)] = reasons[var]
    return reasons


def with_exemptions(mod: tvm.IRModule, reasons: dict[Expr, str]) -> tvm.IRModule:
    by_layer: dict[str, dict[str, None]] = {}
    for var, reason in reasons.items():
        by_layer.setdefault(str(label_of(var)), {})[reason] = None
    return mod.with_attr(EXEMPTIONS, json.dumps({label: " ".join(each) for label, each in by_layer.items()}))


def why_left_in_float32(mod: tvm.IRModule, var: Expr, call: Expr) -> str | None:
    """For the report, of a GEMM at any later stage."""
    reasons = json.loads(str(mod.attrs.get(EXEMPTIONS, "{}"))) if is_wide_gemm(call) else {}
    return reasons.get(str(label_of(var)))


def _why_no_faster(call: Expr) -> str | None:
    """A convolution is always narrowed, since its neighbours then exchange half the bytes.

    So is an attention, which becomes one launch however short its sums are.
    """
    x, w = map(shape_of, call.args[:2])
    if op_name(call) != "matmul" or x is None or w is None:
        return None
    if is_static(x[-1:]) and x[-1] < _SHORTEST_MMA:
        return _TOO_SHORT
    # Batch axes that only one operand has are more rows or columns.
    rank = max(len(x), len(w), 2)
    x_batch, w_batch = ((1,) * (rank - max(len(shape), 2)) + shape[:-2] for shape in (x, w))
    is_paired = all(is_one(one) == is_one(other) for one, other in zip(x_batch, w_batch, strict=True))
    columns = w[-1:] if len(w) > 1 else ()
    return _DOT_PRODUCT if is_paired and is_one(size_of((*x[-2:-1], *columns))) else None


def _has_rounded_whole_numbers(array: np.ndarray | None) -> bool:
    """A range of a fixed length is a constant by now. One that overflows float16 is refused, as a weight is."""
    if array is None:
        return False
    is_rounded = False
    for part in parts_of(array):
        if not ((np.rint(part) == part) & (abs(part) <= FLOAT16_MAX)).all():
            return False
        is_rounded = is_rounded or bool((part.astype(np.float16) != part).any())
    return is_rounded


def _positions_and_counts(graph: Graph) -> set[Expr]:
    """The tensors that hold wide integers, ranges or running sums, perhaps moved, scaled and shifted."""
    counts: set[Expr] = set()
    flags: set[Expr] = set()  # booleans in a wider dtype, whose sums are counts
    quantized: set[Expr] = set()  # wide integers that stand for real numbers

    def has_counts(expr: Expr) -> bool:
        is_integer = dtype_of(expr) in _WIDE_INTEGERS and graph.weight(expr) is None
        return expr in counts or (is_integer and expr not in flags and expr not in quantized)

    def is_factor(expr: Expr) -> bool:
        """Features times an integer mask are no counts, but positions times a mask, a constant or a scalar are."""
        is_scalar = (shape := shape_of(expr)) is not None and all(map(is_one, shape))
        return has_counts(expr) or expr in flags or is_scalar or graph.weight(expr) is not None

    for var, value in ((binding.var, binding.value) for binding in graph.bindings):
        name, operands = op_name(value), _tensors_read(graph, value)
        if not operands and name != "arange":
            continue
        is_move = name in _OF_FIRST or not name
        if name in ("arange", "cumsum") or (name == "sum" and operands[0] in flags):
            counts.add(var)
        elif dtype_of(var) in _WIDE_INTEGERS and (
            name in (*GEMMS, "bitwise_and")
            or (name == "astype" and dtype_of(operands[0]) in _SAMPLES)
            or any(operand in quantized for operand in operands[: 1 if is_move else None])
        ):
            quantized.add(var)
        elif name == "one_hot" or (is_move and (operands[0] in flags or dtype_of(operands[0]) == "bool")):
            flags.add(var)
        elif (
            (is_move and has_counts(operands[0]))
            or (name in _OF_ANY and any(map(has_counts, operands)))
            or (name in _PRODUCTS and any(map(has_counts, operands)) and all(map(is_factor, operands)))
        ):
            counts.add(var)
    return counts


def _angles_of_inputs(graph: Graph) -> set[Expr]:
    """Float inputs may be positions too. Their use tells: the first GEMM that reads them feeds a sine or cosine."""
    angles: set[Expr] = set()
    for binding in reversed(graph.bindings):
        name = op_name(binding.value)
        if name in ("sin", "cos") or (binding.var in angles and name in ("", *_OF_FIRST, *_OF_ANY, *_PRODUCTS)):
            angles.update(_tensors_read(graph, binding.value))
    hidden: set[Expr] = set()  # results of GEMMs, and all that is made from them
    for binding in graph.bindings if angles else ():
        if not hidden.isdisjoint(_tensors_read(graph, binding.value)):
            angles.discard(binding.var)
            hidden.add(binding.var)
        elif op_name(binding.value) in (*GEMMS, ATTENTION):
            hidden.add(binding.var)
    return angles


def _tensors_read(graph: Graph, value: Expr) -> list[Expr]:
    """Of a call, of a part of a tuple, or of a match_cast."""
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    if not op_name(value):
        return [value] if isinstance(value, relax.Var) else []
    return list(filter(dtype_of, graph.arguments(value)))
