"""Reading a Relax matmul or convolution as a workload and the tensors that its kernel is given."""

from typing import Any, TypeAlias

from tvm import relax

from tcsched._base.dtypes import canonical_dtype
from tcsched._base.errors import Refused
from tcsched._compiler.graph.exprs import dtype_of, is_one, is_static, op_name, same_shape, shape_of, size_of
from tcsched._compiler.graph.layouts import permuted_weight, spatial_letters, transposed_from
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._compiler.partition.packed import read_packed_dense
from tcsched._compiler.partition.stems import with_aligned_stem
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.spec import OPERATORS

GemmMatch: TypeAlias = Match[GemmWorkload]


def read_gemm(graph: Graph, var: Expr, call: Expr, ranges: AxisRanges) -> GemmMatch:
    """The GEMM alone, with no epilogue. Raises Refused if no workload describes it."""
    x, w, out = _shapes(var, call)
    if op_name(call) == "matmul" and (packed := read_packed_dense(graph, var, call, ranges)):
        return packed
    dtypes = {
        "dtype": canonical_dtype(dtype_of(call.args[0])),
        "weight_dtype": canonical_dtype(dtype_of(call.args[1])),
        "out": canonical_dtype(dtype_of(var)),
    }
    if op_name(call) == "matmul":
        sizes, layout, inputs = _matmul(graph, call, x, w, out)
        kind: Any = Matmul
    else:
        sizes, layout, inputs = _convolution(call, x, w, out)
        kind = Conv
    extents = {key: size for key, size in sizes.items() if not isinstance(size, int)}
    typical = {**sizes, **{key: ranges.least(size) for key, size in extents.items()}}
    if kind is Conv:
        sides = [(typical.pop(key), extents.get(key)) for key in "dhw" if key in sizes]
        typical["image"] = tuple(side if dim is None else ranges.image_sides(dim)[1] for side, dim in sides)
    match = Match(kind(**typical, **layout, **dtypes, dynamic=tuple(extents)), inputs, extents, var)
    return with_aligned_stem(graph, match)


def multiply_accumulates(var: Expr, call: Expr, ranges: AxisRanges) -> int:
    """What the model asks for, whoever computes it; 0 if the shapes are not known."""
    x, w, out = shape_of(call.args[0]), shape_of(call.args[1]), shape_of(var)
    if x is None or w is None or out is None:
        return 0
    if op_name(call) == "matmul":
        return ranges.nominal_size((*out, x[-1]))
    positions, shared = (x, "I") if op_name(call).endswith("transpose") else (out, "O")
    each = [size for letter, size in zip(call.attrs.kernel_layout, w, strict=False) if letter != shared]
    return ranges.nominal_size((*positions, *each))


def _shapes(var: Expr, call: Expr) -> tuple[tuple[Dim, ...], ...]:
    shapes = tuple(shape for expr in (*call.args, var) if (shape := shape_of(expr)) is not None)
    if len(shapes) < 3:
        raise Refused("its shapes are known only at run time. Give the inputs' shapes, or name their dynamic axes.")
    return shapes


def _matmul(
    graph: Graph, call: Expr, x_shape: tuple[Dim, ...], w_shape: tuple[Dim, ...], out: tuple[Dim, ...]
) -> tuple[dict[str, Dim], dict[str, Any], tuple[Expr, ...]]:
    x, w = call.args
    batch = out[: max(len(x_shape), len(w_shape), 2) - 2]
    m, k = (1, *x_shape)[-2:]
    n = w_shape[-1] if len(w_shape) > 1 else 1
    x_batch, w_batch = ((1,) * (len(batch) - len(shape[:-2])) + shape[:-2] for shape in (x_shape, w_shape))
    # Inner batch axes along which w does not change are simply more rows.
    outer = len(batch)
    while outer and is_one(w_batch[outer - 1]):
        outer -= 1
    more_rows = size_of(batch[outer:])

    transpose_a = is_one(more_rows) and _is_free_to_transpose(graph, x)
    # A constant is laid out now with k contiguous, which gives the leanest kernels.
    transpose_b = len(w_shape) == 1 or graph.weight(w) is not None or _is_free_to_transpose(graph, w)
    if transpose_a:
        x = _with_last_axes_swapped(graph, x)
    if transpose_b and len(w_shape) > 1:
        w = _with_last_axes_swapped(graph, w)
    if not same_shape(x_batch, batch):
        x = relax.op.broadcast_to(x, (*batch, *((k, m) if transpose_a else (m, k))))
    if not same_shape(w_batch[:outer], batch[:outer]):
        w = relax.op.broadcast_to(w, (*batch[:outer], *w_batch[outer:], *((n, k) if transpose_b else (k, n))))
    sizes = {"m": size_of((more_rows, m)), "n": n, "k": k}
    if outer:
        sizes["b"] = size_of(batch[:outer])
    return sizes, {"transpose_a": transpose_a, "transpose_b": transpose_b}, (x, w)


def _is_free_to_transpose(graph: Graph, operand: Expr) -> bool:
    """Whether `operand` is a transpose that moved the contiguous axis to the second last."""
    origin = transposed_from(graph, operand)
    return origin is not None and origin[1][-2:-1] == [len(origin[1]) - 1]


def _with_last_axes_swapped(graph: Graph, operand: Expr) -> Expr:
    rank = operand.ty.ndim
    return permuted_weight(graph, operand, [*range(rank - 2), rank - 1, rank - 2])


def _convolution(
    call: Expr, x_shape: tuple[Dim, ...], w_shape: tuple[Dim, ...], out_shape: tuple[Dim, ...]
) -> tuple[dict[str, Dim], dict[str, Any], tuple[Expr, ...]]:
    attrs, spatial, op = call.attrs, spatial_letters(call), op_name(call).removeprefix("nn.")
    if op not in OPERATORS:
        raise Refused(f"tcsched has no {op} kernel.")
    if spatial is None or attrs.data_layout != attrs.out_layout:
        raise Refused(f"tcsched has no kernel from layout {attrs.data_layout} to {attrs.out_layout}.")
    x, out = (dict(zip(attrs.data_layout, shape, strict=True)) for shape in (x_shape, out_shape))
    if not is_static([*w_shape, x["C"]]):
        raise Refused("only a convolution's batch and image size may be dynamic, not its channels or its window.")
    transposed = op.endswith("transpose")
    window = {
        "kernel": tuple(w_shape[attrs.kernel_layout.index(letter)] for letter in spatial),
        "stride": tuple(map(int, attrs.strides)),
        "pad": tuple(map(int, attrs.padding)),
        "dilation": tuple(map(int, attrs.dilation)),
        "output_pad": tuple(map(int, attrs.output_padding)) if transposed else (),
        "groups": int(attrs.groups),
        "layout": str(attrs.data_layout),
        "kernel_layout": str(attrs.kernel_layout),
        "transposed": transposed,
    }
    image = {letter.lower(): x[letter] for letter in spatial}
    return {"n": x["N"], **image, "ci": x["C"], "co": out["C"]}, window, tuple(call.args)
