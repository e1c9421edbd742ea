"""The time of a fallback launch. No measurement of one has been fitted: the constants are those of the GEMMs."""

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.model import shipped_model
from tcsched._kernels.cost.physics import clock_of

# float32 instructions that an SM finishes in a cycle, where it is not 128: the Programming Guide's throughput table.
_FLOAT32_LANES = {75: 64, 80: 64}
FULL_REDUCTION = "full reduction"  # the schedule whose last block combines the results of all


def peak_flops_per_s(gpu: Gpu) -> float:
    """Without tensor cores, if every instruction is a float32 multiply-add."""
    return 2 * gpu.sms * _FLOAT32_LANES.get(gpu.capability, 128) * clock_of(gpu)


def fallback_seconds(gpu: Gpu, launches: int, moved_bytes: int, flops: int, schedule: str | None = None) -> float:
    """Each launch waits for one cold load. Then comes the longer of its traffic and its arithmetic at half the peak."""
    model = shipped_model()
    constants, of_gpu = model.parameters, model.gpu_parameters(gpu)
    start = of_gpu.launch_seconds + (constants.l2_latency + constants.dram_latency) / clock_of(gpu)
    if schedule == FULL_REDUCTION:  # The fence, the atomic and the last block's loads each take a trip to L2.
        start += 3 * constants.l2_latency / clock_of(gpu)
    traffic = moved_bytes / (gpu.dram_gb_per_s * 1e9 * of_gpu.dram_share)
    return launches * start + max(traffic, 2 * flops / peak_flops_per_s(gpu))
