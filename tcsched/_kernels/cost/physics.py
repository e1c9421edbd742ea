"""The physical model: waves of blocks, the memory that they share, and the launches."""

from dataclasses import dataclass

import numpy as np

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.block import REMOTE_ARRIVAL_CYCLES, block_of, overlapped, pipes_of, port_bytes_per_cycle
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.occupancy import occupancy_of
from tcsched._kernels.cost.parameters import GpuParameters, Parameters
from tcsched._kernels.cost.traffic import traffic_of

# float16 multiply-accumulates of an SM in a cycle, where it is not 512. With the peak, they give the clock.
_MACS_PER_CYCLE = {80: 1024, 87: 1024, 90: 2048, 100: 4096, 103: 4096, 107: 4096, 110: 4096}
_PARTIAL_SUMS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Simulation:
    seconds: np.ndarray
    # Shares of the time and other ratios, which mean the same for any shape and GPU. The search learns from these.
    features: dict[str, np.ndarray]

    @property
    def feature_matrix(self) -> np.ndarray:
        return np.stack(list(self.features.values()), axis=1).astype(np.float32)


def clock_of(gpu: Gpu) -> float:
    if gpu.boost_mhz:
        return gpu.boost_mhz * 1e6
    return gpu.peak_macs_per_s("float16") / gpu.sms / _MACS_PER_CYCLE.get(gpu.capability, 512)


def simulate(kernels: Kernels, gpu: Gpu, p: Parameters, of_gpu: GpuParameters) -> Simulation:
    clock = clock_of(gpu)
    occupancy = occupancy_of(kernels, gpu)
    traffic = traffic_of(kernels, gpu, occupancy.blocks, p)
    macs_per_cycle = kernels.peak_macs_per_s * of_gpu.tensor_share / clock / gpu.sms
    pipes = pipes_of(kernels, gpu, occupancy, traffic, macs_per_cycle, p)
    block = block_of(kernels, gpu, pipes, traffic, p)

    l2_rate = of_gpu.l2_bytes_per_cycle * gpu.sms
    dram_rate = gpu.dram_gb_per_s * 1e9 * of_gpu.dram_share / clock
    l2, dram = (traffic.served + traffic.stored) / l2_rate, traffic.dram / dram_rate
    blocks, slots = kernels.blocks, occupancy.blocks * gpu.sms

    def wave(count: np.ndarray) -> np.ndarray:
        """Cycles for `count` blocks that run at once. Those on one SM fill each other's waits."""
        sharing, power = np.maximum(np.ceil(count / gpu.sms), 1), p.block_overlap
        on_sm = block.life * (1 + (sharing**power - 1) * (block.busy / block.life) ** power) ** (1 / power)
        share = count / blocks * (1 + p.idle_sm_cost * np.maximum(1 - count / gpu.sms, 0))
        exposed = on_sm * p.exposed_share
        return (exposed + overlapped(p.memory_overlap, on_sm - exposed, l2 * share, dram * share)) * (count > 0)

    persistent_start = kernels.is_persistent * (p.block_start_cycles + p.warpgroup_start_cycles + block.first_fetch)
    # A cluster meets once as it starts, and once as it ends.
    persistent_start = persistent_start + kernels.has_cluster * 2 * REMOTE_ARRIVAL_CYCLES
    waves = blocks // slots * wave(slots) + wave(blocks % slots)

    launch = of_gpu.launch_seconds * clock
    summing = np.maximum(traffic.summed / l2_rate, traffic.summed_from_dram / dram_rate)
    second_launch = launch * p.second_launch_share + summing
    second_launch = second_launch + p.l2_latency * (2 + kernels.split_k / _PARTIAL_SUMS_IN_FLIGHT)
    # The fence and the atomic each take a trip to L2. Then each tile's parts all pass through one SM's port.
    last_blocks = np.minimum(blocks / kernels.split_k, gpu.sms)
    last_block = np.maximum(summing, traffic.summed / last_blocks / port_bytes_per_cycle(gpu))
    last_block = last_block + p.l2_latency * (2 + kernels.reduction_rounds)
    launches = launch + (kernels.split_k > 1) * np.where(kernels.reduction_rounds, last_block, second_launch)
    launches = launches + kernels.extra_launches * (launch * p.second_launch_share + 2 * p.l2_latency)
    launches = launches + kernels.extra_bytes / l2_rate + kernels.extra_dram_bytes / dram_rate
    launches = launches + kernels.extra_l2_trips * p.l2_latency
    cycles = launches + persistent_start + waves + block.tail

    blocks_on_sm = np.ceil(blocks / gpu.sms)
    steps_per_cycle = blocks_on_sm * kernels.steps / cycles
    padded_macs = blocks * kernels.steps * kernels.tile.prod(axis=0) * kernels.block_k
    features = {
        "tensor_share": pipes.tensor * steps_per_cycle,
        "shared_share": pipes.shared * steps_per_cycle,
        "copy_share": pipes.copy * steps_per_cycle,
        "issue_share": pipes.issue * steps_per_cycle,
        "l2_share": l2 / cycles,
        "dram_share": dram / cycles,
        "launch_share": launches / cycles,
        "stall_share": block.stalls / block.life,
        "ends_share": block.ends / block.life,
        "waves": blocks / slots,
        "wave_fill": blocks / (blocks_on_sm * gpu.sms),
        "padding_fill": kernels.outputs * kernels.depth / padded_macs,
        "blocks_per_sm": occupancy.blocks,
        "warps_per_sm": occupancy.blocks * kernels.warp_count,
        "registers": occupancy.registers + occupancy.spilled,
        "tiles_ahead": kernels.tiles_ahead,
        "vector_bytes": kernels.vector_bytes.min(axis=0),
        "run_bytes": kernels.run_bytes.min(axis=0),
    }
    return Simulation(cycles / clock, features)
