"""Rules that several templates share. Each `check_` function gives the reason for a refusal, or None."""

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import MAX_GRID_X, Gpu
from tcsched._runtime.kernel import Config

# Splitting pays only while SMs would be idle, and while each part still has a pipeline's worth of work.
_MOST_BLOCKS_PER_SM_WHEN_SPLIT = 4
_LEAST_K_TILES_WHEN_SPLIT = 2


def split_pays(split: int, output_tiles: int, k_tiles: int, gpu: Gpu) -> bool:
    each = ceil_div(k_tiles, split)
    return split == 1 or (
        output_tiles * split <= _MOST_BLOCKS_PER_SM_WHEN_SPLIT * gpu.sms
        and each >= _LEAST_K_TILES_WHEN_SPLIT
        and each * (split - 1) < k_tiles
    )


def is_turing(gpu: Gpu) -> bool:
    return gpu.capability < 80


def check_mma_sync(name: str, gpu: Gpu) -> str | None:
    if is_turing(gpu):
        return f"{name} needs cp.async and the m16n8k16 instruction, from sm_80; {gpu} is {gpu.arch}."
    return None


def check_wgmma(gpu: Gpu) -> str | None:
    return None if gpu.capability == 90 else f"wgmma exists on Hopper (sm_90a) alone; {gpu} is {gpu.arch}."


def check_tcgen05(gpu: Gpu) -> str | None:
    """By the PTX ISA's target notes. RTX 50 parts have no tcgen05."""
    if gpu.capability not in (100, 103, 110):
        return f"tcgen05 exists on sm_100, sm_103 and sm_110 alone; {gpu} is {gpu.arch}."
    return None


def check_shared_bytes(needed: int, gpu: Gpu, advice: str = "Use a smaller tile or fewer stages.") -> str | None:
    if needed > (available := gpu.shared_bytes_per_block):
        return f"it needs {needed} bytes of shared memory, and {gpu} has {available} for a block. {advice}"
    return None


def check_blocks(count: int) -> str | None:
    return f"it needs {count} blocks, and a grid has at most {MAX_GRID_X}." if count > MAX_GRID_X else None


def check_stage_count(stages: int, most: int) -> str | None:
    return (
        None
        if 2 <= stages <= most
        else f"stages={stages} must be from 2 to {most}: one is filled while another is read."
    )


def check_powers_of_two(config: Config) -> str | None:
    keys = ("block_m", "block_n", "block_k", "warps_m", "warps_n")
    return next((f"{key}={config[key]} must be a power of two." for key in keys if config[key].bit_count() > 1), None)
