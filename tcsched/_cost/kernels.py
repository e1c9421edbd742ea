"""A table of kernels, described by what they ask of the hardware. The physics knows no template and no operator."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from tcsched._configs.copies import copy_kind
from tcsched._configs.rules import COMMON_KEYS
from tcsched._configs.templates import TEMPLATES
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._workloads.dtypes import itemsize
from tcsched._workloads.epilogue import SMOOTH_ACTIVATIONS
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import Workload
from tcsched._workloads.sizes import bind

# The share of the data sheet's peak that warp-level instructions reach, where it is meant for wgmma or tcgen05.
_WARP_LEVEL_SHARE = {90: 0.66, 100: 0.33, 103: 0.33, 110: 0.33}
# Assumed, not measured: wmma loads no fragments ahead of a barrier, so its tensor cores wait after each.
_WMMA_SHARE = 0.9
_SMOOTH_ACTIVATION_INSTRUCTIONS = 16
_FRAGMENT = 16
LINE_BYTES = 128
_GROUP_ROWS = 8


@dataclass(frozen=True)
class Kernels:
    """Every field has one column for each kernel. Those marked as pairs have two rows: for A, then for B."""

    batch: np.ndarray
    extent: np.ndarray  # pair: rows, columns
    depth: np.ndarray
    itemsize: np.ndarray
    operand_bytes: np.ndarray  # pair: distinct bytes, which for a convolution are fewer than the GEMM reads
    cold_share: np.ndarray  # of those, how much is not in L2 at the launch
    sum_bytes: np.ndarray  # of one accumulator
    output_bytes: np.ndarray  # of one output
    residual_bytes: np.ndarray  # that the epilogue reads for one output
    output_instructions: np.ndarray  # spent on one output

    tile: np.ndarray  # pair
    block_k: np.ndarray
    warps: np.ndarray  # pair
    stages: np.ndarray
    split_k: np.ndarray
    shared_bytes: np.ndarray
    fragment: np.ndarray  # pair: the rows and columns that a warp loads and multiplies at a time
    group_rows: np.ndarray  # blocks walk down this many rows of tiles before they move to the next column

    vector_bytes: np.ndarray  # pair: the width of one load
    run_bytes: np.ndarray  # pair: how much of a tile lies together in global memory, up to a cache line
    is_async: np.ndarray  # pair: 0 if the values pass through registers
    is_gathered: np.ndarray  # pair: 1 if addresses take more than one add, as a padded convolution's do
    multicast: np.ndarray  # pair: how many blocks of a cluster one load serves

    peak_macs_per_s: np.ndarray  # of the whole GPU, with this kernel's instruction
    barriers: np.ndarray  # for each K tile
    fragment_passes: np.ndarray  # shared-memory cycles that an operand's read takes, where 1 is free of conflicts
    stages_output: np.ndarray  # 1 if the sums leave through shared memory
    is_warpgroup: np.ndarray  # 1 for wgmma: a persistent block, fed by TMA, that multiplies out of shared memory

    def __len__(self) -> int:
        return len(self.batch)

    @functools.cached_property
    def tiles(self) -> np.ndarray:
        """A pair: how many cover the rows, and the columns."""
        return np.ceil(self.extent / self.tile)

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        return self.batch * self.tiles.prod(axis=0) * self.split_k

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The K tiles of one block."""
        return np.ceil(np.ceil(self.depth / self.block_k) / self.split_k)

    @functools.cached_property
    def warp_count(self) -> np.ndarray:
        return self.warps.prod(axis=0)

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        return self.batch * self.extent.prod(axis=0)

    @functools.cached_property
    def tiles_ahead(self) -> np.ndarray:
        """Loads run ahead by the stages that are not being read, or by one if they pass through registers."""
        return np.where(self.is_async.all(axis=0), self.stages - 1, np.minimum(self.stages - 1, 1))

    def take(self, columns: np.ndarray) -> "Kernels":
        return Kernels(*(getattr(self, field.name)[..., columns] for field in fields(self)))

    def with_values(self, **values: object) -> "Kernels":
        """A copy in which these fields are replaced; one value stands for every kernel."""
        shapes = {name: getattr(self, name).shape for name in values}
        return replace(self, **{name: _filled(value, shapes[name]) for name, value in values.items()})

    @staticmethod
    def joined(tables: Sequence["Kernels"]) -> "Kernels":
        names = (field.name for field in fields(Kernels))
        return Kernels(*(np.concatenate([getattr(table, name) for table in tables], axis=-1) for name in names))


