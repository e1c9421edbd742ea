"""Short ways to make TIR nodes. TVMScript's parser would take longer than all the rest of a build."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tcsched._tvm.aliases import Buffer, PrimExpr, PrimFunc, Stmt, Var

_ITERATOR_KINDS = {"S": tirx.IterVar.DataPar, "R": tirx.IterVar.CommReduce}


def buffer(name: str, shape: Sequence[PrimExpr], dtype: str, scope: str = "global", **options: Any) -> Buffer:
    return tirx.decl_buffer(shape, dtype, name, scope=scope, layout=None, **options)


def whole(of: Buffer) -> Any:
    return tirx.BufferRegion(
        of, [tvm.ir.Range.from_min_extent(tirx.const(0, size.ty.dtype), size) for size in of.shape]
    )


def point(of: Buffer, indices: Iterable[PrimExpr]) -> Any:
    return tirx.BufferRegion(of, [tvm.ir.Range.from_min_extent(index, 1) for index in indices])


def sequence(statements: Iterable[Stmt]) -> Stmt:
    listed = list(statements)
    return listed[0] if len(listed) == 1 else tirx.SeqStmt(listed)


def loop(var: Var, extent: PrimExpr, body: Stmt, kind: tirx.ForKind = tirx.ForKind.SERIAL, **annotations: Any) -> Stmt:
    return tirx.For(var, 0, extent, kind, body, annotations=annotations)


def stage(name: str, axes: dict[str, PrimExpr], contents: Callable[..., dict[str, Any]], kinds: str = "") -> Stmt:
    """A loop nest round one block. `contents` takes the iterators, and gives the block's body, reads and writes.

    `kinds` has S for each spatial axis and R for each reduced one; by default all are spatial.
    """
    counters = [tirx.Var(axis, "int32") for axis in axes]
    iterators = [
        tirx.IterVar((0, extent), f"v_{axis}", _ITERATOR_KINDS[kind])
        for (axis, extent), kind in zip(axes.items(), kinds or "S" * len(axes), strict=True)
    ]
    block = s_tir.SBlock(iterators, name_hint=name, **contents(*(iterator.var for iterator in iterators)))
    nest = s_tir.SBlockRealize(counters, True, block)
    for counter, extent in reversed(list(zip(counters, axes.values(), strict=True))):
        nest = loop(counter, extent, nest)
    return nest


def schedulable(
    params: Sequence[Buffer], body: Stmt, reads: Any = (), writes: Any = (), allocated: Buffer = ()
) -> PrimFunc:
    root = s_tir.SBlock([], list(reads), list(writes), "root", body, alloc_buffers=list(allocated))
    return tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)
