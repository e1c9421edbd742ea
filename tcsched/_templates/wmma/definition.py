"""The unscheduled function: any operator as gathers, a product of whole tiles and a scatter.

Every stage is indexed by the output tile, `block`, and by a place inside that tile. All that is particular to the
operator stays inside the gathers and the scatter, so the schedule sees only rectangular regions. The stages' buffers
are never whole in memory: the schedule shrinks each to one tile.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tcsched._configs.wmma import Side
from tcsched._templates.wmma import nodes
from tcsched._templates.wmma.intrinsics import STRIP_SCOPE, TILE_SCOPE, add_product
from tcsched._templates.wmma.tiling import Tiling, or_zero
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.sizes import bind


def gathered_extras(tiling: Tiling) -> dict[str, Access]:
    """The epilogue's tensors that are worth loading in vectors, by the name of the stage that loads each."""
    return {
        f"extra{index}_values": access
        for index, access in enumerate(tiling.problem.extras)
        if min(access.vector_length(Role.COLUMN), tiling.out_vector) > 1
    }


def _opaque(conditions: list[Any]) -> Any:
    """Their conjunction, from which TVM can deduce nothing. It guards every read of a stage that lives in registers.

    Under `row < 1` TVM would write 0 for the row. The read would then no longer match the write, and the stage would
    stay as large as the whole warp's share, on the stack.
    """
    return tirx.call_pure_extern("bool", "bool", tirx.all(*conditions))


class Definition:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.tensors = {name: self._flat(access) for name, access in tiling.accesses.items()}
        self._stages: list[Any] = []
        self._allocated: list[Any] = []
        self._output_axes = {"block": tiling.blocks, "i": tiling.rows.block, "j": tiling.columns.block}
        self._scatter(self._product(*map(self._operand, "ab", tiling.sides)))
        params = [*tiling.extents.values(), *self.tensors.values()]
        self.function = nodes.schedulable(params, tirx.SeqStmt(self._stages), allocated=self._allocated)

    def _flat(self, access: Access) -> Any:
        dtype, tensor = self.tiling.offset_dtype(access), access.tensor
        extents = {key: var.astype(dtype) for key, var in self.tiling.extents.items()}
        size = math.prod((bind(size, extents) for size in tensor.shape), start=tirx.const(1, dtype))
        return nodes.buffer(f"{tensor.name}_flat", [size], tensor.dtype)

    def _elementwise(self, name: str, axes: dict[str, Any], scope: str, source: Any, value: Callable[..., Any]) -> Any:
        """A stage that reads one buffer: a tensor anywhere, or an earlier stage at the same place."""
        result = nodes.buffer(name, list(axes.values()), source.dtype, scope)

        def contents(*place: Any) -> dict[str, Any]:
            read = nodes.whole(source) if source.scope() == "global" else nodes.point(source, place)
            body = tirx.BufferStore(result, value(*place), list(place))
            return {"body": body, "reads": [read], "writes": [nodes.point(result, place)]}

        self._stages.append(nodes.stage(name, axes, contents))
        self._allocated.append(result)
        return result

    def _operand(self, letter: str, side: Side) -> Any:
        tiling, tensor = self.tiling, self.tensors[side.access.tensor.name]
        axes = {"block": tiling.blocks, "k_tile": tiling.tile_count(Role.REDUCTION), "i": side.block, "k": side.block_k}

        def locate(block: Any, k_tile: Any, i: Any, k: Any) -> tuple[Any, list[Any], list[Any]]:
            corner = tiling.corner(block)
            indices = {Role.BATCH: corner[Role.BATCH], side.role: corner[side.role] + i}
            return tiling.locate(side.access, {**indices, Role.REDUCTION: k_tile * side.block_k + k})

        def gather(*place: Any) -> Any:
            offset, inside, masks = locate(*place)
            # A copy that could be asynchronous has vectors that no mask cuts through.
            return or_zero(inside + masks if side.copy.kind.is_async else inside, tensor[offset])

        if tiling.is_async(side):
            return self._elementwise(f"{letter}_tile", axes, TILE_SCOPE, tensor, gather)
        fetched = self._elementwise(f"{letter}_fetched", axes, "local", tensor, gather)

        def masked(*place: Any) -> Any:
            masks = [] if side.copy.kind.is_async else locate(*place)[2]
            return or_zero([_opaque(masks)] if masks else [], fetched[place])

        return self._elementwise(f"{letter}_tile", axes, TILE_SCOPE, fetched, masked)

    def _product(self, a: Any, b: Any) -> Any:
        accumulate = self.tiling.view.workload.accumulate
        sums = nodes.buffer("sums", list(self._output_axes.values()), accumulate, STRIP_SCOPE)

        def contents(block: Any, i: Any, j: Any, k_tile: Any, k: Any) -> dict[str, Any]:
            at, left, right = (block, i, j), (block, k_tile, i, k), (block, k_tile, j, k)
            return {
                "init": tirx.BufferStore(sums, tirx.const(0, accumulate), at),
                "body": tirx.BufferStore(sums, add_product(sums[at], a[left], b[right]), at),
                "reads": [nodes.point(a, left), nodes.point(b, right)],
                "writes": [nodes.point(sums, at)],
            }

        axes = {**self._output_axes, "k_tile": a.shape[1], "k": a.shape[3]}
        self._stages.append(nodes.stage("product", axes, contents, "SSSRR"))
        self._allocated.append(sums)
        return sums

    def _locate_in_output(self, access: Access, block: Any, i: Any, j: Any) -> tuple[Any, list[Any]]:
        """The element of a tensor that goes with one output, and the conditions for there to be one."""
        corner = self.tiling.corner(block)
        indices = {**corner, Role.ROW: corner[Role.ROW] + i, Role.COLUMN: corner[Role.COLUMN] + j}
        offset, inside, _ = self.tiling.locate(access, indices)
        return self.tensors[access.tensor.name][offset], inside

    def _gather_extra(self, name: str, access: Access) -> Any:
        def gather(*place: Any) -> Any:
            element, inside = self._locate_in_output(access, *place)
            return or_zero(inside, element)

        return self._elementwise(name, self._output_axes, "local", self.tensors[access.tensor.name], gather)

    def _scatter(self, sums: Any) -> None:
        problem = self.tiling.problem
        gathered = {access: self._gather_extra(name, access) for name, access in gathered_extras(self.tiling).items()}
        direct = {access.tensor.name: None for access in problem.extras if access not in gathered}

        def contents(*place: Any) -> dict[str, Any]:
            values = [
                gathered[access][place] if access in gathered else self._locate_in_output(access, *place)[0]
                for access in problem.extras
            ]
            element, inside = self._locate_in_output(problem.out, *place)
            store = tirx.BufferStore(element.source, problem.epilogue(sums[place], values), element.indices)
            reads = [nodes.point(source, place) for source in (sums, *gathered.values())]
            return {
                "body": tirx.IfThenElse(_opaque(inside), store, None) if inside else store,
                "reads": reads + [nodes.whole(self.tensors[name]) for name in direct],
                "writes": [nodes.whole(element.source)],
            }

        self._stages.append(nodes.stage("out", self._output_axes, contents))
