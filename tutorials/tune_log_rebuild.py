"""Tune one operator, look at its log, and build the logged kernel again.

It runs anywhere. With a GPU of the A100's arch, candidates are timed. Without one, the log holds the cost model's
estimates of candidates that were compiled and checked in the emulator.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

import tcsched

SPEC = "dense:m=64,n=384,k=256,epilogue=bias+relu"
GPU = "a100"


def main(folder: Path) -> None:
    log = folder / "tuned.jsonl"

    # 1. Tune. Each trial is appended to the log as soon as it ends.
    report = tcsched.tune(SPEC, GPU, log, trials=2)
    print(f"{report['trials']} trials on the {report['device']}; their times are {report['origin']}")

    # 2. The same call with more trials resumes: the first two are not repeated.
    report = tcsched.tune(SPEC, GPU, log, trials=3)
    print(f"{report['trials']} more")

    # 3. The log is JSON Lines, so reading it needs no TVM. `tcsched log show` prints it as a table.
    for record in map(json.loads, log.read_text().splitlines()):
        result = (
            f"{record['seconds'] * 1e6:.2f} us {record['origin']}" if record["status"] == "ok" else record["status"]
        )
        print(f"  {record['config']}: {result}")

    # 4. Any later build that is given the log takes its best record. So does tcsched.compile(model, ..., log=log).
    kernel = tcsched.build(SPEC, gpu=GPU, log=log)
    assert kernel.config == report["workloads"][0]["config"]
    print(f"built with the {kernel.origin} config {kernel.config}")

    # 5. Run it. Sums of small integers have no rounding, so the result must match NumPy's exactly.
    generator = np.random.default_rng(0)
    x, w, bias = (generator.integers(-2, 3, shape) for shape in ((64, 256), (384, 256), (384,)))
    y = kernel(*(array.astype(np.float16) for array in (x, w, bias)), device="emulator")
    np.testing.assert_array_equal(y, np.maximum(x @ w.T + bias, 0))
    print("the result matches NumPy")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
