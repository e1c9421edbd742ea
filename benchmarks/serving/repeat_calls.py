"""What a repeat call of ResNet-50 and of MiniLM asks of the driver, and costs the host. The target is 50 µs.

    python -m benchmarks.serving.repeat_calls [--gpu a100] [NAME ...]

It runs on the mock driver, with TVM's device tensors and `out`. Kernels are checked and counted there, but not run.
The host's time leaves out the graph's launch and the copies, which the mock carries out on the caller's thread. It is
the least of many runs, since other work on the machine only adds to it. A dynamic model is then given 1,000 shapes.
"""

import argparse
import itertools
import random
import resource
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import tcsched
from benchmarks.export_models import model_path
from tcsched._base.sizes import evaluate
from tcsched.emulator._driver import driver_counts, mock_driver_environment
from tcsched.emulator._driver.child import call_in_environment

TARGET_MICROSECONDS, MOST_OTHERS, CALLS = 50, 4, 1000
MOST_GROWTH_BYTES = 100 * CALLS  # of the host's memory: less than one small object a call
MOST_GRAPHS, MOST_GROWTH_FOR_SHAPES_BYTES = 128, 32 * 2**20
_KNOWN_SIZES = {"batch": 1, "length": 128}
_MANY_SIZES = [{"batch": batch, "length": length} for batch, length in itertools.product(range(1, 5), range(1, 251))]
_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
MODELS = {
    "ResNet-50": ("resnet50_float16_b1.onnx", {}),
    "MiniLM": ("minilm.onnx", {"shapes": {"input_ids": (1, 128)}, "cast": "float16"}),
    "dynamic MiniLM": ("minilm.onnx", {"shapes": dict.fromkeys(_TOKENS, ("batch", "length")), "cast": "float16"}),
}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _tensors(model: Any, sizes: dict[str, int]) -> list[dict[str, Any]]:
    """The inputs, and `out`."""
    import tvm

    def zeros(info: Any) -> Any:
        return tvm.runtime.tensor(np.zeros([evaluate(axis, sizes) for axis in info.shape], info.dtype), tvm.cuda())

    return [{name: zeros(info) for name, info in infos.items()} for infos in (model.inputs, model.outputs)]


def _at_many_shapes(model: Any) -> dict[str, Any]:
    """Each in turn, twice over. The largest comes first, so that nothing has to grow after it."""
    model(*_tensors(model, _MANY_SIZES[-1]))
    before, resident = driver_counts(), _resident_bytes()
    for sizes in random.Random(0).sample(_MANY_SIZES, len(_MANY_SIZES)) * 2:
        model(*_tensors(model, sizes))
    after = driver_counts()
    return {
        "captures in 2 cycles of 1,000 shapes": after["graph_instantiations"] - before["graph_instantiations"],
        "graphs held": after["graphs_in_use"],
        "their device growth, bytes": after["bytes_in_use"] - before["bytes_in_use"],
        "their host growth, bytes": _resident_bytes() - resident,
    }


def on_mock_driver(library: Path) -> dict[str, Any]:
    with tcsched.load(library) as model:
        inputs, out = _tensors(model, _KNOWN_SIZES)
        for _ in range(10):
            model(inputs, out)
        before, resident = driver_counts(), _resident_bytes()
        for _ in range(CALLS):
            model(inputs, out)
        growth, after = _resident_bytes() - resident, driver_counts()
        counts = after - before

        cuda = model._session._cuda
        skipped = dict.fromkeys(("cuGraphLaunch", "cuMemcpyDtoDAsync"), lambda *_: (0,))
        model._session._cuda = SimpleNamespace(**{**vars(cuda), **skipped})
        times = timeit.repeat(lambda: model(inputs, out), timer=time.thread_time, number=CALLS, repeat=21)
        model._session._cuda = cuda
        is_dynamic = any(info.ranges for info in model.inputs.values())
        many_shapes = _at_many_shapes(model) if is_dynamic else {}
    return {
        "graph launches": counts["graph_launches"] / CALLS,
        "other launches and copies": sum(counts[key] for key in ("kernel_launches", "copies", "memsets")) / CALLS,
        "allocations and waits": counts["allocations"] + counts["synchronizations"],
        "device growth, bytes": after["bytes_in_use"] - before["bytes_in_use"],
        "host growth, bytes": growth,
        "host µs": round(min(times) / CALLS * 1e6, 1),
        **many_shapes,
    }


def run(name: str, gpu: str) -> dict[str, Any]:
    file, options = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        library = tcsched.compile(model_path(file), gpu, Path(folder, "model.so"), **options).path
        # Work that the mock driver puts off would count as growth of the host's memory.
        return call_in_environment(mock_driver_environment(gpu, execute=False, defer=False), on_mock_driver, library)


def counts_pass(figures: dict[str, Any]) -> bool:
    exact = figures["graph launches"], figures["allocations and waits"], figures["device growth, bytes"]
    is_flat = figures["host growth, bytes"] <= MOST_GROWTH_BYTES
    if "graphs held" in figures:
        is_flat &= max(figures["graphs held"], figures["captures in 2 cycles of 1,000 shapes"]) <= MOST_GRAPHS
        is_flat &= figures["their device growth, bytes"] == 0
        is_flat &= figures["their host growth, bytes"] <= MOST_GROWTH_FOR_SHAPES_BYTES
    return exact == (1, 0, 0) and figures["other launches and copies"] <= MOST_OTHERS and is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", default="a100")
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(map(repr, MODELS))}")
    options, passed = parser.parse_args(), True
    for name in options.names:
        figures = run(name, options.gpu)
        print(f"{name}: " + "; ".join(f"{what} {value:g}" for what, value in figures.items()), flush=True)
        passed &= counts_pass(figures) and figures["host µs"] <= TARGET_MICROSECONDS
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
