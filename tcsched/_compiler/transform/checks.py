"""Giving a Relax module's indices, divisors and assertions their checks. The importers emit their own."""

import functools
import re
from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.graph.checks import (
    CHECK_INDEX,
    CHECK_NONZERO,
    HAS_CHECKS,
    ZERO_DIVISOR,
    check_index,
    check_nonzero,
    checked_constant,
    error_messages,
    failed_assertion,
    with_images_checked,
)
from tcsched._compiler.graph.exprs import (
    as_constant,
    dims_of,
    dtype_of,
    is_tensor,
    op_name,
    rebuilt,
    shape_of,
    simplified,
    size_of,
)
from tcsched._compiler.graph.layers import bindings_of
from tcsched._compiler.graph.rewrite import Graph, as_dataflow, relax_functions, rewrite
from tcsched._compiler.graph.shape_checks import keep_shape_checks
from tcsched._tvm.aliases import Dim, Expr

_DIVISIONS = ("divide", "floor_divide", "mod", "floor_mod")
_OF_ELEMENTS = ("gather_elements", "scatter_elements")
_ALONG_AN_AXIS = ("take", *_OF_ELEMENTS)
_OF_REGIONS = ("vision.roi_align", "vision.roi_pool")
_BY_COORDINATES = ("gather_nd", "scatter_nd")
_BY_A_TENSOR_FOR_EACH_AXIS = ("index_tensor", "index_put")


def as_checked_dataflow(mod: tvm.IRModule) -> tvm.IRModule:
    if HAS_CHECKS in mod.attrs:
        return as_dataflow(mod)
    mod = as_dataflow(_with_assertions_checked(keep_shape_checks(mod)))
    mod = rewrite(mod, functools.partial(_with_operands_checked, mod, _always_bound(mod)))
    return mod.with_attr(HAS_CHECKS, True)


