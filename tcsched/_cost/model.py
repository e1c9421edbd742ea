"""Estimated seconds for complete configs."""

from collections.abc import Sequence

import numpy as np

from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._workloads.records import Workload
from tcsched._workloads.views import view_of


def rank(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> np.ndarray:
    """The estimated seconds of each complete config, in the order given."""
    view = view_of(workload)
    batch, rows, columns, depth = view.shape
    size = view.a.itemsize
    keys = ("block_m", "block_n", "block_k", "warps_m", "warps_n", "stages", "split_k")
    bm, bn, bk, wm, wn, stages, split = np.array([[c[key] for key in keys] for c in configs], float).reshape(-1, 7).T
    rate = np.array(
        [{"wmma": 0.6, "mma": 0.62 if gpu.capability >= 90 else 0.9}.get(c["template"], 0.8) for c in configs]
    )
    blocks = batch * np.ceil(rows / bm) * np.ceil(columns / bn) * split
    steps = np.ceil(np.ceil(depth / bk) / split)
    per_sm = np.ceil(blocks / gpu.sms)
    resident = np.clip(gpu.shared_bytes_per_sm // (stages * (bm + bn) * bk * size), 1, 4)
    tensor = bm * bn * bk * gpu.sms / gpu.peak_macs_per_s(workload.accumulate) / rate
    shared = (wn * bm + wm * bn + bm + bn) * bk * size / 190e9
    loads = (bm + bn) * bk * size / 45e9
    chain = tensor * np.maximum(1, 4 / (wm * wn)) + 5e-8 + 6e-7 / np.maximum(stages - 1, 0.8)
    dram = batch * (rows + columns) * depth * size / (0.85e9 * gpu.dram_gb_per_s)
    terms = (*(per_sm * steps * t for t in (tensor, shared, loads)), np.ceil(per_sm / resident) * steps * chain, dram)
    finish = (split > 1) * (2.5e-6 + 8 * split * batch * rows * columns / 2e12)
    return 2.5e-6 + sum(term**4 for term in terms) ** 0.25 + finish


def estimate_seconds(workload: Workload, gpu: Gpu, config: Config) -> float:
    return float(rank(workload, gpu, [config])[0])
