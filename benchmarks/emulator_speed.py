"""The emulator's speed on one core, by CPU time: `python -m benchmarks.emulator_speed`."""

import sys
import time

import numpy as np

import tcsched
from tcsched._runtime.emulated import emulate

TARGET_GMACS = 2.0  # for float16 mma.sync, with checks on
M, N, K = 512, 512, 4096
REPEATS = 5
GPUS = {"wmma": "a100", "mma": "a100", "wgmma": "h100", "tcgen05": "b200"}


def gmacs_per_core(template: str, dtype: str) -> float:
    """The best of a few runs of one product with 128×128 tiles. Every check and counter is on."""
    config = {"template": template, "block_m": 128, "block_n": 128, "split_k": 1}
    kernel = tcsched.build(f"dense:m={M},n={N},k={K},dtype={dtype}", GPUS[template], config)
    generator = np.random.default_rng(0)
    inputs = [(generator.standard_normal((rows, K)) * 4).astype(dtype) for rows in (M, N)]
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        emulate(kernel, inputs, threads=1)
        seconds.append(time.process_time() - start)
    return M * N * K / min(seconds) / 1e9


def main() -> int:
    speeds = {(template, dtype): gmacs_per_core(template, dtype) for template in GPUS for dtype in ("float16", "int8")}
    for (template, dtype), speed in speeds.items():
        print(f"{template:7} {dtype:8} {speed:5.1f} GMAC/s a core")
    met = speeds["mma", "float16"] >= TARGET_GMACS
    print(f"target: {TARGET_GMACS} GMAC/s for mma in float16, {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
