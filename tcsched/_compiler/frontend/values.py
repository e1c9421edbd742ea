"""Binding values in the function that an importer is building, and what both importers ask of a value."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tvm import relax

from tcsched._compiler.graph.exprs import same_shape, shape_of
from tcsched._tvm.aliases import Dim, Expr

# `BlockBuilder.current()` is one stack for all threads, so it may be that of a model that another is compiling.
_builder: ContextVar[relax.BlockBuilder] = ContextVar("builder")
current_builder = _builder.get


def has_shape(value: Expr) -> bool:
    return shape_of(value) is not None


def same_extent(one: Dim, other: Dim) -> bool:
    return same_shape([one], [other])


@contextlib.contextmanager
def emitting_into(builder: relax.BlockBuilder) -> Iterator[None]:
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)


def emit(value: Any) -> Any:
    """A call as a variable, which has a type. Anything else is left as it is."""
    return current_builder().emit(value) if isinstance(value, relax.Call | relax.TupleGetItem) else value


def bound_value(x: Any) -> Expr:
    """What a variable was emitted as; None for anything else."""
    return current_builder().lookup_binding(x) if isinstance(x, relax.Var) else None
