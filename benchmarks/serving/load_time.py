"""The CPU time in which a new process loads MiniLM on the mock driver. The target is 1 s, with no compiler mapped.

    python -m benchmarks.serving.load_time

The time is the whole process's, from the interpreter's start until `tcsched.load` has returned, and is the median of
five. It prints the table of docs/benchmarks.md, and exits with 1 if a target is missed.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import tcsched
from benchmarks.export_models import model_path
from tcsched.emulator._driver import run_on_mock_driver

MOST_SECONDS, RUNS = 1.0, 5
PROGRAM = """
import json, sys, time
import tcsched
load = tcsched.load
imported = time.process_time()
model = load(sys.argv[1], weights=sys.argv[2] or None)
loaded = time.process_time()
with open("/proc/self/maps") as mapped:
    print(json.dumps([loaded, loaded - imported, "libtvm_compiler" in mapped.read()]))
"""


def measured(library: Path, weights: Path | None) -> tuple[float, float, bool]:
    """The seconds of the process and of the call alone, and whether the compiler was mapped."""
    command = [sys.executable, "-c", PROGRAM, library, weights or ""]
    runs = [run_on_mock_driver(command, "a100", capture_output=True, check=True) for _ in range(RUNS)]
    whole, call, mapped = zip(*(json.loads(run.stdout) for run in runs), strict=True)
    return statistics.median(whole), statistics.median(call), any(mapped)


def main() -> int:
    print("| MiniLM, `--cast`, dynamic | Library, MB | CPU seconds | Of those, in the call | Compiler mapped |")
    print("|---|---:|---:|---:|---|")
    shapes, missed = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("batch", "length")), False
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "minilm.so")
        for title, weights in (("One file", None), ("Weights apart", Path(folder, "minilm.safetensors"))):
            tcsched.compile(model_path("minilm.onnx"), "a100", library, shapes=shapes, cast="float16", weights=weights)
            whole, call, mapped = measured(library, weights)
            size = library.stat().st_size / 1e6
            print(f"| {title} | {size:.1f} | {whole:.2f} | {call:.2f} | {'yes' if mapped else 'no'} |", flush=True)
            missed |= mapped or whole > MOST_SECONDS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
