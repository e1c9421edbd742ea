"""How many blocks an SM holds at once."""

from dataclasses import dataclass

import numpy as np

from tcsched._configs.rules import WARP
from tcsched._cost.kernels import Kernels
from tcsched._gpus import MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM, Gpu

_REGISTER_BYTES = 4
_REGISTER_GRANULE = 8
_LOOP_REGISTERS = 28
INSTRUCTION_K_BYTES = 32


@dataclass(frozen=True)
class Occupancy:
    warp_tile: np.ndarray  # pair, in whole fragments
    registers: np.ndarray  # of one thread
    spilled: np.ndarray  # registers that one thread lacks
    blocks: np.ndarray  # on one SM


def occupancy_of(kernels: Kernels, gpu: Gpu) -> Occupancy:
    threads = WARP * kernels.warp_count
    warp_tile = np.ceil(kernels.tile / kernels.warps / kernels.fragment) * kernels.fragment
    warp_level = 1 - kernels.is_warpgroup

    sums = warp_tile.prod(axis=0) * kernels.sum_bytes / (WARP * _REGISTER_BYTES)
    fragments = warp_tile.sum(axis=0) * INSTRUCTION_K_BYTES / (WARP * _REGISTER_BYTES) * warp_level
    copied_bytes = kernels.tile * kernels.block_k * kernels.itemsize / threads * warp_level
    loads = copied_bytes / kernels.vector_bytes
    held = ((1 - kernels.is_async) * np.maximum(copied_bytes / _REGISTER_BYTES, loads)).sum(axis=0)
    addresses = loads * (0.5 + 2 * kernels.is_gathered)

    # The compiler gives up the second set of fragments, and works addresses out again, before it spills. With one
    # stage, nothing is held across the multiplies, so it can also load in smaller batches.
    least = sums + fragments + held * (kernels.stages > 1) + _LOOP_REGISTERS / 2
    wanted = least + fragments + held * (kernels.stages == 1) + addresses.sum(axis=0) + _LOOP_REGISTERS / 2
    budget = np.minimum(MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM // threads)
    registers = np.ceil(np.minimum(wanted, budget) / _REGISTER_GRANULE) * _REGISTER_GRANULE

    reserved = gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block
    limits = (
        gpu.shared_bytes_per_sm // (kernels.shared_bytes + reserved),
        gpu.threads_per_sm // threads,
        REGISTERS_PER_SM // (registers * threads),
        np.where(kernels.is_warpgroup, 1, gpu.blocks_per_sm),
    )
    return Occupancy(warp_tile, registers, np.maximum(least - budget, 0), np.maximum(np.minimum.reduce(limits), 1))
