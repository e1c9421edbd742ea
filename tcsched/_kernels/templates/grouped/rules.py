"""The `grouped` template's rules."""

import math
from collections.abc import Iterator, Sequence

from tcsched._base.dtypes import itemsize
from tcsched._cuda.gpus import MAX_REGISTERS_PER_THREAD, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import MMA_K_BYTES, MMA_M, MMA_N, SECTOR_BYTES
from tcsched._kernels.templates.base import Knobs, KnobValues, Template, up_to_extents
from tcsched._kernels.templates.checks import check_blocks, check_mma_sync, check_shared_bytes, check_stage_count
from tcsched._kernels.templates.grouped import cost
from tcsched._kernels.templates.grouped.plan import Plan
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.tiles import Tiles
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import Workload

_GROUP_BYTES = (4, 8, 16, 32)  # wider groups fill the sectors that they load, one group a block
_GROUP_COLUMNS = (2, 4, 8, 16, 32)
_WARPS = (1, 2, 4, 8)
_MAX_STAGES = 8


class GroupedTemplate(Template):
    name = "grouped"
    version = 3
    priority = 20
    operators = ("conv1d", "conv2d", "conv3d")
    keys = ("block_m", "block_groups", "warps", "stages")
    tile_weight = 1

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, Conv) and workload.groups > 1 and not workload.transposed

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        conv = _conv(workload)
        if reason := check_mma_sync(self.name, gpu):
            return reason
        if not conv.channels_last:
            return f"{self.name} takes convolutions with their channels last."
        size = itemsize(conv.dtype)
        channels = tuple(nbytes // size for nbytes in _GROUP_BYTES)
        if conv.ci // conv.groups not in channels or conv.co // conv.groups not in _GROUP_COLUMNS:
            return f"{self.name} takes groups with one of {channels} input channels and of {_GROUP_COLUMNS} outputs."
        if conv.ci * size % VECTOR_BYTES:
            return f"{self.name} copies {VECTOR_BYTES} bytes at a time, and a pixel of x has {conv.ci * size}."
        groups = max(SECTOR_BYTES * conv.groups // (conv.ci * size), MMA_N * conv.groups // conv.co)
        if _check_block(Plan(conv, MMA_M, groups, warps=1, stages=2), gpu):
            return f"{self.name} holds a group's whole window and weights at once, and these are too large."
        return None

    def check_config(self, workload: Workload, gpu: Gpu, config: Config) -> str | None:
        plan = Plan.of(workload, config)
        if reason := self.why_not(workload, gpu) or _check_knobs(plan) or _check_block(plan, gpu):
            return reason
        return check_blocks(Tiles(view_of(workload), config).count)

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        for config in self.combinations(_values_for_shape(workload, space)):
            if self.check_config(workload, gpu, config) is None:
                yield config

    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        shaped = _values_for_shape(workload, space)
        wanted = {**{key: min(value, shaped[key][-1]) for key, value in defaults.items()}, **given}
        return self.nearest_legal(workload, gpu, space, given, wanted)

    def describe(self, config: Config) -> str:
        return "{template} {block_m} g{block_groups} w{warps} s{stages}".format_map(config)

    def issued_macs(self, workload: Workload, config: Config) -> int:
        plan = Plan.of(workload, config)
        rows = math.ceil(view_of(workload).shape[Role.ROW] / MMA_M) * MMA_M
        groups = math.ceil(plan.conv.groups / plan.block_groups) * plan.block_groups
        return groups * rows * plan.issued_columns * plan.k_steps * MMA_K_BYTES // itemsize(workload.dtype)

    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return cost.traits(_conv(workload), gpu, [Plan.of(workload, config) for config in configs])


def _conv(workload: Workload) -> Conv:
    assert isinstance(workload, Conv)
    return workload


def _check_knobs(plan: Plan) -> str | None:
    if plan.block_m % MMA_M:
        return f"block_m={plan.block_m} must be a multiple of {MMA_M}."
    if plan.warps not in _WARPS:
        return f"warps={plan.warps} must be one of {_WARPS}."
    if reason := check_stage_count(plan.stages, _MAX_STAGES):
        return reason
    if plan.block_groups.bit_count() > 1:
        return f"block_groups={plan.block_groups} must be a power of two."
    if plan.warp_groups * plan.group_bytes < SECTOR_BYTES or plan.warp_columns < MMA_N:
        return (
            f"block_groups={plan.block_groups} must give each of warps={plan.warps} at least {SECTOR_BYTES} bytes of "
            f"an input pixel, and {MMA_N} output channels."
        )
    return None


def _check_block(plan: Plan, gpu: Gpu) -> str | None:
    if reason := check_shared_bytes(plan.shared_bytes, gpu, "Use fewer groups or stages."):
        return reason
    if plan.registers > MAX_REGISTERS_PER_THREAD:
        return (
            f"it needs about {plan.registers} registers a thread, and a thread has {MAX_REGISTERS_PER_THREAD}. Use "
            "fewer groups or more warps."
        )
    return None


def _values_for_shape(workload: Workload, space: KnobValues) -> dict[str, tuple[int, ...]]:
    groups, rows, *_ = view_of(workload).shape
    return up_to_extents(space, block_groups=groups, block_m=rows)
