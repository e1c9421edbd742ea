"""The constants of the physical model. The defaults are where a fit starts, and what it falls back on without data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameters:
    """What all GPUs share. Cycles are those of an SM."""

    # Latencies
    l2_latency: float = 300  # cycles from a load to its data in shared memory, on a hit
    dram_latency: float = 450  # more, on a miss
    refill_lag: float = 0.75  # K tiles from the start of a stage's refill to its last asynchronous copy
    multiply_latency: float = 35  # of one MMA instruction
    barrier_cycles: float = 40
    barrier_cycles_per_warp: float = 4
    block_start_cycles: float = 400
    warpgroup_start_cycles: float = 1500  # more, to initialize mbarriers and fetch tensor maps

    # An SM's pipes
    store_bytes_per_cycle: float = 32  # from one SM into L2
    async_copy_cycles: float = 6  # of the load-store unit, for one warp's copy
    register_copy_cycles: float = 10
    shared_read_cost: float = 1  # against the nominal bandwidth
    shared_write_cost: float = 1
    copy_instructions: float = 3
    gather_instructions: float = 5  # more, for each copy with predicates and strides of its own
    loop_instructions: float = 20  # of one warp, for each K tile
    setup_instructions: float = 150  # of one warp, for each block
    store_instructions: float = 3  # for one output
    lone_warp_cycles: float = 2  # between two instructions of one warp
    register_pipeline_cost: float = 1.1  # on the tensor pipe, where loads and stores sit between the MMA instructions

    # Memory
    l2_request_bytes: float = 8  # what a request costs beyond its data, which short runs pay more often
    dram_request_bytes: float = 8
    l2_usable_share: float = 0.5
    idle_sm_cost: float = 0.15  # how much longer memory takes as the SMs that ask for it become few

    # The launch overhead of split-K's reduction kernel, as a share of the main kernel's
    second_launch_share: float = 1

    # How well two demands overlap. A time is their p-norm: 1 adds them, and a large one takes the longer.
    pipe_overlap: float = 3
    latency_overlap: float = 3
    block_overlap: float = 2.5
    memory_overlap: float = 4
    exposed_share: float = 0.04  # of an SM's time, which not even a saturated memory hides


@dataclass(frozen=True)
class GpuParameters:
    """What one GPU achieves."""

    launch_seconds: float = 1.5e-6
    tensor_share: float = 0.92  # of the data sheet's peak, under its power limit
    l2_bytes_per_cycle: float = 22  # for each SM, when all of them ask
    dram_share: float = 0.9  # of the data sheet's bandwidth
