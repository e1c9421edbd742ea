"""The bytes that a launch moves through L2 and from DRAM."""

from dataclasses import dataclass

import numpy as np

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.parameters import Parameters
from tcsched._kernels.hardware import CACHE_LINE_BYTES, SECTOR_BYTES
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES


@dataclass(frozen=True)
class Traffic:
    loaded: np.ndarray  # from L2 into the SMs, with what short requests waste
    served: np.ndarray  # the same as L2 sees it, where one load may serve several blocks
    stored: np.ndarray  # with any residual's load
    dram: np.ndarray
    summed: np.ndarray  # through L2, in split-K's second launch
    summed_from_dram: np.ndarray  # the part of that which misses L2


def traffic_of(kernels: Kernels, gpu: Gpu, resident_blocks: np.ndarray, parameters: Parameters) -> Traffic:
    tiles = kernels.tiles
    # Each operand is read once for each of the other's tiles. A ragged edge is masked, so it is never fetched.
    requested = kernels.is_loaded * kernels.batch * kernels.extent * kernels.depth * kernels.itemsize * tiles[::-1]
    # L1 serves the rest of a sector to the narrow loads that follow, so those waste less than their width suggests.
    sector_waste = np.sqrt(np.maximum(SECTOR_BYTES / kernels.run_bytes, 1))
    extra_requests = 1 / np.maximum(kernels.run_bytes, SECTOR_BYTES) - 1 / CACHE_LINE_BYTES
    loaded = requested * sector_waste * (1 + parameters.l2_request_bytes * extra_requests)
    served = loaded / np.minimum(kernels.multicast, tiles[::-1])

    capacity = gpu.l2_bytes * parameters.l2_usable_share
    reads = kernels.cold_share + _repeated_reads(kernels, resident_blocks * gpu.sms, capacity)
    fetched = kernels.operand_bytes * reads * (1 + parameters.dram_request_bytes * extra_requests)

    # What is written stays in L2 if there is room, while a residual must come from DRAM.
    output, residual = kernels.outputs * kernels.output_bytes, kernels.outputs * kernels.residual_bytes
    epilogue_dram = output * _miss_share(output, capacity) + residual * kernels.cold_share
    partial_sums = kernels.outputs * kernels.split_k * PARTIAL_SUM_BYTES
    partial_sums_dram = partial_sums * _miss_share(partial_sums, capacity)
    is_split = kernels.split_k > 1
    return Traffic(
        loaded=loaded.sum(axis=0),
        served=served.sum(axis=0),
        stored=np.where(is_split, partial_sums, output + residual),
        dram=fetched.sum(axis=0) + np.where(is_split, partial_sums_dram, epilogue_dram),
        summed=partial_sums + output + residual,
        summed_from_dram=partial_sums_dram + epilogue_dram,
    )


def _miss_share(bytes_between_uses: np.ndarray, capacity: float) -> np.ndarray:
    return 1 / (1 + (capacity / bytes_between_uses) ** 2)


def _repeated_reads(kernels: Kernels, wave: np.ndarray, capacity: float) -> np.ndarray:
    """How many more times each operand comes from DRAM. The blocks of one wave run in step, and share their reads."""
    tiles, tiles_in_wave = kernels.tiles, np.maximum(wave / kernels.split_k, 1)
    across = np.clip(tiles_in_wave / np.minimum(tiles[0], kernels.group_rows), 1, tiles[1])
    down = np.clip(tiles_in_wave / across, 1, tiles[0])
    a_panel, b_panel = kernels.operand_bytes / kernels.batch / tiles
    # A's rows are wanted again by the group's next columns. B is wanted by the next wave of a tall group, else by the
    # next group.
    group = np.clip(kernels.group_rows, down, tiles[0])
    between_a = group * a_panel + across * b_panel
    between_b = down * a_panel + np.where(group > down, across, tiles[1]) * b_panel
    return np.stack(
        [
            (tiles[1] / across - 1) * _miss_share(between_a, capacity),
            (tiles[0] / down - 1) * _miss_share(between_b, capacity),
        ]
    )
