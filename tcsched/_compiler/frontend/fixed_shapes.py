"""Giving every step of a model with state the same shapes, so that one CUDA graph serves all of them.

A growing cache is read whole, with its length on the GPU. A mask that grows with it is padded by the host. If some
operator needs the length as a shape, the module stays as it is: it is right, but each step has shapes of its own.
"""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx

from tcsched._base.errors import TcschedWarning
from tcsched._base.sizes import names_in, parse
from tcsched._compiler.frontend.live_rows import NeedsTheSize, Padder
from tcsched._compiler.frontend.values import emitting_into
from tcsched._compiler.graph.attributes import INPUT_NAMES, UPPER_BOUNDS, shown_axis
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, shape_of, simplified, variables_of
from tcsched._compiler.graph.rewrite import tidy
from tcsched._compiler.graph.state import Changes
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.relax_nodes import dataflow_block, discard_open_block
from tcsched._tvm.sizes import as_tir


def with_fixed_shapes(mod: tvm.IRModule) -> tvm.IRModule:
    changes, params = Changes.of(mod), list(mod["main"].params)
    inputs = params[: len(mod.attrs[INPUT_NAMES])]
    result = mod
    if changes.growth:
        try:
            result = _with_fixed_capacity(mod, changes)
        except NeedsTheSize as reason:
            message = f"each step copies the cache's rows and has no CUDA graph: its length is a shape, and {reason}."
            warnings.warn(message, TcschedWarning, stacklevel=1)
            return mod
    bounds = mod["main"].attrs.get(UPPER_BOUNDS, {})
    masks = [each for each in inputs if not is_float(dtype_of(each)) and each in set(result["main"].params)]
    axes = (dim for each in masks for dim in dims_of(each) if isinstance(dim, tirx.Var) and dim.name in bounds)
    for axis in dict.fromkeys(axes):
        with contextlib.suppress(NeedsTheSize):
            result = _with_mask_padded(result, axis, int(bounds[axis.name]))
    return mod if result is mod else result.with_attrs(Changes.of(result).with_unpadded(params).as_attrs())


def _with_mask_padded(mod: tvm.IRModule, axis: tirx.Var, greatest: int) -> tvm.IRModule:
    """For an axis that nothing ties to a cache's length, though callers make it grow with that."""
    changes = Changes.of(mod)
    try:
        return _padded(mod, axis, greatest, None)  # as where GroupQueryAttention's lengths are the mask's sums
    except NeedsTheSize:
        added = (names_in(parse(length)) for length, _ in changes.growth.values())
        if not changes.growth or any(axis.name in names for names in added):
            raise
    size, name = relax.Var(f"size_of_{axis.name}", relax.TensorType((), "int64")), f"size of {shown_axis(axis.name)}"
    state, padded_axes = {**changes.state, size.name: name}, {**changes.padded_axes, name: shown_axis(axis.name)}
    mod = _with_params(mod, [*mod["main"].params, size])
    return _padded(mod, axis, greatest, size).with_attrs(
        replace(changes, state=state, padded_axes=padded_axes).as_attrs()
    )


def _with_params(mod: tvm.IRModule, params: Sequence[Expr]) -> tvm.IRModule:
    mod, main = mod.clone(), mod["main"]
    mod["main"] = relax.Function(params, main.body, main.ret_ty, main.is_pure, main.attrs).with_attr(
        "num_input", len(params)
    )
    return mod


def _with_fixed_capacity(mod: tvm.IRModule, changes: Changes) -> tvm.IRModule:
    """The last two parameters are the length on the GPU, and the length as a shape."""
    *others, count, shape = mod["main"].params
    (length, capacity), axis = changes.growth[changes.state[shape.name]], dims_of(shape)[0]
    if len(changes.growth) > 1 or not isinstance(axis, tirx.Var):
        raise NeedsTheSize("the caches differ in length")
    axes = {each.name: each for param in (*others, shape) for dim in dims_of(param) for each in variables_of(dim)}
    added = simplified(as_tir(parse(length), axes) - axis)
    if any(map(axis.same_as, variables_of(added))):
        raise NeedsTheSize("the cache does not only grow")
    return _padded(_with_params(mod, [*others, count]), axis, simplified(capacity - added), count)


def _padded(mod: tvm.IRModule, axis: tirx.Var, greatest: Dim, count: Expr | None) -> tvm.IRModule:
    main, padder, builder = mod["main"], Padder(mod, axis, greatest, count), relax.BlockBuilder(mod)
    for at, param in enumerate(main.params):
        if any(map(padder.grows, dims := dims_of(param))):
            shape = padder.shape(dims)
            is_fixed = all(isinstance(new, int) for old, new in zip(dims, shape, strict=True) if padder.grows(old))
            if at >= len(mod.attrs[INPUT_NAMES]) or not is_fixed:
                raise NeedsTheSize("an input has it")
            padder.replaced[param] = relax.Var(param.name, relax.TensorType(shape, dtype_of(param)))
            padder.zero_padded.add(param)

    def has_axis(kind: tvm.ir.Type) -> bool:
        if isinstance(kind, relax.TupleType):
            return any(map(has_axis, kind.fields))
        return any(map(padder.grows, shape_of(relax.Var("value", kind)) or ()))

    def emit(binding: relax.Binding) -> None:
        var = binding.var
        if not has_axis(var.ty) and not padder.mentions_axis(binding.value):
            builder.emit_normalized(binding)
            return
        if isinstance(binding, relax.MatchCast):
            raise NeedsTheSize("a shape is checked against it")
        value = builder.normalize(padder.padded(var, binding.value))
        if has_axis(var.ty):
            if not isinstance(var, relax.DataflowVar):
                raise NeedsTheSize("an output has it")
            var = padder.replaced[binding.var] = relax.DataflowVar(var.name, value.ty)
        builder.emit_normalized(relax.VarBinding(var, value))

    if has_axis(main.ret_ty) or not main.body.blocks:
        raise NeedsTheSize("an output has it")
    first, *rest = main.body.blocks
    try:
        with emitting_into(builder):
            block = dataflow_block(builder, lambda: [*map(emit, first.bindings)])
    except NeedsTheSize:
        discard_open_block(builder)
        raise
    params = [padder.replaced.get(each, each) for each in main.params]
    body = relax.SeqExpr([block, *rest], main.body.body)
    result = builder.get()
    result["main"] = relax.Function(params, builder.normalize(body), main.ret_ty, main.is_pure, main.attrs)
    return tidy(result)
