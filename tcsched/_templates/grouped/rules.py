"""The `grouped` template's rules."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tcsched._cost.kernels import Kernels
from tcsched._cost.occupancy import occupancy_of
from tcsched._errors import IllegalConfig
from tcsched._gpus import MAX_GRID_X, MAX_REGISTERS_PER_THREAD, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Knobs, KnobValues, Program, Template
from tcsched._templates.gemm.fragments import MMA_K_BYTES, MMA_M, MMA_N
from tcsched._templates.grouped import cost
from tcsched._templates.grouped.plan import SECTOR_BYTES, Plan
from tcsched._workloads.dtypes import itemsize
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.records import Workload

_GROUP_BYTES = (4, 8, 16, 32)  # wider groups fill the sectors that they load, one group a block
_GROUP_COLUMNS = (2, 4, 8, 16, 32)
_WARPS = (1, 2, 4, 8)
_MAX_STAGES = 8


class GroupedTemplate(Template):
    name = "grouped"
    version = 1
    priority = 20
    operators = ("conv1d", "conv2d", "conv3d")
    keys = ("block_m", "block_groups", "warps", "stages")

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, Conv) and workload.groups > 1 and not workload.transposed

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        conv = _conv(workload)
        if gpu.capability < 80:
            return f"{self.name} needs cp.async and the m16n8k16 instruction, from sm_80; {gpu} is {gpu.arch}."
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
        plan = Plan.of(_conv(workload), config)
        if reason := self.why_not(workload, gpu) or _check_knobs(plan) or _check_block(plan, gpu):
            return reason
        blocks = workload.tiles(config).count
        return f"it needs {blocks} blocks, and a grid has at most {MAX_GRID_X}." if blocks > MAX_GRID_X else None

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        for config in self._product(_values_for_shape(workload, space)):
            if self.check_config(workload, gpu, config) is None:
                yield config

    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        shaped = _values_for_shape(workload, space)
        wanted = {**{key: min(value, shaped[key][-1]) for key, value in defaults.items()}, **given}
        configs = sorted(
            self._product({**space, **{key: (value,) for key, value in given.items()}}),
            key=lambda config: sum(abs(math.log2(config[key] / wanted[key])) for key in self.keys),
        )
        for config in configs:
            if self.check_config(workload, gpu, config) is None:
                return config
        reason = self.check_config(workload, gpu, configs[0])
        raise IllegalConfig(f"the config {self.describe(configs[0])} is refused: {reason}")

    def describe(self, config: Config) -> str:
        return "{template} {block_m} g{block_groups} w{warps} s{stages}".format_map(config)

    def issued_macs(self, workload: Workload, config: Config) -> int:
        plan = Plan.of(_conv(workload), config)
        rows = math.ceil(plan.conv.view.shape[Role.ROW] / MMA_M) * MMA_M
        groups = math.ceil(plan.conv.groups / plan.block_groups) * plan.block_groups
        return groups * rows * plan.issued_columns * plan.k_steps * MMA_K_BYTES // itemsize(workload.dtype)

    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return cost.traits(_conv(workload), gpu, [Plan.of(_conv(workload), config) for config in configs])

    def blocks_per_sm(self, workload: Workload, gpu: Gpu, config: Config) -> int:
        return int(occupancy_of(self.cost_traits(workload, gpu, [config]), gpu).blocks[0])

    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.grouped import codegen

        return codegen.generate(Plan.of(_conv(workload), config), gpu, name)

    def _product(self, values: KnobValues) -> Iterator[Config]:
        for choice in itertools.product(*(values[key] for key in self.keys)):
            yield {"template": self.name, **dict(zip(self.keys, choice, strict=True))}


def _conv(workload: Workload) -> Conv:
    assert isinstance(workload, Conv)
    return workload


def _check_knobs(plan: Plan) -> str | None:
    if plan.block_m % MMA_M:
        return f"block_m={plan.block_m} must be a multiple of {MMA_M}."
    if plan.warps not in _WARPS:
        return f"warps={plan.warps} must be one of {_WARPS}."
    if not 2 <= plan.stages <= _MAX_STAGES:
        return f"stages={plan.stages} must be from 2 to {_MAX_STAGES}."
    if plan.block_groups.bit_count() > 1:
        return f"block_groups={plan.block_groups} must be a power of two."
    if plan.warp_groups * plan.group_bytes < SECTOR_BYTES or plan.warp_columns < MMA_N:
        return (
            f"block_groups={plan.block_groups} must give each of warps={plan.warps} at least {SECTOR_BYTES} bytes of "
            f"an input pixel, and {MMA_N} output channels."
        )
    return None


def _check_block(plan: Plan, gpu: Gpu) -> str | None:
    if plan.shared_bytes > gpu.shared_bytes_per_block:
        return (
            f"it needs {plan.shared_bytes} bytes of shared memory, and {gpu} has {gpu.shared_bytes_per_block} for a "
            "block. Use fewer groups or stages."
        )
    if plan.registers > MAX_REGISTERS_PER_THREAD:
        return (
            f"it needs about {plan.registers} registers a thread, and a thread has {MAX_REGISTERS_PER_THREAD}. Use "
            "fewer groups or more warps."
        )
    return None


def _values_for_shape(workload: Workload, space: KnobValues) -> dict[str, tuple[int, ...]]:
    """Drop the tile sizes beyond the first that covers the shape."""
    values = dict(space)
    for key, extent in zip(("block_groups", "block_m"), _conv(workload).view.shape, strict=False):
        values[key] = space[key][: 1 + sum(size < extent for size in space[key])]
    return values
