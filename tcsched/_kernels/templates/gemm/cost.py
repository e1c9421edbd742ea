"""The cost traits that follow from a GEMM view and a tiling. Each template's cost.py adds its own."""

from collections.abc import Sequence

import numpy as np

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import bind
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels, filled
from tcsched._kernels.hardware import CACHE_LINE_BYTES
from tcsched._kernels.templates.gemm.copies import copy_kind
from tcsched._kernels.templates.gemm.rules import COMMON_KEYS
from tcsched._runtime.kernel import Config
from tcsched._workloads.epilogue import FACTOR, NORMALIZED_RESIDUAL, QUANTIZED_RESIDUAL, RESIDUAL, STEP_KINDS, StepKind
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.pixel_boxes import loads_windows_by_tma, tiled_view
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.gemm.workload import GemmWorkload

FRAGMENT = 16
_WARP_LEVEL_SHARE = {90: 0.66, 100: 0.25, 103: 0.25, 110: 0.25}
_GROUP_ROWS = 8  # the usual threadblock swizzle, for kernels that are not ours


def warp_level_share(gpu: Gpu) -> float:
    """The share of the data sheet's peak that mma.sync reaches, where that peak is meant for wgmma or tcgen05."""
    return _WARP_LEVEL_SHARE.get(gpu.capability, 1.0)


def gemm_traits(view: GemmView, gpu: Gpu, configs: Sequence[Config], *, share_of_peak: float) -> Kernels:
    """Multistage kernels whose warps copy, load fragments and multiply, with nothing else in shared memory."""
    workload, count = view.workload, len(configs)
    knobs = np.array([[config[key] for key in COMMON_KEYS] for config in configs], float).reshape(count, 7).T
    tile, block_k, warps, stages, split_k = knobs[:2], knobs[2], knobs[3:5], knobs[5], knobs[6]
    batch, rows, columns, depth = view.shape
    size = view.a.itemsize
    kinds = [copy_kind(access, role) for access, role in view.operands]
    runs = [
        _run(access, kind.along, block_k if kind.along == Role.REDUCTION else side, workload)
        for (access, _), kind, side in zip(view.operands, kinds, tile, strict=True)
    ]
    gathered = [access.stride(role) is None or access.stride(Role.REDUCTION) is None for access, role in view.operands]
    by_tma = np.array([loads_windows_by_tma(config) for config in configs], bool)
    wasted_rows = [tiled_view(view, config).shape[Role.ROW] - rows for config in configs] if by_tma.any() else 0
    distinct = [
        min(access.tensor.nbytes_at(workload.extents), batch * extent * depth * size)
        for access, extent in ((view.a, rows), (view.b, columns))
    ]
    residual_bytes = {
        RESIDUAL: itemsize(workload.out),
        FACTOR: itemsize(workload.out),
        QUANTIZED_RESIDUAL: 1,
        NORMALIZED_RESIDUAL: 4,
    }
    steps = steps_by_column(workload)

    def each(value: object) -> np.ndarray:
        return filled(value, (count,))

    def pair(values: Sequence[object]) -> np.ndarray:
        return np.stack([each(value) for value in values])

    return Kernels(
        batch=each(batch),
        extent=pair((rows, columns)),
        wasted_rows=each(wasted_rows),
        depth=each(depth),
        itemsize=each(size),
        operand_bytes=pair(distinct),
        cold_share=each(1),
        accumulator_bytes=each(itemsize(workload.accumulate)),
        output_bytes=each(itemsize(workload.out) / (2 if workload.gate else 1)),
        residual_bytes=each(sum(residual_bytes.get(step.operand, 0) for step in workload.epilogue if step.operand)),
        output_instructions=each(sum(kind.instructions * share for kind, share in steps)),
        output_specials=each(sum(kind.specials * share for kind, share in steps)),
        inputs_from_dram=each(bool(view.epilogue_inputs)),
        tile=tile,
        block_k=block_k,
        warps=warps,
        stages=stages,
        split_k=split_k,
        shared_bytes=stages * tile.sum(axis=0) * block_k * size,
        fragment=pair((FRAGMENT, FRAGMENT)),
        group_rows=each(_GROUP_ROWS),
        vector_bytes=pair([kind.vector * size for kind in kinds]),
        run_bytes=np.minimum(pair(runs) * size, CACHE_LINE_BYTES),
        is_async=pair([kind.is_async and gpu.capability >= 80 for kind in kinds]) * (stages > 1),
        is_gathered=pair((gathered[0] & ~by_tma, gathered[1])),
        multicast=pair((1, 1)),
        peak_macs_per_s=each(gpu.peak_macs_per_s(workload.accumulate) * share_of_peak),
        barriers=each(np.where(stages == 1, 2, 1)),
        fragment_passes=each(1),
    )


def steps_by_column(workload: GemmWorkload) -> list[tuple[StepKind, float]]:
    """Each step after the MMAs, with the share of the GEMM's columns that it is done for."""
    gate = [(STEP_KINDS[name], 0.5) for name in (workload.gate, "multiply")] if workload.gate else []
    return [*((step.kind, 1.0) for step in workload.epilogue), *gate]


def _run(access: Access, along: Role, side: np.ndarray, workload: GemmWorkload) -> np.ndarray:
    """How many elements of a tile follow one another in memory, when it spans `side` along this index."""
    if not access.is_contiguous_along(along):
        return np.ones_like(side)
    line = bind(access.sub_axes[along][-1].extent, workload.extents)
    if access.stride(along) == 1:
        return np.where(side >= line, np.inf, side)  # whole rows run on into each other
    return np.minimum(side, line)
