"""The physical model: a K tile's demands on an SM, a block's life, waves of blocks, and the memory that they share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._configs.rules import PARTIAL_SUM_BYTES, WARP
from tcsched._cost.kernels import Kernels
from tcsched._cost.occupancy import INSTRUCTION_K_BYTES, Occupancy, occupancy_of
from tcsched._cost.parameters import Levels, Parameters
from tcsched._cost.traffic import miss_share, traffic_of
from tcsched._gpus import Gpu

_SCHEDULERS = 4  # in an SM, each with its own tensor core
_WARPGROUP_ROWS = 64
_SUMS_OF_AN_INSTRUCTION = 16 * 8
_MOST_LDMATRIX_LINES = 16
# float16 multiply-accumulates of an SM in a cycle, where it is not 512. With the peak, they give the clock.
_MACS_PER_CYCLE = {80: 1024, 87: 1024, 90: 2048, 100: 4096, 103: 4096, 110: 4096}


@dataclass(frozen=True)
class Simulation:
    seconds: np.ndarray
    # Shares of the time and other ratios, which mean the same for any shape and GPU. Trees learn from these.
    features: dict[str, np.ndarray]

    @property
    def feature_matrix(self) -> np.ndarray:
        return np.stack(list(self.features.values()), axis=1).astype(np.float32)


@dataclass(frozen=True)
class _Pipes:
    """The cycles for which one K tile of one block occupies each part of an SM."""

    tensor: np.ndarray
    shared: np.ndarray
    copy: np.ndarray
    issue: np.ndarray
    loads_per_thread: np.ndarray


def simulate(kernels: Kernels, gpu: Gpu, parameters: Parameters, levels: Levels) -> Simulation:
    clock = gpu.peak_macs_per_s("float16") / gpu.sms / _MACS_PER_CYCLE.get(gpu.capability, 512)
    occupancy = occupancy_of(kernels, gpu)
    traffic = traffic_of(kernels, gpu, occupancy.blocks, parameters)
    pipes = _pipes_of(kernels, gpu, occupancy, kernels.peak_macs_per_s * levels.tensor_share / clock, parameters)
    blocks = kernels.batch * np.ceil(kernels.extent / kernels.tile).prod(axis=0) * kernels.split_k
    steps = np.ceil(np.ceil(kernels.depth / kernels.block_k) / kernels.split_k)
    warps = kernels.warps.prod(axis=0)
    warp_level = 1 - kernels.is_warpgroup

    # One K tile: how long it keeps the SM busy, and how long it takes a block that has the SM to itself.
    transfer = traffic.loaded / (blocks * steps) / parameters.port_bytes_per_cycle
    alone = _SCHEDULERS * np.ceil(warps / _SCHEDULERS) / warps
    lone_issue = pipes.issue * np.maximum(parameters.lone_warp_cycles * _SCHEDULERS / warps, 1)
    step_busy = _overlapped(parameters.pipe_overlap, pipes.tensor, pipes.shared, pipes.copy, pipes.issue)
    step_alone = _overlapped(parameters.pipe_overlap, pipes.tensor * alone, pipes.shared, pipes.copy, lone_issue)
    barrier = parameters.barrier_cycles + parameters.barrier_cycles_per_warp * warps
    step_alone = step_alone + kernels.barriers * barrier * warp_level

    # The main loop. Loads run ahead by the stages that are not being read, or by one if they pass through registers.
    latency = parameters.l2_latency + parameters.dram_latency * kernels.cold_share
    ahead = np.where(kernels.is_async.all(axis=0), kernels.stages - 1, np.minimum(kernels.stages - 1, 1))
    fetch = latency + transfer
    waiting = np.maximum(np.maximum(steps - ahead, 0) * fetch / np.maximum(ahead, 1), (steps - 1) * transfer)
    pipelined = fetch * warp_level + _overlapped(parameters.latency_overlap, steps * step_alone, waiting)
    serial = steps * (step_alone + fetch)
    main_loop = np.where(ahead > 0, pipelined, serial)

    # A block's life. A persistent block starts once, and loads its next tile during the epilogue.
    around = _instructions_around_loop(kernels, parameters) / _SCHEDULERS
    staged = kernels.stages_output * 2 * kernels.tile.prod(axis=0) * kernels.sum_bytes / _shared_bytes_per_cycle(gpu)
    store = traffic.stored / blocks / parameters.port_bytes_per_cycle
    fill = ahead * pipes.copy
    lone_around = around * np.maximum(parameters.lone_warp_cycles * _SCHEDULERS / warps, 1)
    ends = parameters.block_start_cycles * warp_level + fill + staged + _overlapped(2, lone_around, store)
    life = main_loop + ends
    busy = _overlapped(parameters.latency_overlap, steps * step_busy + around + staged + fill, steps * transfer + store)
    busy = np.minimum(busy, life)

    l2_rate = levels.l2_bytes_per_cycle * gpu.sms
    dram_rate = gpu.dram_gb_per_s * 1e9 * levels.dram_share / clock
    l2, dram = (traffic.served + traffic.stored) / l2_rate, traffic.dram / dram_rate

    def wave(count: np.ndarray) -> np.ndarray:
        """Cycles for `count` blocks that run at once. Those on one SM fill each other's waits."""
        sharing, power = np.maximum(np.ceil(count / gpu.sms), 1), parameters.block_overlap
        on_sm = life * (1 + (sharing**power - 1) * (busy / life) ** power) ** (1 / power)
        return _overlapped(parameters.memory_overlap, on_sm, l2 * count / blocks, dram * count / blocks) * (count > 0)

    slots = occupancy.blocks * gpu.sms
    start = kernels.is_warpgroup * (parameters.block_start_cycles + parameters.warpgroup_start_cycles + fetch)
    cycles = start + blocks // slots * wave(slots) + wave(blocks % slots)

    outputs = kernels.batch * kernels.extent.prod(axis=0)
    summed = outputs * (kernels.split_k * PARTIAL_SUM_BYTES + kernels.output_bytes)
    spilt_to_dram = summed * miss_share(summed, gpu.l2_bytes * parameters.l2_usable_share)
    summing = parameters.l2_latency * (2 + kernels.split_k / 4) + np.maximum(
        summed / l2_rate, spilt_to_dram / dram_rate
    )
    second_launch = (kernels.split_k > 1) * (levels.launch_seconds * parameters.second_launch_share + summing / clock)
    seconds = levels.launch_seconds + cycles / clock + second_launch

    total = seconds * clock
    steps_on_sm = np.ceil(blocks / gpu.sms) * steps
    padded_macs = blocks * steps * kernels.tile.prod(axis=0) * kernels.block_k
    features = {
        "tensor_share": steps_on_sm * pipes.tensor / total,
        "shared_share": steps_on_sm * pipes.shared / total,
        "copy_share": steps_on_sm * pipes.copy / total,
        "issue_share": steps_on_sm * pipes.issue / total,
        "l2_share": l2 / total,
        "dram_share": dram / total,
        "ends_share": ends / life,
        "launch_share": (levels.launch_seconds + second_launch) / seconds,
        "latency_cover": ahead * step_alone * occupancy.blocks / fetch,
        "waves": blocks / slots,
        "wave_fill": blocks / (np.ceil(blocks / gpu.sms) * gpu.sms),
        "padding_fill": outputs * kernels.depth / padded_macs,
        "blocks_per_sm": occupancy.blocks,
        "warps_per_sm": occupancy.blocks * warps,
        "registers": occupancy.registers + occupancy.spilled,
        "tiles_ahead": ahead,
        "loads_per_thread": pipes.loads_per_thread,
        "vector_bytes": kernels.vector_bytes.min(axis=0),
        "run_bytes": kernels.run_bytes.min(axis=0),
    }
    return Simulation(seconds, features)


