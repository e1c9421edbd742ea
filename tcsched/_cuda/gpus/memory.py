"""The most memory that a GPU may have. It decides only which models are refused, so a doubt is rounded up."""

from tcsched._cuda.gpus.table import GPUS, Gpu

# In GiB, of the product's largest variant.
_LISTED = {
    "t4": 16,
    **dict.fromkeys(("a30", "a10", "rtx3090", "l4"), 24),
    "rtx5090": 32,
    "a100-40gb": 40,
    **dict.fromkeys(("a40", "rtx-a6000", "l40s", "rtx6000-ada"), 48),
    "rtx4090": 24,
    "orin": 64,
    **dict.fromkeys(("a100", "a100-pcie", "h100", "h100-pcie"), 80),
    **dict.fromkeys(("h100-nvl", "h20", "gh200", "rtx-pro6000", "rtx-pro6000-max-q", "rtx-pro6000-server"), 96),
    **dict.fromkeys(("thor", "gb10"), 128),
    **dict.fromkeys(("h200", "h200-nvl", "h20-3e", "gh200-144g"), 144),
    "b200": 192,
    "b300": 288,
}
# Where an arch's largest GPU is not listed: the Quadro RTX 8000, and the A100's 96 GB boards.
_UNLISTED = {75: 48, 80: 96}


def most_memory_bytes(gpu: Gpu) -> int:
    """An arch, or a GPU that the table lacks, has as much as the largest of its arch, or else of all."""
    of_arch = [size for name, size in _LISTED.items() if GPUS[name].capability == gpu.capability]
    return (_LISTED.get(gpu.name) or _UNLISTED.get(gpu.capability) or max(of_arch or _LISTED.values())) * 2**30
