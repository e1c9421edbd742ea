"""Times `tcsched compile` on ResNet-50 with a cold and a warm kernel cache, and one run of it in the emulator.

    python -m benchmarks.compile_model [--gpu a100]

Each step is a new process. CPU time counts its threads and children, so it depends little on the machine's load.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.export_models import RESNET, images, model_path


def timed(title: str, folder: str, *args: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "tcsched", *map(str, args), "--json"]
    environment = {**os.environ, "TCSCHED_CACHE_DIR": str(Path(folder, "cache"))}
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    wall, after = time.perf_counter() - start, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{title:22} {wall:6.1f} s {cpu:6.1f} s of CPU")
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", default="a100")
    gpu, model = parser.parse_args().gpu, model_path("resnet50_float16_b1.onnx")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "in.npz"), pixel_values=images(RESNET, 1).astype("float16"))
        for cache in ("cold", "warm"):
            report = timed(f"compile, {cache} cache", folder, "compile", model, "--gpu", gpu)
        files = ("--inputs", "in.npz", "--outputs", "out.npz")
        run = timed("run in the emulator", folder, "run", "model.so", *files, "--device", "emulator")
    reductions = sum(op["config"]["split_k"] > 1 for op in report["ops"])
    print(f"{report['kernels']} kernels; {run['launches'] - reductions} launches, and {reductions} split reductions")


if __name__ == "__main__":
    main()