def describe_kernels(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    """The kernels that our templates make of these complete configs."""
    view = view_of(workload)
    shared_bytes = [TEMPLATES[config["template"]].shared_bytes(view, config) for config in configs]
    return describe_tilings(workload, gpu, configs).with_values(shared_bytes=shared_bytes)


def describe_tilings(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    """Kernels built in each template's manner, with any tile, whose shared memory holds the stages and no more."""
    view, count = view_of(workload), len(configs)
    knobs = np.array([[config[key] for key in COMMON_KEYS] for config in configs], float).reshape(count, 7).T
    tile, block_k, warps, stages, split_k = knobs[:2], knobs[2], knobs[3:5], knobs[5], knobs[6]
    templates = np.array([config["template"] for config in configs], str)
    is_wmma, is_wgmma = templates == "wmma", templates == "wgmma"
    fragment_m = np.array([config.get("fragment_m", _FRAGMENT) for config in configs], float)
    batch, rows, columns, depth = view.shape
    size = view.a.itemsize
    kinds = [copy_kind(access, role) for access, role in view.operands]
    runs = [
        _run(access, kind.along, block_k if kind.along == Role.REDUCTION else side, workload)
        for (access, _), kind, side in zip(view.operands, kinds, tile, strict=True)
    ]
    gathered = [access.stride(role) is None or access.stride(Role.REDUCTION) is None for access, role in view.operands]
    distinct = [
        min(access.tensor.nbytes_at(workload.extents), batch * extent * depth * size)
        for access, extent in ((view.a, rows), (view.b, columns))
    ]
    residuals = sum(step.name == "residual" for step in workload.epilogue)

    # wmma multiplies int8 in 16×16×16 steps, which run at half the rate from sm_80 on.
    wmma_share = _WMMA_SHARE * (0.5 if size == 1 and gpu.capability >= 80 else 1.0)
    warp_level_share = _WARP_LEVEL_SHARE.get(gpu.capability, 1.0) * np.where(is_wmma, wmma_share, 1.0)

    def each(value: object) -> np.ndarray:
        return _filled(value, (count,))

    def pair(values: Sequence[object]) -> np.ndarray:
        return np.stack([each(value) for value in values])

    return Kernels(
        batch=each(batch),
        extent=pair((rows, columns)),
        depth=each(depth),
        itemsize=each(size),
        operand_bytes=pair(distinct),
        cold_share=each(1),
        sum_bytes=each(itemsize(workload.accumulate)),
        output_bytes=each(itemsize(workload.out)),
        residual_bytes=each(itemsize(workload.out) * residuals),
        output_instructions=each(_output_instructions(workload)),
        tile=tile,
        block_k=block_k,
        warps=warps,
        stages=stages,
        split_k=split_k,
        shared_bytes=stages * tile.sum(axis=0) * block_k * size,
        fragment=pair((fragment_m, _FRAGMENT**2 / fragment_m)),
        group_rows=each(_GROUP_ROWS),
        vector_bytes=pair([kind.vector * size for kind in kinds]),
        run_bytes=np.minimum(pair(runs) * size, LINE_BYTES),
        is_async=pair([kind.is_async and gpu.capability >= 80 for kind in kinds]) * (stages > 1),
        is_gathered=pair(gathered),
        multicast=pair((1, 1)),
        peak_macs_per_s=gpu.peak_macs_per_s(workload.accumulate) * np.where(is_wgmma, 1.0, warp_level_share),
        barriers=each(np.where(stages == 1, 2, 1)),
        fragment_passes=each(1),
        stages_output=each(is_wmma),
        is_warpgroup=each(is_wgmma),
    )


def _filled(value: object, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, float), shape)


def _run(access: Access, along: Role, side: np.ndarray, workload: Workload) -> np.ndarray:
    """How many elements of a tile follow one another in memory, when it spans `side` along this index."""
    if not access.is_contiguous_along(along):
        return np.ones_like(side)
    line = bind(access.sub_axes[along][-1].extent, workload.extents)
    if access.stride(along) == 1:
        return np.where(side >= line, np.inf, side)  # whole rows run on into each other
    return np.minimum(side, line)


def _output_instructions(workload: Workload) -> int:
    costs = (_SMOOTH_ACTIVATION_INSTRUCTIONS if step.name in SMOOTH_ACTIVATIONS else 1 for step in workload.epilogue)
    return sum(costs)
