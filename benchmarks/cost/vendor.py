"""Vendor libraries' times. They name no config, so each is taken to be the best of the tilings that a library has."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.cost.data import V100, read_rows, tiling
from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.configs.rank import describe_tilings
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.model import CostModel
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.matmul import Matmul

AICONFIGURATOR_GPUS = {"a100_sxm": "a100", "h100_sxm": "h100", "h200_sxm": "h200", "b200_sxm": "b200"}
_WEIGHT_COPIES = 5  # that the collector rotates, to limit reuse from L2
# Shorter times in these tables are mostly the harness's: DeepBench launches from the host, and int8_sq is a plugin.
_SHORTEST_DEEPBENCH_SECONDS = 50e-6
_SHORTEST_INT8_SECONDS = 200e-6

_TILES = (
    *((16, 32, 1, 2), (16, 64, 1, 4), (16, 128, 1, 4), (32, 32, 2, 2), (32, 64, 2, 2), (64, 32, 2, 2)),
    *((32, 128, 1, 4), (128, 32, 4, 1), (64, 64, 2, 2), (64, 128, 2, 2), (128, 64, 2, 2), (128, 128, 2, 2)),
    *((128, 256, 2, 4), (256, 128, 4, 2)),
)
_WARPGROUP_TILES = ((64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (128, 192, 8), (128, 256, 8))
_TENSOR_MEMORY_TILES = (*((128, width) for width in (16, 32, 64, 96, 128, 192, 256)), (256, 128))


@dataclass(frozen=True, eq=False)
class VendorTable:
    gpu: Gpu
    candidates: Kernels  # the same number for each time, one time after another
    seconds: np.ndarray

    def best_kernels(self, model: CostModel) -> Kernels:
        seconds = model.simulate(self.candidates, self.gpu).seconds
        fits = self.candidates.shared_bytes <= self.gpu.shared_bytes_per_block
        by_time = np.where(fits, seconds, np.inf).reshape(len(self.seconds), -1)
        return self.candidates.take(np.arange(len(by_time)) * by_time.shape[1] + by_time.argmin(axis=1))


def vendor_tables(folder: Path, rows_per_gpu: int = 200, seed: int = 0) -> list[VendorTable]:
    """A seeded sample of each GPU's GEMMs. bfloat16 stands for float16, whose rates are the same."""
    timed: dict[Gpu, list[tuple[tuple[int, int, int, str], float, int]]] = {}
    for row in read_rows(folder / "vendor_gemm_aiconfigurator.csv"):
        gpu, seconds = GPUS.get(AICONFIGURATOR_GPUS.get(row["gpu"], "")), float(row["time_ms"]) / 1e3
        m, n, k, dtype = int(row["m"]), int(row["n"]), int(row["k"]), "float16" if row["dtype"] == "bf16" else "int8"
        if gpu is None:
            continue
        if dtype == "float16" or seconds >= _SHORTEST_INT8_SECONDS:
            timed.setdefault(gpu, []).append(((m, n, k, dtype), seconds, _WEIGHT_COPIES))
    for row in read_rows(folder / "vendor_gemm_deepbench.csv"):
        gpu, seconds = V100 if row["gpu"] == "V100" else GPUS["t4"], float(row["time_ms"]) / 1e3
        m, n, k = int(row["n"]), int(row["m"]), int(row["k"])  # BLAS is column-major
        # Its int8 rows, and those with unaligned extents, did not run on tensor cores.
        if row["dtype"] == "float16" and seconds >= _SHORTEST_DEEPBENCH_SECONDS and not (m % 8 or n % 8 or k % 8):
            timed.setdefault(gpu, []).append(((m, n, k, "float16"), seconds, 1))

    tables = []
    for gpu, rows in timed.items():
        sample = random.Random(seed).sample(rows, min(rows_per_gpu, len(rows)))
        candidates = Kernels.joined([_candidates(gpu, *problem, copies) for problem, _, copies in sample])
        tables.append(VendorTable(gpu, candidates, np.array([seconds for _, seconds, _ in sample])))
    return tables


def _candidates(gpu: Gpu, m: int, n: int, k: int, dtype: str, weight_copies: int) -> Kernels:
    workload = Matmul(m=m, n=n, k=k, dtype=dtype)
    size = 1 if dtype == "int8" else 2
    kernels = describe_tilings(workload, gpu, _library_tilings(gpu, size))
    # These benchmarks repeat one call, so what fits in L2 stays there.
    touched = (m * k + weight_copies * n * k) * size + m * n * 2
    cold_share = 1 / (1 + (gpu.l2_bytes * 0.75 / touched) ** 4)
    # Libraries have a cluster of two blocks share the tiles of B: by multicast on Hopper, by one MMA on Blackwell.
    multicast = 1 + kernels.has_producer * (1 - kernels.has_tensor_memory) * np.array([[0], [1]])
    is_paired = kernels.has_tensor_memory * (kernels.tiles[0] > 1)
    shared_bytes = kernels.shared_bytes * (1 - is_paired * kernels.tile[1] / kernels.tile.sum(axis=0) / 2)
    return kernels.with_values(
        cold_share=cold_share, output_bytes=2, multicast=multicast, is_paired=is_paired, shared_bytes=shared_bytes
    )


def _library_tilings(gpu: Gpu, itemsize: int) -> list[Config]:
    pipelines = ((64, 2), (128, 2)) if gpu.capability < 80 else ((64, 4), (128, 3), (128, 6), (256, 4))
    configs = [
        tiling("mma", block_m, block_n, k_bytes // itemsize, warps_m, warps_n, stages, split)
        for (block_m, block_n, warps_m, warps_n), (k_bytes, stages) in itertools.product(_TILES, pipelines)
        for split in (1, 3, 8)
    ]
    if gpu.capability == 90:
        configs += [
            tiling("wgmma", block_m, block_n, 128 // itemsize, warps, 1, stages, split)
            for (block_m, block_n, warps), stages, split in itertools.product(_WARPGROUP_TILES, (4, 7), (1, 2, 4))
        ]
    if gpu.capability == 100:
        configs += [
            tiling("tcgen05", block_m, block_n, 128 // itemsize, 4, 1, stages, split)
            for (block_m, block_n), stages, split in itertools.product(_TENSOR_MEMORY_TILES, (4, 6, 8, 11), (1, 2, 4))
        ]
    return configs
