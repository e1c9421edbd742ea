"""What a token of a Llama costs: its launches, its copies and the bytes that it touches. The counts need no GPU.

    python -m benchmarks.decoding [--models 1B 8B] [--gpus a100 h100] [--dtypes float16 int4] [--prompt 128]

Each model is cut to two layers, and its vocabulary in the same ratio, so the weights keep their proportions. One
library takes from one token to a whole prompt into a cache of 8,192 keys. It exits 1 if a count misses its limit. The
share of the bandwidth is the cost model's estimate for the whole model, and is not checked.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import tcsched
from benchmarks.decoding_model import STATE, Export, Llama
from tcsched._base.sizes import evaluate
from tcsched._cuda.gpus import Gpu, resolve_gpu
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._kernels.cost.fallback import fallback_seconds
from tcsched._kernels.cost.overlap import overlap_seconds
from tcsched._runtime.model.manifest import Call, Manifest, read_manifest
from tcsched._runtime.model.usage import extents_of, launches_of, variant_of
from tcsched._search.strategy.choice import choose
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import driver_counts, launch_counts, mock_driver_environment
from tcsched.emulator._driver.child import call_in_environment

MODELS = {
    "1B": Llama(16, width=2048, hidden=8192, heads=32, heads_kv=8, head_dim=64, vocabulary=128_256, is_tied=True),
    "8B": Llama(32, width=4096, hidden=14336, heads=32, heads_kv=8, head_dim=128, vocabulary=128_256, is_tied=False),
}
LAYERS, KEYS = 2, (1024, 8192)
CAPACITY = max(KEYS)
LIMITS = {
    "launches_per_layer": 5,
    "prompt_launches_per_layer": 8,
    "graph_launches": 1,
    "other_launches": 0,
    "copies": 3,
    "other_copied_bytes": 256,  # the padding between two inputs that share a copy
    "touched_over_needed": 1.05,
    "library_over_file": 1.1,
}


@dataclass(frozen=True)
class Row:
    model: str
    gpu: str
    dtype: str
    keys: int
    launches_per_layer: int
    launches_outside_layers: int
    prompt_launches_per_layer: int  # the most at any length
    graph_launches: float  # these four are what the host asks of the driver for a token
    other_launches: float
    copies: float
    other_copied_bytes: float  # than those of the inputs and the logits
    touched_over_needed: float  # each launch's distinct sectors, over the stored weights and the live cache
    library_over_file: float  # of their weights' bytes
    estimated_bandwidth_share: float

    @property
    def misses(self) -> list[str]:
        over = [
            f"{key} is {getattr(self, key):g}, above {most}"
            for key, most in LIMITS.items()
            if getattr(self, key) > most
        ]
        return over + ["it is not replayed as a graph"] * (self.graph_launches < 1)


class Library:
    """A compiled model's calls, as its manifest lists them."""

    def __init__(self, manifest: Manifest, gpu: Gpu) -> None:
        self.manifest, self.gpu = manifest, gpu
        attentions = [at for at, call in enumerate(manifest.calls) if self._is_attention(call)]
        assert len(attentions) == LAYERS, "an attention is not on tensor cores"
        self.layer = manifest.calls[attentions[0] : attentions[1]]  # from one attention up to the next

    def launches(self, calls: list[Call], new: int = 1) -> int:
        return sum(launches_of(self.manifest, call, self._sizes(new)) for call in calls)

    def estimated_seconds(self, whole: Llama, keys: int) -> float:
        """Of a token of the whole model, with all its layers and its whole vocabulary."""
        calls = [*self.manifest.calls, *self.layer * (whole.layers - LAYERS)]
        head = next(call for call in reversed(self.manifest.calls) if not call.schedule)
        of_head = replace(self._workload(head), n=whole.vocabulary)
        seconds = sum(self._seconds(call, keys) for call in calls if call is not head)
        seconds += estimate_seconds(of_head, self.gpu, choose(of_head, self.gpu).config)
        return seconds - overlap_seconds(self.gpu, self.launches(calls) - 1) * self.manifest.programmatic

    def described(self, new: int) -> Iterator[str]:
        for call in self.manifest.calls:
            variant = {} if call.schedule else variant_of(self.manifest, call, self._sizes(new))
            what = f"{self._workload(call, new)} {variant['config']}" if variant else " ".join(call.operators)
            yield f"{self.launches([call], new)}  {what}"

    def _seconds(self, call: Call, keys: int) -> float:
        sizes = self._sizes(1)
        if call.schedule:
            return fallback_seconds(
                self.gpu, call.launches, *(evaluate(each, sizes) for each in (call.moved_bytes, call.flops))
            )
        workload = replace(self._workload(call), seq_kv=keys) if self._is_attention(call) else self._workload(call)
        return estimate_seconds(workload, self.gpu, variant_of(self.manifest, call, sizes)["config"])

    def _workload(self, call: Call, new: int = 1) -> Workload:
        spec = variant_of(self.manifest, call, self._sizes(new))["workload"]
        return as_workload(spec).resized(**extents_of(call, self._sizes(new)))

    def _is_attention(self, call: Call) -> bool:
        return not call.schedule and self._workload(call).op == "attention"

    def _sizes(self, new: int) -> dict[str, int]:
        return dict.fromkeys(self.manifest.axes, new)


