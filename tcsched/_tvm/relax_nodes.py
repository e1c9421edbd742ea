"""Making Relax nodes that TVM's public constructors cannot."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm
from tvm import relax


def dataflow_block(builder: relax.BlockBuilder, emit_bindings: Callable[[], object]) -> relax.DataflowBlock:
    """The block of what `emit_bindings` emits. `builder.dataflow()` works only inside a function being built."""
    builder._begin_dataflow_block()
    emit_bindings()
    return builder._end_block()


@contextlib.contextmanager
def open_block(builder: relax.BlockBuilder, bindings: list[relax.Binding]) -> Iterator[None]:
    """What is emitted within goes into `bindings`, and not into the dataflow block that is being built."""
    builder._begin_dataflow_block()
    try:
        yield
    finally:
        bindings.extend(builder._end_block().bindings)


def untyped_name(symbol: str) -> tvm.ir.GlobalVar:
    """For a pure function that takes and gives anything. A name keeps its first type, whatever its function becomes."""
    name = tvm.ir.GlobalVar(symbol)
    relax.expr._update_type(name, relax.FuncType.opaque_func(ret=relax.AnyType(), purity=True))
    return name


def discard_open_block(builder: relax.BlockBuilder) -> None:
    """For a function that is given up. TVM prints a warning for a block that is left open."""
    builder._end_block()


def replace_attrs(attrs: tvm.ir.Attrs, changes: Mapping[str, Any]) -> tvm.ir.Attrs:
    """A copy of an operator's attributes, with some changed."""
    info = type(attrs).__tvm_ffi_type_info__
    fields = {field.name: getattr(attrs, field.name) for field in info.fields}
    return tvm.ir.make_node(info.type_key, **{**fields, **changes})
