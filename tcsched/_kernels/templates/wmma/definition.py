"""The unscheduled function: any operator as gathers, a GEMM of whole tiles and a scatter.

Every stage is indexed by the output tile, `block`, and by an index inside that tile. All that is particular to the
operator stays inside the gathers and the scatter, so the schedule sees only rectangular regions. The stages' buffers
are never whole in memory: the schedule shrinks each to one tile.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tcsched._base.sizes import bind
from tcsched._kernels.templates.wmma import nodes
from tcsched._kernels.templates.wmma.intrinsics import STAGING_SCOPE, TILE_SCOPE, multiply_add
from tcsched._kernels.templates.wmma.layout import Side
from tcsched._kernels.templates.wmma.tiling import Tiling, or_zero
from tcsched._tvm.aliases import Buffer, PrimExpr
from tcsched._workloads.gemm.access import Access, Role


def gathered_extras(tiling: Tiling) -> dict[str, Access]:
    """The epilogue's tensors that are worth loading in vectors, by the name of the stage that loads each."""
    return {
        f"extra{index}_values": access
        for index, access in enumerate(tiling.destination.extras)
        if min(access.vector_length(Role.COLUMN), tiling.out_vector) > 1
    }


def flat_buffer(tiling: Tiling, access: Access) -> Buffer:
    dtype, tensor = tiling.offset_dtype(access), access.tensor
    extents = {key: var.astype(dtype) for key, var in tiling.extents.items()}
    size = math.prod((bind(size, extents) for size in tensor.shape), start=tirx.const(1, dtype))
    return nodes.buffer(f"{tensor.name}_flat", [size], tensor.dtype)


def _opaque(conditions: list[PrimExpr]) -> PrimExpr:
    """Their conjunction, from which TVM can deduce nothing. It guards every read of a stage that lives in registers.

    Under `row < 1` TVM would write 0 for the row. The read would then no longer match the write, and the stage would
    stay as large as the whole warp's share, on the stack.
    """
    return tirx.call_pure_extern("bool", "bool", tirx.all(*conditions))


