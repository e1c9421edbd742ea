"""Tensor intrinsics for wmma. Each pairs the loops that it stands for with the call that replaces them.

Each is registered on first use, and its function returns the name to give to `tensorize`. A's fragment is
[m, k] and B's is [n, k], whichever way their tiles lie in shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import s_tir, tirx

from tcsched._kernels.templates.wmma import nodes
from tcsched._tvm.aliases import Buffer, PrimExpr, PrimFunc, Stmt

OPERAND_SCOPES = ("wmma.matrix_a", "wmma.matrix_b")
ACCUMULATOR_SCOPE = "wmma.accumulator"
TILE_SCOPE = "shared.dyn"
STAGING_SCOPE = "warp"  # one buffer for each warp; it is given a place in shared memory after scheduling


class Fragment(NamedTuple):
    m: int
    n: int
    k: int


class _Matrix(NamedTuple):
    shape: tuple[int, int]
    dtype: str
    scope: str


@functools.cache
def load(fragment: Fragment, dtype: str, operand: int, k_major: bool) -> str:
    shape = (fragment[operand], fragment.k)
    # To wmma, B is [k, n], so a tile with K contiguous is row-major for A and column-major for B.
    order = "row_major" if k_major == (operand == 0) else "col_major"

    def meaning(held: Buffer, tile: Buffer) -> Stmt:
        def element(i: PrimExpr, k: PrimExpr) -> dict[str, Any]:
            return _assignment(held, (i, k), lambda value: value, (tile, (i, k) if k_major else (k, i)))

        return nodes.stage("load", {"i": shape[0], "k": shape[1]}, element)

    def call(held: Buffer, tile: Buffer) -> PrimExpr:
        pointer = tile.access_ptr("r")
        return tirx.op.tvm_load_matrix_sync(held.data, *fragment, _slot(held), pointer, tile.strides[0], order)

    held = _Matrix(shape, dtype, OPERAND_SCOPES[operand])
    tile = _Matrix(shape if k_major else shape[::-1], dtype, TILE_SCOPE)
    return _register(f"load_{'ab'[operand]}_{order}", fragment, [held, tile], meaning, call)


@functools.cache
def zero(fragment: Fragment, accumulate: str) -> str:
    nothing = tirx.const(0, accumulate)

    def meaning(accumulator: Buffer) -> Stmt:
        axes = {"i": fragment.m, "j": fragment.n}
        return nodes.stage("zero", axes, lambda i, j: _assignment(accumulator, (i, j), lambda: nothing))

    def call(accumulator: Buffer) -> PrimExpr:
        return tirx.op.tvm_fill_fragment(accumulator.data, *fragment, _slot(accumulator), nothing)

    return _register("zero", fragment, [_Matrix(fragment[:2], accumulate, ACCUMULATOR_SCOPE)], meaning, call)


@functools.cache
def multiply(fragment: Fragment, dtype: str, accumulate: str) -> str:
    def meaning(accumulator: Buffer, a: Buffer, b: Buffer) -> Stmt:
        def element(i: PrimExpr, j: PrimExpr, k: PrimExpr) -> dict[str, Any]:
            return _assignment(accumulator, (i, j), multiply_add, (accumulator, (i, j)), (a, (i, k)), (b, (j, k)))

        return nodes.stage("multiply", dict(zip("ijk", fragment, strict=True)), element, "SSR")

    def call(accumulator: Buffer, a: Buffer, b: Buffer) -> PrimExpr:
        return tirx.op.tvm_mma_sync(
            *(part for held in (accumulator, a, b, accumulator) for part in (held.data, _slot(held)))
        )

    operands = [_Matrix((fragment[index], fragment.k), dtype, scope) for index, scope in enumerate(OPERAND_SCOPES)]
    matrices = [_Matrix(fragment[:2], accumulate, ACCUMULATOR_SCOPE), *operands]
    return _register("multiply", fragment, matrices, meaning, call, updates=True)


@functools.cache
def store(fragment: Fragment, accumulate: str) -> str:
    def meaning(staging: Buffer, accumulator: Buffer) -> Stmt:
        axes = {"i": fragment.m, "j": fragment.n}
        return nodes.stage(
            "store", axes, lambda i, j: _assignment(staging, (i, j), lambda value: value, (accumulator, (i, j)))
        )

    def call(staging: Buffer, accumulator: Buffer) -> PrimExpr:
        pointer = staging.access_ptr("w")
        return tirx.op.tvm_store_matrix_sync(
            accumulator.data, *fragment, _slot(accumulator), pointer, staging.strides[0], "row_major"
        )

    matrices = [_Matrix(fragment[:2], accumulate, scope) for scope in (STAGING_SCOPE, ACCUMULATOR_SCOPE)]
    return _register("store", fragment, matrices, meaning, call)


def multiply_add(accumulator: PrimExpr, a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return accumulator + a.astype(accumulator.ty.dtype) * b.astype(accumulator.ty.dtype)


def _assignment(
    target: Buffer, at: Sequence[PrimExpr], value: Callable[..., PrimExpr], *sources: PrimExpr
) -> dict[str, Any]:
    """The contents of a block that sets one element from one element of each (buffer, indices) in `sources`."""
    return {
        "body": tirx.BufferStore(target, value(*(source[indices] for source, indices in sources)), list(at)),
        "reads": [nodes.point(source, indices) for source, indices in sources],
        "writes": [nodes.point(target, at)],
    }


def _slot(held: Buffer) -> PrimExpr:
    """Where a matrix lies in its array of fragments, which TVM sees as one large row-major matrix."""
    (rows, columns), pitch = held.shape, held.strides[0]
    return held.elem_offset // (rows * pitch) * (pitch // columns) + held.elem_offset % pitch // columns


def _register(
    action: str,
    fragment: Fragment,
    matrices: Sequence[_Matrix],
    meaning: Callable[..., PrimExpr],
    call: Callable[..., PrimExpr],
    *,
    updates: bool = False,
) -> str:
    """The first matrix is written, and read as well if the intrinsic `updates` it. The others are read."""

    def function(body: Callable[..., PrimExpr], *, strided: bool) -> PrimFunc:
        params = []
        for index, matrix in enumerate(matrices):
            strides = [tirx.Var(name, "int32") for name in ("pitch", "step")] if strided else None
            params.append(nodes.buffer(f"matrix{index}", *matrix, strides=strides, offset_factor=1))
        regions = [nodes.whole(param) for param in params]
        return nodes.schedulable(params, body(*params), reads=regions if updates else regions[1:], writes=regions[:1])

    dtypes = "_".join(matrix.dtype for matrix in matrices)
    name = f"tcsched.wmma_{action}_{'x'.join(map(str, fragment))}_{dtypes}"
    implementation = function(lambda *params: tirx.Evaluate(call(*params)), strided=True)
    s_tir.TensorIntrin.register(name, function(meaning, strided=False), implementation, override=True)
    return name