def _token(keys: int) -> dict[str, np.ndarray]:
    """The inputs of the step after which the cache has so many keys."""
    return {"input_ids": np.int64([[keys % 1000]]), "attention_mask": np.int64([np.arange(CAPACITY) < keys])}


def driver_calls(path: Path) -> dict[int, dict[str, float]]:
    """On the mock driver: what each of the last tokens up to each number of keys asks of it."""
    found, warm_up, counted = {}, 4, 8
    with tcsched.load(path) as model:
        for keys in KEYS:
            for length in range(keys - warm_up - counted, keys - counted):
                model(_token(length + 1))
            before, kernels, wanted_bytes = driver_counts(), launch_counts().total(), 0
            for inputs in map(_token, range(keys - counted + 1, keys + 1)):
                wanted_bytes += sum(array.nbytes for array in (*inputs.values(), *model(inputs).values()))
            counts = driver_counts() - before
            totals = {
                "graph_launches": counts["graph_launches"],
                "other_launches": counts["kernel_launches"],
                "copies": counts["copies"] + counts["memsets"],
                "other_copied_bytes": counts["bytes_to_device"] + counts["bytes_to_host"] - wanted_bytes,
                "kernels": launch_counts().total() - kernels,
            }
            found[keys] = {key: total / counted for key, total in totals.items()}
    return found


def touched_bytes(path: Path) -> dict[int, int]:
    """On the mock driver, which runs a token's kernels at each number of keys."""
    found = {}
    with tcsched.load(path) as model:
        for keys in KEYS:
            before = driver_counts()["touched_bytes"]
            assert np.isfinite(model(_token(keys))["logits"]).all()
            found[keys] = driver_counts()["touched_bytes"] - before
    return found


def rows_of(name: str, dtype: str, gpus: list[str], prompt: int, *, show_launches: bool) -> Iterator[Row]:
    whole = MODELS[name]
    cut = replace(whole, layers=LAYERS, vocabulary=whole.vocabulary * LAYERS // whole.layers)
    export = Export(cut, int4=dtype == "int4", capacity=CAPACITY)
    model, weight_bytes = export.model(), sum(export.weight_bytes.values())
    file_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    del export
    for gpu in gpus:
        with tempfile.TemporaryDirectory() as folder:
            shapes = {"input_ids": f"1x1..{prompt}"}
            path = tcsched.compile(model, gpu, Path(folder, "llama.so"), shapes=shapes, state=STATE).path
            library = Library(read_manifest(path), resolve_gpu(gpu))
            asked = call_in_environment(mock_driver_environment(gpu, execute=False), driver_calls, path)
            touched = call_in_environment(
                mock_driver_environment(gpu, checks=False, count_touched=True), touched_bytes, path
            )
        for new in (1, prompt) if show_launches else ():
            print(f"{name} {dtype} on {gpu}, {new} new:", *library.described(new), sep="\n", file=sys.stderr)
        in_layer, in_all = library.launches(library.layer), library.launches(library.manifest.calls)
        in_prompt = max(library.launches(library.layer, new) for new in range(2, prompt + 1))
        for keys in KEYS:
            assert asked[keys].pop("kernels") == in_all, "the manifest does not list the kernels that ran"
            needed = weight_bytes + LAYERS * keys * cut.cache_bytes_per_key
            seconds = library.estimated_seconds(whole, keys)
            yield Row(
                name,
                gpu,
                dtype,
                keys,
                launches_per_layer=in_layer,
                launches_outside_layers=in_all - LAYERS * in_layer,
                prompt_launches_per_layer=in_prompt,
                **asked[keys],
                touched_over_needed=touched[keys] / needed,
                library_over_file=(library.manifest.weight_bytes or 0) / file_bytes,
                estimated_bandwidth_share=needed * whole.layers / LAYERS / seconds / (library.gpu.dram_gb_per_s * 1e9),
            )


COLUMNS = {
    "Model": "{model}",
    "GPU": "{gpu}",
    "Weights": "{dtype}",
    "Keys": "{keys:,}",
    "Launches a layer": "{launches_per_layer}",
    "In a prompt": "{prompt_launches_per_layer}",
    "Outside the layers": "{launches_outside_layers}",
    "Graph launches": "{graph_launches:g}",
    "Copies": "{copies:g}",
    "Bytes touched": "{touched_over_needed:.3f}",
    "Bandwidth, estimated": "{estimated_bandwidth_share:.0%}",
}


def _line(cells: Any) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--gpus", nargs="+", default=["a100", "h100"])
    parser.add_argument("--dtypes", nargs="+", choices=("float16", "int4"), default=["float16", "int4"])
    parser.add_argument("--prompt", type=int, default=128, help="its greatest length. A longer one has more kernels")
    parser.add_argument("--launches", action="store_true", help="list each call, with its launches and its config")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    options, passed = parser.parse_args(), True
    if not options.json:
        print(_line(COLUMNS), _line(["---"] * 3 + ["---:"] * (len(COLUMNS) - 3)), sep="\n")
    for name, dtype in itertools.product(options.models, options.dtypes):
        for row in rows_of(name, dtype, options.gpus, options.prompt, show_launches=options.launches):
            figures = asdict(row)
            print(
                json.dumps(figures) if options.json else _line(cell.format_map(figures) for cell in COLUMNS.values()),
                flush=True,
            )
            for miss in row.misses:
                print(f"MISSED: {miss}", file=sys.stderr)
            passed &= not row.misses
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