class Definition:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.tensors = {name: flat_buffer(tiling, access) for name, access in tiling.accesses.items()}
        self._stages: list[PrimExpr] = []
        self._allocated: list[PrimExpr] = []
        self._output_axes = {"block": tiling.blocks, "i": tiling.rows.block, "j": tiling.columns.block}
        self._scatter(self._gemm(*map(self._operand, "ab", tiling.sides)))
        params = [*tiling.extents.values(), *self.tensors.values()]
        self.function = nodes.schedulable(params, tirx.SeqStmt(self._stages), allocated=self._allocated)

    def _elementwise(
        self, name: str, axes: dict[str, PrimExpr], scope: str, source: Buffer, value: Callable[..., PrimExpr]
    ) -> Buffer:
        """A stage that reads one buffer: a tensor anywhere, or an earlier stage at the same index."""
        result = nodes.buffer(name, list(axes.values()), source.dtype, scope)

        def contents(*index: PrimExpr) -> dict[str, Any]:
            read = nodes.whole(source) if source.scope() == "global" else nodes.point(source, index)
            body = tirx.BufferStore(result, value(*index), list(index))
            return {"body": body, "reads": [read], "writes": [nodes.point(result, index)]}

        self._stages.append(nodes.stage(name, axes, contents))
        self._allocated.append(result)
        return result

    def _operand(self, letter: str, side: Side) -> Buffer:
        tiling, tensor = self.tiling, self.tensors[side.access.tensor.name]
        axes = {"block": tiling.blocks, "k_tile": tiling.tile_count(Role.REDUCTION), "i": side.block, "k": side.block_k}

        def locate(
            block: PrimExpr, k_tile: PrimExpr, i: PrimExpr, k: PrimExpr
        ) -> tuple[PrimExpr, list[PrimExpr], list[PrimExpr]]:
            corner = tiling.operand_corner(block)
            indices = {Role.BATCH: corner[Role.BATCH], side.role: corner[side.role] + i}
            k_index = corner[Role.REDUCTION] + k_tile * side.block_k + k
            return tiling.locate(side.access, {**indices, Role.REDUCTION: k_index})

        def gather(*index: PrimExpr) -> PrimExpr:
            offset, inside, masks = locate(*index)
            # A copy that could be asynchronous has vectors that no mask cuts through.
            return or_zero(inside + masks if side.copy.kind.is_async else inside, tensor[offset])

        if tiling.is_async(side):
            return self._elementwise(f"{letter}_tile", axes, TILE_SCOPE, tensor, gather)
        fetched = self._elementwise(f"{letter}_fetched", axes, "local", tensor, gather)

        def masked(*index: PrimExpr) -> PrimExpr:
            masks = [] if side.copy.kind.is_async else locate(*index)[2]
            return or_zero([_opaque(masks)] if masks else [], fetched[index])

        return self._elementwise(f"{letter}_tile", axes, TILE_SCOPE, fetched, masked)

    def _gemm(self, a: Buffer, b: Buffer) -> Buffer:
        accumulate = self.tiling.view.workload.accumulate
        accumulator = nodes.buffer("accumulator", list(self._output_axes.values()), accumulate, STAGING_SCOPE)

        def contents(block: PrimExpr, i: PrimExpr, j: PrimExpr, k_tile: PrimExpr, k: PrimExpr) -> dict[str, Any]:
            at, left, right = (block, i, j), (block, k_tile, i, k), (block, k_tile, j, k)
            return {
                "init": tirx.BufferStore(accumulator, tirx.const(0, accumulate), at),
                "body": tirx.BufferStore(accumulator, multiply_add(accumulator[at], a[left], b[right]), at),
                "reads": [nodes.point(a, left), nodes.point(b, right)],
                "writes": [nodes.point(accumulator, at)],
            }

        axes = {**self._output_axes, "k_tile": a.shape[1], "k": a.shape[3]}
        self._stages.append(nodes.stage("gemm", axes, contents, "SSSRR"))
        self._allocated.append(accumulator)
        return accumulator

    def _locate_in_output(
        self, access: Access, block: PrimExpr, i: PrimExpr, j: PrimExpr
    ) -> tuple[PrimExpr, list[PrimExpr]]:
        """The element of a tensor that goes with one output, and the conditions for there to be one."""
        corner = self.tiling.corner(block)
        indices = {**corner, Role.ROW: corner[Role.ROW] + i, Role.COLUMN: corner[Role.COLUMN] + j}
        offset, inside, _ = self.tiling.locate(access, indices)
        return self.tensors[access.tensor.name][offset], inside

    def _gather_extra(self, name: str, access: Access) -> Buffer:
        def gather(*index: PrimExpr) -> PrimExpr:
            element, inside = self._locate_in_output(access, *index)
            return or_zero(inside, element)

        return self._elementwise(name, self._output_axes, "local", self.tensors[access.tensor.name], gather)

    def _scatter(self, accumulator: Buffer) -> None:
        destination = self.tiling.destination
        gathered = {access: self._gather_extra(name, access) for name, access in gathered_extras(self.tiling).items()}
        direct = {access.tensor.name: None for access in destination.extras if access not in gathered}

        def contents(*index: PrimExpr) -> dict[str, Any]:
            values = [
                gathered[access][index] if access in gathered else self._locate_in_output(access, *index)[0]
                for access in destination.extras
            ]
            element, inside = self._locate_in_output(destination.out, *index)
            store = tirx.BufferStore(element.source, destination.epilogue(accumulator[index], values), element.indices)
            reads = [nodes.point(source, index) for source in (accumulator, *gathered.values())]
            return {
                "body": tirx.IfThenElse(_opaque(inside), store, None) if inside else store,
                "reads": reads + [nodes.whole(self.tensors[name]) for name in direct],
                "writes": [nodes.whole(element.source)],
            }

        self._stages.append(nodes.stage("out", self._output_axes, contents))
