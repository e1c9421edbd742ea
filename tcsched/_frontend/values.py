"""What the importers need to know of a Relax value, beyond `tcsched._graph.exprs`."""

from tvm import relax

from tcsched._graph.exprs import same_shape, shape_of
from tcsched._tvm.aliases import Dim, Expr


def has_shape(value: Expr) -> bool:
    return shape_of(value) is not None


def same_extent(one: Dim, other: Dim) -> bool:
    return same_shape([one], [other])


def extent_tensor(extent: Dim, dtype: str) -> Expr:
    """A tensor of shape (1,) that holds an extent, made on the device."""
    if isinstance(extent, int):
        return relax.const([extent], dtype)
    return relax.op.astype(relax.op.arange(extent, extent + 1, 1, "int64"), dtype)
