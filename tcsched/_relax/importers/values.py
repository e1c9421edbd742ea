"""What the importers need to know of a Relax value, beyond `tcsched._relax.graph`."""

import numpy as np
import tvm
from tvm import relax

from tcsched._relax.graph import Dim, Expr, as_constant, same_shape, shape_of


def is_constant(value: object) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def named_constant(array: np.ndarray, name: str) -> Expr:
    """A weight that remembers what the model calls it, for messages. The name is its span, which makes no code."""
    plain = as_constant(array)
    return tvm.ir.GenericConst(plain.value, plain.ty, tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0))


def name_of(weight: Expr) -> str | None:
    return None if weight.span is None else weight.span.source_name.name


def has_shape(value: Expr) -> bool:
    return shape_of(value) is not None


def same_extent(one: Dim, other: Dim) -> bool:
    return same_shape([one], [other])


def extent_tensor(extent: Dim, dtype: str) -> Expr:
    """A tensor of shape (1,) that holds an extent, made on the device."""
    if isinstance(extent, int):
        return relax.const([extent], dtype)
    return relax.op.astype(relax.op.arange(extent, extent + 1, 1, "int64"), dtype)
