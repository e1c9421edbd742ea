"""How many blocks an SM holds at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tcsched._cuda.gpus import MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM, WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import MMA_K_BYTES, WORD_BYTES

SCHEDULERS = 4  # in an SM, each with its own tensor core
_REGISTER_GRANULE = 8
_LOOP_REGISTERS = 28
# Asked to, ptxas fits a small warp tile into fewer registers, as the suites' kernels show. A larger spills.
_SMALL_ACCUMULATOR, _SPARED_REGISTERS = 32, 17
_STREAMED_FRAGMENT_REGISTERS = 8  # where A is computed, B is loaded a fragment or two at a time


@dataclass(frozen=True)
class Occupancy:
    warp_tile: np.ndarray  # pair, in whole fragments
    registers: np.ndarray  # of one thread
    spilled: np.ndarray  # registers that one thread lacks
    blocks: np.ndarray  # on one SM


def occupancy_of(kernels: Kernels, gpu: Gpu) -> Occupancy:
    threads = WARP * kernels.warp_count
    warp_tile = np.ceil(kernels.tile / kernels.warps / kernels.fragment) * kernels.fragment

    accumulator = warp_tile.prod(axis=0) * kernels.accumulator_bytes / (WARP * WORD_BYTES)
    accumulator = accumulator * (1 - kernels.has_tensor_memory)
    fragments = warp_tile.sum(axis=0) * MMA_K_BYTES / (WARP * WORD_BYTES) * (kernels.shared_mma_rows == 0)
    fragments = np.where(kernels.is_loaded[0], fragments, _STREAMED_FRAGMENT_REGISTERS)
    copied_bytes = (
        kernels.is_loaded * kernels.tile * kernels.block_k * kernels.itemsize / threads * (1 - kernels.has_producer)
    )
    loads = copied_bytes / kernels.vector_bytes
    held = ((1 - kernels.is_async) * np.maximum(copied_bytes / WORD_BYTES, loads)).sum(axis=0)
    addresses = loads * (0.5 + kernels.is_gathered * (3 - kernels.is_async))  # through registers, also a mask

    # The compiler gives up the second set of fragments, and works addresses out again, before it spills. With one
    # stage, nothing is held across the multiplies, so it can also load in smaller batches.
    least = accumulator + fragments + held * (kernels.stages > 1) + kernels.input_registers + _LOOP_REGISTERS / 2
    wanted = least + fragments + held * (kernels.stages == 1) + addresses.sum(axis=0) + _LOOP_REGISTERS / 2
    is_small = (accumulator <= _SMALL_ACCUMULATOR) * kernels.is_async.all(axis=0)
    wanted -= kernels.has_launch_bounds * is_small * _SPARED_REGISTERS
    budget = np.minimum(MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM // threads)
    registers = np.ceil(np.minimum(wanted, budget) / _REGISTER_GRANULE) * _REGISTER_GRANULE

    fitting = np.minimum.reduce(list(block_limits(gpu, threads, registers, kernels.shared_bytes).values()))
    blocks = np.where(kernels.is_persistent, 1 + kernels.has_second_block, np.maximum(fitting, 1))
    return Occupancy(warp_tile, registers, np.maximum(least - budget, 0), blocks)


def block_limits(gpu: Gpu, threads: ArrayLike, registers: ArrayLike, shared_bytes: ArrayLike) -> dict[str, np.ndarray]:
    """How many blocks each resource of an SM would admit."""
    warps = np.ceil(np.divide(threads, WARP))
    # An SM's registers are split among its schedulers, and a warp takes them eight a thread at a time.
    warp_registers = WARP * _REGISTER_GRANULE * np.ceil(np.maximum(registers, 1) / _REGISTER_GRANULE)
    reserved = gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block
    return {
        "shared memory": gpu.shared_bytes_per_sm // np.maximum(np.add(shared_bytes, reserved), 1),
        "registers": REGISTERS_PER_SM // SCHEDULERS // warp_registers * SCHEDULERS // warps,
        "threads": gpu.threads_per_sm // (WARP * warps),
        "blocks": np.full_like(warps, gpu.blocks_per_sm),
    }