def folded_check(mod: tvm.IRModule, graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """A check of a constant is made now."""
    array = graph.constant(call.args[0]) if op_name(call) in (CHECK_INDEX, CHECK_NONZERO) else None
    try:
        result = None if array is None else checked_constant(call, array)
    except ValueError as error:
        raise Refused(f"whatever the inputs are, {error_messages(mod, [(var.name, str(error))])[0]}") from None
    return None if result is None else as_constant(result)


def _always_bound(mod: tvm.IRModule) -> set[Expr]:
    """The variables that are in no branch, and in no function that a branch might call."""
    public = (each for each in relax_functions(mod).values() if "global_symbol" in each.attrs)
    return {binding.var for function in public for binding in bindings_of(function)}


def _conditions(is_always_run: bool) -> list[Expr]:
    """The host takes a Relax branch, so a check in one runs only if it should. But it must not refuse a constant."""
    return [] if is_always_run else [relax.const(True)]


def _with_assertions_checked(mod: tvm.IRModule) -> tvm.IRModule:
    """Each `assert_op` goes to the end, so that it does not part two dataflow blocks."""
    functions = relax_functions(mod).items()
    impure = {name: each for name, each in functions if not each.is_pure or "relax.force_pure" in each.attrs}
    if not impure:
        return mod
    mod, always_bound = mod.clone(), _always_bound(mod)

    def rewritten(sequence: relax.SeqExpr) -> relax.SeqExpr:
        builder, last = relax.BlockBuilder(), []

        def checked(binding: relax.Binding) -> list[relax.Binding]:
            if op_name(binding.value) != "assert_op":
                return [binding]
            (claim, *parts), name = binding.value.args, binding.var.name
            flag, result = (relax.Var(name, relax.TensorType((), "bool")) for _ in range(2))
            if not is_tensor(claim):
                claim = relax.op.astype(_as_tensor(claim.astype("int64")), "bool")
            check = check_nonzero(flag, failed_assertion(_message(*parts)), _conditions(binding.var in always_bound))
            last.append(relax.VarBinding(relax.Var("assertion", binding.var.ty), relax.op.assert_op(result)))
            values = {flag: relax.op.reshape(claim, ()), result: check, binding.var: builder.normalize(relax.Tuple([]))}
            return [relax.VarBinding(*each) for each in values.items()]

        blocks = [type(block)([new for each in block.bindings for new in checked(each)]) for block in sequence.blocks]
        return relax.SeqExpr([*blocks, relax.BindingBlock(last)], sequence.body) if last else sequence

    for name, function in impure.items():
        mod[name] = tvm_ffi.structural_map(function, (relax.SeqExpr, rewritten), order="post")
    return relax.transform.Normalize()(mod)


def _message(template: Expr, *values: Expr) -> str:
    """A value that is not text stays a pair of braces, since it is never read back."""
    fills = (each.value if isinstance(each, tvm.ir.StringImm) else "{}" for each in values)
    return re.sub(r"\{\}", lambda _: next(fills, "{}"), template.value)


def _as_tensor(number: Dim) -> Expr:
    if isinstance(number, tvm.tirx.IntImm):
        return relax.const(number.value, "int64")
    return relax.op.reshape(relax.op.arange(number, number + 1, 1, "int64"), ())


def _with_operands_checked(
    mod: tvm.IRModule, always_bound: set[Expr], graph: Graph, var: Expr, call: Expr
) -> Expr | None:
    name, conditions = op_name(call), _conditions(var in always_bound)

    def bound(check: Expr) -> Expr:
        return graph.builder.emit(check, var.name)

    def within(indices: Expr, extents: Sequence[Dim]) -> Expr:
        indices = indices if is_tensor(indices) else graph.emit(_as_tensor(indices))
        return bound(check_index(indices, extents, True, conditions)) if "int" in dtype_of(indices) else indices

    def may_be_short(tensor: Expr, indices: Expr, axes: Sequence[int]) -> Iterator[tuple[int, Dim]]:
        """It must be as long as the indices along these axes. Gives those where only a run can tell."""
        for axis, (own, needed) in enumerate(zip(shape_of(tensor) or (), shape_of(indices) or (), strict=False)):
            if axis in axes and not isinstance(spare := simplified(own - needed), int):
                yield axis, needed
            elif axis in axes and spare < 0:
                failure = f"has indices of length {needed} along axis {axis}, where an operand has {own}"
                raise Refused(error_messages(mod, [(var.name, failure)])[0])

    def as_long_as(tensor: Expr, indices: Expr, axes: Sequence[int]) -> Expr:
        for axis, needed in may_be_short(tensor, indices, axes):
            positions = within(graph.emit(relax.op.arange(0, needed, 1, "int64")), [dims_of(tensor)[axis]])
            tensor = graph.emit(relax.op.take(tensor, positions, axis))
        return tensor

    if name in _DIVISIONS and "int" in dtype_of(var):
        if (divisor := graph.constant(call.args[1])) is not None and divisor.all():
            return None
        return rebuilt(call, [call.args[0], bound(check_nonzero(call.args[1], ZERO_DIVISOR, conditions))])
    if name in _OF_REGIONS and (shape := shape_of(call.args[0])) is not None:
        images = shape[:1]
        regions = with_images_checked(call.args[1], lambda at: bound(check_index(at, images, False, conditions)))
        return rebuilt(call, [call.args[0], regions])
    if name not in (*_ALONG_AN_AXIS, *_BY_COORDINATES, *_BY_A_TENSOR_FOR_EACH_AXIS):
        return None
    x, indices, *rest = call.args
    if (shape := shape_of(x)) is None or (name == "take" and call.attrs.mode != "fast"):
        return None
    others = [axis for axis in range(len(shape)) if name in _OF_ELEMENTS and axis != call.attrs.axis % len(shape)]
    if name in ("gather_elements", "gather_nd"):
        x = as_long_as(x, indices, range(call.attrs.batch_dims) if name == "gather_nd" else others)
    if name == "scatter_elements":
        rest = [as_long_as(rest[0], indices, range(len(shape)))]
        # No element of the result reads the indices that lie beyond the data, so then none may be in range.
        fits = [needed <= shape[axis] for axis, needed in may_be_short(x, indices, others)]
        extent = shape[call.attrs.axis]
        indices = within(indices, [extent * tvm.tirx.Select(tvm.tirx.all(*fits), 1, 0) if fits else extent])
    elif name in _ALONG_AN_AXIS:
        indices = within(indices, [size_of(shape) if call.attrs.axis is None else shape[int(call.attrs.axis)]])
    elif name in _BY_A_TENSOR_FOR_EACH_AXIS and not is_tensor(indices):
        whole = graph.value(indices)
        fields = [graph.emit(whole[axis]) for axis in range(len(indices.ty.fields))]
        indices = relax.Tuple([within(each, [extent]) for each, extent in zip(fields, shape, strict=False)])
    elif name in _BY_A_TENSOR_FOR_EACH_AXIS:
        indices = within(indices, shape[:1])
    elif isinstance(count := (shape_of(indices) or [None])[-1], int) and count:
        first = int(getattr(call.attrs, "batch_dims", 0))
        indices = within(indices, shape[first : first + count])
    return rebuilt(call, [x, indices, *rest])
