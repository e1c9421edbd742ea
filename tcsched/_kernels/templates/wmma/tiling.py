"""What one config decides for one problem: the tiles, and which elements of a tensor a tile reaches."""

import math
from collections.abc import Mapping, Sequence

from tvm import tirx

from tcsched._base.sizes import Size, bind, ceil_div
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.gemm.grid import k_tiles_per_split
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.tirx.builder import divide, minimum
from tcsched._kernels.templates.tirx.iterators import is_within
from tcsched._kernels.templates.tirx.output import gemm_destination
from tcsched._kernels.templates.wmma.intrinsics import Fragment
from tcsched._kernels.templates.wmma.invariants import invariant
from tcsched._kernels.templates.wmma.layout import (
    FRAGMENT_K,
    Side,
    group_rows,
    has_async_copies,
    shared_bytes,
    sides_of,
    staging_layout,
)
from tcsched._runtime.kernel import Config
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role

# The smallest staging buffer is one fragment, which gives each of a warp's lanes this many elements.
_MOST_OUTPUTS_IN_A_VECTOR = 8
_MOST_HELD_OFFSETS = 8  # of one operand; more would spill


class Tiling:
    def __init__(self, problem: Problem, gpu: Gpu, config: Config) -> None:
        self.view, self.gpu, self.destination = problem.view, gpu, gemm_destination(problem, config)
        self._splits: int = config["split_k"]
        self.sides = self.rows, self.columns = sides_of(self.view, config)
        self.staging = staging_layout(self.view, *self.sides)
        self.fragment = Fragment(self.rows.fragment, self.columns.fragment, FRAGMENT_K)
        self.shared_bytes = shared_bytes(self.view, config)
        self._group_rows = group_rows(self.view, config)
        self.stages: int = config["stages"]
        self.warps = self.rows.warps * self.columns.warps
        self.tile = (1, self.rows.block, self.columns.block, config["block_k"])  # by role
        self.extents = {key: tirx.Var(key, "int32") for key in self.view.workload.dynamic}
        self._k_tiles_per_split = bind(k_tiles_per_split(self.view, config), self.extents)
        accesses = (self.view.a, self.view.b, *self.destination.extras, self.destination.out)
        self.accesses = {access.tensor.name: access for access in accesses}  # one for each tensor
        self.out_vector = min(self.destination.out.vector_length(Role.COLUMN), _MOST_OUTPUTS_IN_A_VECTOR)

    @property
    def grid(self) -> tuple[tuple[Size, int], ...]:
        """The extent and the tile of each role that is spread over blocks."""
        return tuple((self.view.extent(role), self.tile[role]) for role in (Role.BATCH, Role.ROW, Role.COLUMN))

    @property
    def blocks(self) -> PrimExpr:
        return self._splits * math.prod(map(self.tile_count, (Role.BATCH, Role.ROW, Role.COLUMN)))

    def tile_count(self, role: Role) -> PrimExpr:
        """Along K, those of one block."""
        if role == Role.REDUCTION and self._splits > 1:
            return self._k_tiles_per_split
        return ceil_div(bind(self.view.extent(role), self.extents), self.tile[role])

    def is_async(self, side: Side) -> bool:
        return side.copy.kind.is_async and has_async_copies(self.gpu)

    def corner(self, block: PrimExpr) -> dict[Role, PrimExpr]:
        """Where a block's tile starts in its destination, which with split-K has a batch for each split."""
        row_tiles, column_tiles = self.tile_count(Role.ROW), self.tile_count(Role.COLUMN)
        group = self._group_rows
        if self.extents:
            plane, index = divide(block, row_tiles * column_tiles)
            top, index = divide(index, group * column_tiles)
            across, down = divide(index, 1 if group == 1 else minimum(group, row_tiles - top * group))
            corner = plane, (top * group + down) * self.rows.block, across * self.columns.block
            return dict(zip(Role, corner, strict=False))
        groups, step = row_tiles // group, block // group
        return {
            Role.BATCH: step // column_tiles // groups,
            Role.ROW: (step // column_tiles % groups * group + block % group) * self.rows.block,
            Role.COLUMN: step % column_tiles * self.columns.block,
        }

    def operand_corner(self, block: PrimExpr) -> dict[Role, PrimExpr]:
        corner = self.corner(block)
        if self._splits == 1:
            return {**corner, Role.REDUCTION: 0}
        plane, batches = corner[Role.BATCH], self.tile_count(Role.BATCH)
        split, batch = divide(plane, batches) if self.extents else (plane // batches, plane % batches)
        k_start = split * (self._k_tiles_per_split * self.tile[Role.REDUCTION])
        return {**corner, Role.BATCH: batch, Role.REDUCTION: invariant(k_start) if self.extents else k_start}

    def _covered(self, role: Role) -> int:
        """What an extent must be a multiple of, for no tile to overhang it."""
        return self.tile[role] * (self._splits if role == Role.REDUCTION else 1)

    def offset_dtype(self, access: Access) -> str:
        """int32 only if no offset can leave it, even in the part of a tile that overhangs the tensor."""
        if self.extents:
            return "int64"
        reach = abs(access.origin[0])
        for role, sub_axes in zip(Role, access.sub_axes, strict=True):
            for level, sub_axis in enumerate(sub_axes):
                reach += abs(bind(sub_axis.steps[0], {})) * (
                    bind(sub_axis.extent, {}) + (0 if level else self._covered(role))
                )
        return "int32" if max(reach, math.prod(access.tensor.shape_at({}))) < 2**31 else "int64"

    def locate(
        self, access: Access, indices: Mapping[Role, PrimExpr]
    ) -> tuple[PrimExpr, list[PrimExpr], list[PrimExpr]]:
        """An element's offset, the conditions for its address to be inside the tensor, and those of its masks."""
        dtype = self.offset_dtype(access)
        wide_extents = {key: var.astype(dtype) for key, var in self.extents.items()}
        offset, coordinates = tirx.const(access.origin[0], dtype), list(map(tirx.const, access.origin[1:]))
        offset = sum((bind(term, wide_extents) for term in access.run_time_origin), start=offset)
        inside = []
        held = self._side_with_held_offsets(indices)
        for role, index in indices.items():
            if held and role == Role.REDUCTION:
                offset, *coordinates = map(invariant, (offset, *coordinates))
            extent = self.view.extent(role)
            if held and role == held.role and not isinstance(extent, int):
                # Past a run-time edge an operand repeats its last vector, which reaches no output and needs no guard.
                kind = held.copy.kind
                index = tirx.min(index, bind(extent, self.extents) - (kind.vector if kind.along == role else 1))
            elif role != Role.BATCH and not (isinstance(extent, int) and extent % self._covered(role) == 0):
                inside.append(index < bind(extent, self.extents))
            for sub_axis, value in zip(access.sub_axes[role], access.split(role, index, self.extents), strict=True):
                offset += value.astype(dtype) * bind(sub_axis.steps[0], wide_extents)
                coordinates = [
                    known + value * step for known, step in zip(coordinates, sub_axis.steps[1:], strict=True)
                ]
        masks: list[PrimExpr] = []
        for coordinate, bound in zip(coordinates, access.bounds, strict=True):
            limit = bind(bound.limit, self.extents)
            within = [is_within(coordinate, limit)] if held else [coordinate >= 0, coordinate < limit]
            (masks if bound.is_mask else inside).extend(within)
        return offset, inside, masks

    def _side_with_held_offsets(self, indices: Mapping[Role, PrimExpr]) -> Side | None:
        """The operand that these indices are for, if its threads keep an offset for each of their rows or columns."""
        if not self.extents or Role.REDUCTION not in indices:
            return None
        side = self.rows if Role.ROW in indices else self.columns
        lines, vectors = side.copy.loads
        return side if (lines if side.copy.kind.along == Role.REDUCTION else vectors) <= _MOST_HELD_OFFSETS else None


def or_zero(conditions: Sequence[PrimExpr], value: PrimExpr) -> PrimExpr:
    """`value` where all the conditions hold. Elsewhere it is not evaluated, and reads as zero."""
    return tirx.if_then_else(tirx.all(*conditions), value, tirx.const(0, value.ty.dtype)) if conditions else value
