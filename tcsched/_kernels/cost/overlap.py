"""What programmatic dependent launch saves. It is one published figure, and nothing of ours was fitted to it."""

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.model import shipped_model

# In a CUDA graph on an H100, FlashInfer's RMS norm took 3.17 µs a launch without it and 2.70 µs with it
# (github.com/flashinfer-ai/flashinfer/issues/960). That is this share of the H100's fitted launch overhead.
_HIDDEN_SHARE = 0.27


def overlap_seconds(gpu: Gpu, launches: int) -> float:
    """Of so many launches that each overlap the one before. Set-up and prefetches that run early are not counted."""
    return launches * _HIDDEN_SHARE * shipped_model().gpu_parameters(gpu).launch_seconds
