"""How a module says that it changes its state or its inputs.

`main` stays pure until its kernels are known. Its state is parameters, after the inputs. Its result is a tuple of the
outputs, and then the new value of each parameter that it changes. `codegen/state.py` puts those in their memory.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import msgspec
import tvm
from tvm import relax, tirx

from tcsched._base.sizes import Stored, names_in, parse, stored
from tcsched._compiler.graph.checks import BAD_INDEX
from tcsched._compiler.graph.exprs import dims_of, dtype_of, simplified
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.operators import define_operator
from tcsched._tvm.sizes import as_tir, from_tir

WRITE_ROWS, SCATTER_ROWS, IN_PLACE = "write_rows", "scatter_rows", "in_place"
_CHANGES = "tcsched.changes"
INITIAL_STATE = "tcsched.initial_state"  # a module attribute: by name, the first value of each state that is not zeros


@dataclass(frozen=True)
class Changes:
    state: dict[str, str] = field(default_factory=dict)  # the model's name for each parameter that follows the inputs
    updated: list[int] = field(default_factory=list)  # the parameter that each of the last results is the new value of
    # For each empty state whose first axis is a growing cache's length: that length after a call, and the capacity.
    growth: dict[str, tuple[str, int]] = field(default_factory=dict)
    growing_axes: dict[str, int] = field(default_factory=dict)  # of each such cache
    padded_axes: dict[str, str] = field(default_factory=dict)  # for each state that the host sets to the size of one
    # If any parameter has been padded since: the name, dtype and sizes of each, as it was imported.
    unpadded: list[tuple[str, str, list[Stored]]] = field(default_factory=list)

    @classmethod
    def of(cls, mod: tvm.IRModule) -> "Changes":
        return msgspec.json.decode(str(mod.attrs.get(_CHANGES, "{}")), type=cls)

    def with_unpadded(self, params: Sequence[Expr]) -> "Changes":
        described = [(each.name, dtype_of(each), [stored(from_tir(dim)) for dim in dims_of(each)]) for each in params]
        return replace(self, unpadded=described)

    def unpadded_params(self) -> list[Expr]:
        """They are new variables, whose axes have the names that they had."""
        shapes = [list(map(parse, sizes)) for _, _, sizes in self.unpadded]
        axes = {name: tirx.Var(name, "int64") for shape in shapes for size in shape for name in names_in(size)}
        return [
            relax.Var(name, relax.TensorType([as_tir(size, axes) for size in shape], dtype))
            for (name, dtype, _), shape in zip(self.unpadded, shapes, strict=True)
        ]

    def as_attrs(self) -> dict[str, str]:
        return {_CHANGES: json.dumps(asdict(self))} if self.updated else {}


def write_rows(buffer: Expr, rows: Expr, positions: Expr, axis: int) -> Expr:
    """`buffer`, with row `i` of `rows` at `positions[b, i]` along `axis`, where `b` is the index along axis 0.

    `positions` is int64, and its first extent may be 1. A row whose position is −1 is dropped. The other positions are
    within the axis, and no two of one line are equal.
    """
    return _call(WRITE_ROWS, buffer, rows, positions, relax.prim_value(axis))


def beyond_the_end(capacity: Dim) -> str:
    """The failure of a check of positions."""
    room = f", which has room for {capacity}" if isinstance(capacity, int) else ""
    return f"{BAD_INDEX} as it writes into a buffer{room}. If that is a cache, it is full"


def axis_written(call: Expr) -> int:
    return simplified(call.args[3])


def scatter_rows(write: Expr) -> Expr:
    """The part of a `write_rows` that a kernel stores. Its other elements are undefined, and `in_place` takes it."""
    return relax.Call(tvm.ir.Op.get(f"relax.{SCATTER_ROWS}"), write.args[1:], ty_args=[write.args[0].ty])


def in_place(buffer: Expr, stored: Expr) -> Expr:
    """`buffer`, but for the elements that a kernel stores in its output `stored`, which nothing else may read.

    The output will be given the buffer's memory, or that of a copy. A kernel may write each buffer once.
    """
    return _call(IN_PLACE, buffer, stored)


def _call(name: str, *args: Expr) -> Expr:
    return relax.Call(tvm.ir.Op.get(f"relax.{name}"), args)


define_operator(WRITE_ROWS, lambda call: call.args[0].ty)
define_operator(SCATTER_ROWS)
define_operator(IN_PLACE, lambda call: call.args[0].ty)
