"""One block on one SM: what it asks of each pipe, and how long it lives."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.occupancy import SCHEDULERS, Occupancy
from tcsched._kernels.cost.parameters import Parameters
from tcsched._kernels.cost.traffic import Traffic
from tcsched._kernels.hardware import CACHE_LINE_BYTES, MMA_K_BYTES, MMA_M, MMA_N

REMOTE_ARRIVAL_CYCLES = 200  # assumed: until an mbarrier in a cluster's other block has heard of an arrival
_MOST_LDMATRIX_LINES = 16
_SPECIALS_PER_CYCLE = 16  # of an SM's special function units
_CONTENDED_SHARE = 0.25  # set with FlashAttention-3's published rates in view
_ROUND_TRIP_WAITS = 4  # for a tile's two matmuls to be handed over, and for their results to come back


@dataclass(frozen=True)
class Pipes:
    """The cycles for which one K tile occupies each part of an SM."""

    tensor: np.ndarray  # the tensor cores
    shared: np.ndarray  # shared memory's banks
    copy: np.ndarray  # the load/store unit, for the copies from global memory
    issue: np.ndarray  # the warp schedulers
    port: np.ndarray  # the SM's link to L2
    special: np.ndarray  # the special function units


@dataclass(frozen=True)
class Block:
    """In cycles."""

    life: np.ndarray  # with the SM to itself
    tail: np.ndarray  # more for a persistent block's last tile, whose epilogue nothing overlaps
    busy: np.ndarray  # the part of its life in which it fills a pipe, so that another block could not overlap it
    first_fetch: np.ndarray  # until its first K tile has landed
    stalls: np.ndarray  # in the main loop, waiting for loads
    ends: np.ndarray  # before and after the main loop


def pipes_of(
    kernels: Kernels, gpu: Gpu, occupancy: Occupancy, traffic: Traffic, macs_per_cycle: np.ndarray, p: Parameters
) -> Pipes:
    warps, loads_fragments = kernels.warp_count, kernels.shared_mma_rows == 0
    slices = np.ceil(kernels.block_k * kernels.itemsize / MMA_K_BYTES)
    k_bytes = slices * MMA_K_BYTES

    accumulators = warps * occupancy.warp_tile.prod(axis=0)
    tensor = accumulators * k_bytes / kernels.itemsize / macs_per_cycle
    tensor = tensor * np.where(kernels.is_async.all(axis=0), 1, p.register_pipeline_cost)
    # Without a producer, a block's warps compute A at much the same time, and their MMAs wait for it. With one, the
    # two overlap, but share the registers' ports unless the accumulator is in tensor memory.
    computing = kernels.tile[0] * kernels.block_k / WARP * kernels.a_instructions
    delays_mmas = np.where(kernels.has_producer, _CONTENDED_SHARE * (1 - kernels.has_tensor_memory), 1)
    tensor = tensor + computing / SCHEDULERS * delays_mmas

    # Each warp reads its own fragments, while an MMA that reads shared memory reads B once for all its rows.
    mma_rows = np.maximum(kernels.shared_mma_rows, 1)
    mma_lines = np.ceil(kernels.tile[0] / mma_rows) * (mma_rows + kernels.tile[1] * kernels.is_loaded[1])
    lines = occupancy.warp_tile * kernels.is_loaded
    read = np.where(loads_fragments, warps * lines.sum(axis=0), mma_lines) * k_bytes
    written = kernels.is_loaded * kernels.tile * kernels.block_k * kernels.itemsize
    moved = read * kernels.fragment_passes * p.shared_read_cost + written.sum(axis=0) * p.shared_write_cost
    spills = 2 * warps * occupancy.spilled * slices  # a store and a load of a warp's register, for each slice of K
    shared = moved / _shared_bytes_per_cycle(gpu) + spills * p.register_copy_cycles

    # Every warp issues a copy, even if the tile leaves it nothing to load. TMA needs none, but it cannot gather.
    copies = np.ceil(written / kernels.vector_bytes / (WARP * warps)) * warps
    copies = copies * np.maximum(1 - kernels.has_producer, kernels.is_gathered)
    through_registers = p.register_copy_cycles + WARP * kernels.vector_bytes / CACHE_LINE_BYTES
    copy = copies * np.where(kernels.is_async, p.async_copy_cycles, through_registers)

    per_copy = p.copy_instructions * (2 - kernels.is_async) + p.gather_instructions * kernels.is_gathered
    fragment_loads = warps * (lines / np.minimum(kernels.fragment, _MOST_LDMATRIX_LINES)).sum(axis=0)
    multiplies = (accumulators / (MMA_M * MMA_N) + fragment_loads) * slices * loads_fragments + computing
    widening = accumulators / occupancy.warp_tile[0] * kernels.block_k / WARP * kernels.b_instructions
    instructions = multiplies + widening + (copies * per_copy).sum(axis=0) + warps * p.loop_instructions + spills

    port = traffic.loaded / (kernels.blocks * kernels.steps) / port_bytes_per_cycle(gpu)
    special = kernels.tile[0] * kernels.block_k * kernels.a_specials / _SPECIALS_PER_CYCLE
    return Pipes(tensor, shared, copy.sum(axis=0), instructions / SCHEDULERS, port, special)


def block_of(kernels: Kernels, gpu: Gpu, pipes: Pipes, traffic: Traffic, p: Parameters) -> Block:
    """A persistent block is taken one tile at a time. It loads the next during the epilogue, so it has no start."""
    warps, steps, ahead, starts = kernels.warp_count, kernels.steps, kernels.tiles_ahead, 1 - kernels.is_persistent
    # A block with few warps leaves tensor cores idle, and its schedulers wait between instructions.
    tensor_slowdown = SCHEDULERS * np.ceil(warps / SCHEDULERS) / warps
    issue_slowdown = np.maximum(p.lone_warp_cycles * SCHEDULERS / warps, 1)
    alone = (pipes.tensor * tensor_slowdown, pipes.shared, pipes.copy, pipes.issue * issue_slowdown, pipes.port)
    barriers = kernels.barriers * (p.barrier_cycles + p.barrier_cycles_per_warp * warps) * (1 - kernels.has_producer)
    chain = kernels.block_k * kernels.itemsize / MMA_K_BYTES * p.multiply_latency  # each MMA waits for the last
    round_trip = _computing_round_trip(kernels, gpu, pipes, p)
    step = overlapped(p.pipe_overlap, *alone, chain, np.maximum(pipes.special, round_trip)) + barriers

    latency = p.l2_latency + p.dram_latency * kernels.cold_share
    around = _instructions_around_loop(kernels, p) / SCHEDULERS
    staged = (
        kernels.stages_output * 2 * kernels.tile.prod(axis=0) * kernels.accumulator_bytes / _shared_bytes_per_cycle(gpu)
    )
    store = traffic.stored / kernels.blocks / p.store_bytes_per_cycle
    fill = np.minimum(ahead, steps) * pipes.copy
    is_whole = kernels.split_k == 1  # split-K leaves the epilogue to its second launch
    specials = is_whole * kernels.tile.prod(axis=0) * kernels.output_specials / _SPECIALS_PER_CYCLE
    arithmetic = is_whole * kernels.tile.prod(axis=0) / WARP * kernels.output_instructions / SCHEDULERS
    issuing = around * issue_slowdown + arithmetic * np.maximum(_lone_step_cycles(gpu) * SCHEDULERS / warps, 1)
    inputs = is_whole * _wait_for_inputs(kernels, steps * step, latency, p)
    rounds = kernels.store_rounds * p.barrier_cycles
    epilogue = overlapped(2, overlapped(p.pipe_overlap, issuing, specials), store)
    start = p.block_start_cycles + p.warpgroup_start_cycles * kernels.has_producer
    ends = start * starts + fill + round_trip + staged + inputs + rounds + epilogue

    # A load has the tiles ahead of it to arrive in, less the time that it took to free and refill its stage. Only the
    # first ones never wait. A persistent block's pipeline runs on from one output tile into the next.
    fetch = latency + pipes.port + kernels.has_cluster * REMOTE_ARRIVAL_CYCLES
    between_tiles = np.where(kernels.overlaps_epilogue, np.maximum(ends - steps * step, 0) / 2, ends)
    pace = step + kernels.is_persistent * between_tiles / steps
    lag = np.where(kernels.has_producer, 1, min(p.refill_lag, 1))  # a stage is released once the next is in flight
    slack = (ahead - kernels.is_async.all(axis=0) * (ahead > 0) * lag) * pace
    stall = (overlapped(p.latency_overlap, slack, fetch) - slack) / np.maximum(ahead, 1)
    tiles_in_a_row = np.where(
        kernels.is_persistent, np.ceil(kernels.blocks / gpu.sms / (1 + kernels.has_second_block)), 1
    )
    stalls = np.maximum(steps - np.maximum(ahead, 1) / tiles_in_a_row, 0) * stall

    life = fetch * starts + steps * step + stalls + ends
    busy = overlapped(
        p.pipe_overlap,
        steps * pipes.tensor,
        steps * pipes.shared + staged,
        steps * pipes.copy + fill,
        steps * pipes.issue + around + arithmetic,
        steps * pipes.port + store,
        specials,
    )
    # With two tiles in flight, a tile's place is used again after its own main loop, and then the longer of its
    # epilogue and the other tile's main loop.
    main_loop = steps * step + stalls
    period = np.clip((main_loop + overlapped(p.pipe_overlap, main_loop, ends)) / 2, np.minimum(busy, life), life)
    tail = kernels.overlaps_epilogue * (life - period)
    return Block(life - tail, tail, np.minimum(busy, life), fetch, stalls, ends)


def overlapped(power: float, *times: Any) -> np.ndarray:
    """The time of demands that overlap, but not perfectly: between the longest of them and their sum."""
    return sum(time**power for time in times) ** (1 / power)


def _computing_round_trip(kernels: Kernels, gpu: Gpu, pipes: Pipes, p: Parameters) -> np.ndarray:
    """Where warps compute A beside asynchronous MMAs: from one warp's start on a K tile to its start on the next."""
    own_share = SCHEDULERS / kernels.warp_count  # of what its scheduler does
    issuing = pipes.issue * own_share * _lone_step_cycles(gpu)
    computing = overlapped(p.pipe_overlap, issuing, pipes.special * own_share)
    waits = _ROUND_TRIP_WAITS * (p.barrier_cycles + p.multiply_latency)
    return (kernels.a_specials > 0) * (computing + waits + kernels.mma_wait_share * pipes.tensor)