def _pipes_of(
    kernels: Kernels, gpu: Gpu, occupancy: Occupancy, gpu_macs_per_cycle: np.ndarray, parameters: Parameters
) -> _Pipes:
    warps = kernels.warps.prod(axis=0)
    warp_level = 1 - kernels.is_warpgroup
    slices = np.ceil(kernels.block_k * kernels.itemsize / INSTRUCTION_K_BYTES)
    k_bytes = slices * INSTRUCTION_K_BYTES

    sums = warps * occupancy.warp_tile.prod(axis=0)
    tensor = sums * k_bytes / kernels.itemsize / (gpu_macs_per_cycle / gpu.sms)
    tensor = tensor * np.where(kernels.is_async.all(axis=0), 1, parameters.register_pipeline_cost)

    # Each warp reads its own fragments, while the four warps of a warpgroup share theirs.
    warpgroup_lines = np.ceil(kernels.tile[0] / _WARPGROUP_ROWS) * (_WARPGROUP_ROWS + kernels.tile[1])
    read = np.where(kernels.is_warpgroup, warpgroup_lines, warps * occupancy.warp_tile.sum(axis=0)) * k_bytes
    written = kernels.tile * kernels.block_k * kernels.itemsize
    spills = 2 * warps * occupancy.spilled * slices  # a store and a load of a warp's register, for each slice of K
    moved = read * kernels.fragment_passes * parameters.shared_read_cost
    moved = moved + written.sum(axis=0) * parameters.shared_write_cost
    shared = moved / _shared_bytes_per_cycle(gpu) + spills * parameters.register_copy_cycles

    # Every warp issues a copy, even if the tile leaves it nothing to load. TMA needs none.
    copies = np.ceil(written / kernels.vector_bytes / (WARP * warps)) * warps * warp_level
    copy = copies * np.where(kernels.is_async, parameters.async_copy_cycles, parameters.register_copy_cycles)
    per_copy = parameters.copy_instructions * (2 - kernels.is_async)
    per_copy = per_copy + parameters.gather_instructions * kernels.is_gathered
    fragment_loads = warps * (occupancy.warp_tile / np.minimum(kernels.fragment, _MOST_LDMATRIX_LINES)).sum(axis=0)
    multiplies = (sums / _SUMS_OF_AN_INSTRUCTION + fragment_loads) * slices * warp_level
    instructions = multiplies + (copies * per_copy).sum(axis=0) + warps * parameters.loop_instructions + spills
    return _Pipes(tensor, shared, copy.sum(axis=0), instructions / _SCHEDULERS, copies.sum(axis=0) / warps)


def _instructions_around_loop(kernels: Kernels, parameters: Parameters) -> np.ndarray:
    """Of all a block's warps: working out addresses before the main loop, and the epilogue after it."""
    setup = kernels.warps.prod(axis=0) * parameters.setup_instructions * (1 + kernels.is_gathered.sum(axis=0))
    per_output = parameters.store_instructions + np.where(kernels.split_k > 1, 0, kernels.output_instructions)
    return setup * (1 - kernels.is_warpgroup) + kernels.tile.prod(axis=0) / WARP * per_output


def _shared_bytes_per_cycle(gpu: Gpu) -> int:
    return 64 if gpu.capability == 75 else 128


def _overlapped(power: float, *times: Any) -> np.ndarray:
    """The time of demands that overlap, but not perfectly: between the longest of them and their sum."""
    return sum(time**power for time in times) ** (1 / power)
