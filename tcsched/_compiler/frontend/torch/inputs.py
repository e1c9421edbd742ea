"""A program's inputs, with the shapes that the user gives them."""

import contextlib
from typing import Any

import sympy
import torch
from tvm import tirx

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.ops.checks import CheckingBuilder
from tcsched._compiler.frontend.shapes import Axis, Dynamic, resolve_shapes
from tcsched._compiler.frontend.signature import Signature
from tcsched._compiler.frontend.torch.call import dtype_name
from tcsched._compiler.frontend.torch.extents import SymbolicSizes
from tcsched._compiler.frontend.values import same_extent
from tcsched._compiler.graph.exprs import dims_of, is_tensor
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.records import MAX_EXTENT

# torch.export marks an axis as starting from 2 so as not to specialise on it, and lets it be 1 at run time.
_LEAST_SYMBOLIC_EXTENT = 2


class RelatingBuilder(CheckingBuilder):
    """Learns of axes that must be equal though PyTorch does not say so, such as the lengths of keys and values."""

    def match_cast(self, value: Expr, wanted: Any, name_hint: str = "") -> Expr:
        for pair in zip(dims_of(value), wanted.shape.values, strict=True) if is_tensor(value) else ():
            with contextlib.suppress(ValueError):  # if they are equal at one size only, the cast checks that
                self.relations.equate(*pair)
        return super().match_cast(value, wanted, name_hint)


def declare_inputs(
    signature: Signature, examples: dict[str, torch.Tensor], ranges: dict[sympy.Expr, Any], shapes: Any
) -> SymbolicSizes:
    declared = {name: tuple(_declared(size, ranges) for size in example.shape) for name, example in examples.items()}
    resolved = resolve_shapes(declared, shapes, keep_dynamic=True)
    axes = {
        (name, index): (size, resolved[name][index])
        for name, example in examples.items()
        for index, size in enumerate(example.shape)
        if isinstance(declared[name][index], Dynamic)
    }
    extents = SymbolicSizes(signature.relations)
    own: dict[tuple[str, int], Dim] = {}
    # A symbol is taken from an axis that is given a number if there is one, else from one that is the symbol itself.
    for key in sorted(axes, key=lambda key: (isinstance(axes[key][1], Dynamic), not axes[key][0].node.expr.is_Symbol)):
        size, axis = axes[key]
        if not extents.knows(size):
            own[key] = axis if isinstance(axis, int) else signature.extent(axis)
            _solve(size.node.expr, own[key], extents)
            if isinstance(own[key], tirx.Var) and size.node.hint is not None:
                signature.relations.traced_sizes.setdefault(own[key].name, int(size.node.hint))
        if isinstance(axis, int) and not same_extent(extents.value(size), axis):
            raise Refused(
                f"axis {key[1]} of {key[0]!r} follows from the other axes, and is {extents.value(size)}, not {axis}."
            )
    if shapes:
        signature.relations.traced_sizes.clear()
    for name, example in examples.items():
        shape = [own.get((name, index), extent) for index, extent in enumerate(extents.shape(example))]
        signature.add_input(name, shape, dtype_name(example.dtype))
    return extents


def _declared(size: int | torch.SymInt, ranges: dict[sympy.Expr, Any]) -> Axis:
    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    expr = size.node.expr
    if expr not in ranges:
        return Dynamic(str(expr))
    low, high = ranges[expr].lower, ranges[expr].upper
    least = expr.subs(dict.fromkeys(expr.free_symbols, 1))
    is_bounded_below = low > (_LEAST_SYMBOLIC_EXTENT if expr.is_Symbol else 1)
    low = max(low, least) if is_bounded_below else None
    return Dynamic(str(expr), None if low is None else int(low), int(high) if high <= MAX_EXTENT else None)


def _solve(expr: sympy.Expr, extent: Dim, extents: SymbolicSizes) -> None:
    """Note the symbol's value, where an axis of size a × symbol + b has this extent."""
    offset, term = expr.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    if not (symbol.is_Symbol and factor.is_Integer):
        raise Refused(f"an input has the size {expr}, and no other input gives the sizes that it is made of.")
    extents.symbols[symbol] = extent if expr.is_Symbol else (extent - int(offset)) // int(factor)