def _wait_for_inputs(kernels: Kernels, main_loop: np.ndarray, latency: np.ndarray, p: Parameters) -> np.ndarray:
    """A bias or residual that is requested ahead comes with the first stage, unless that was loaded long before."""
    still_due = kernels.is_persistent * (kernels.residual_bytes > 0) * np.maximum(latency - main_loop, 0)
    return np.where(kernels.inputs_from_dram, latency, still_due + kernels.inputs_from_l2 * p.l2_latency)


def _instructions_around_loop(kernels: Kernels, p: Parameters) -> np.ndarray:
    """Of all a block's warps: working out addresses before the main loop, and storing the output after it."""
    setup = kernels.warp_count * p.setup_instructions * (1 + kernels.is_gathered.sum(axis=0))
    return setup * (1 - kernels.is_persistent) + kernels.tile.prod(axis=0) / WARP * p.store_instructions


def _lone_step_cycles(gpu: Gpu) -> float:
    """Between two of a warp's instructions in the epilogue's steps, whose outputs do not wait for each other.

    These are gelu's stall counts, as benchmarks.around_main_loop reads them. sm_80 has half the float32 lanes.
    """
    return 1.6 if gpu.capability <= 80 else 1.2


def port_bytes_per_cycle(gpu: Gpu) -> int:
    """From L2 into one SM. The B200's is inferred: its published GEMM times are too short for the usual width."""
    return 128 if gpu.capability in (100, 103, 110) else 64


def _shared_bytes_per_cycle(gpu: Gpu) -> int:
    return 64 if gpu.capability == 75 else 128
