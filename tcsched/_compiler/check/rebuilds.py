"""Building and running a model again, to see inside it or to try a remedy. The files are thrown away."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm

from tcsched._compiler.build import Build
from tcsched._compiler.check.layer_map import LayerMap, with_outputs
from tcsched._compiler.check.runs import Arrays, Calls, Library
from tcsched._compiler.check.source_layers import Results
from tcsched._compiler.check.tolerance import tolerance_for
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._runtime.model.agreement import Agreement, compare
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.model.safetensors import write_safetensors


@dataclass(frozen=True)
class Attempt:
    """A library that has been compared with the source."""

    build: Build
    layers: LayerMap
    manifest: Manifest
    tolerance: float
    tolerance_of_floats: float  # what it would be if the model had no quantized values
    found: list[Arrays]  # by call
    outputs: list[list[Agreement]]  # likewise

    @property
    def ok(self) -> bool:
        return all(output.ok for call in self.outputs for output in call)


def compare_outputs(found: list[Arrays], wanted: list[list[np.ndarray]], tolerance: float) -> list[list[Agreement]]:
    suffixes = itertools.chain(("", " (second call)"), (f" (call {number})" for number in itertools.count(3)))
    return [
        [
            compare(name + suffix, array, right, tolerance)
            for (name, array), right in zip(ours.items(), theirs, strict=True)
        ]
        for suffix, ours, theirs in zip(suffixes, found, wanted, strict=False)
    ]


@dataclass(frozen=True)
class Rebuilds:
    calls: Calls
    wanted: list[list[np.ndarray]]  # the source's outputs in each call
    library: Path  # the others get its name, in folders beside it

    def keeping(self, build: Build, patterns: Sequence[str]) -> Attempt:
        """The check, as it goes with these patterns added to `--keep`."""
        build = dataclasses.replace(build, keep=[*build.keep, *patterns])
        mod, apart = build.imported()
        layers, tolerance, of_floats = LayerMap(mod), tolerance_for(mod), tolerance_for(mod, only_floats=True)
        manifest, found = self._run(build, mod, apart)
        outputs = compare_outputs(found, self.wanted, tolerance)
        return Attempt(build, layers, manifest, tolerance, of_floats, found, outputs)

    def results(self, build: Build, labels: Iterable[int]) -> list[Results]:
        """What these layers give in each call. They become outputs after the cast, which thus narrows what it did."""
        mod, apart = build.imported()
        results = LayerMap(mod).results
        labels = [label for label in labels if label in results]
        calls = self._run(build, with_outputs(mod, [results[label] for label in labels]), apart)[1]
        return [{label: [array] for label, array in zip(labels, found.values(), strict=False)} for found in calls]

    def _run(self, build: Build, mod: tvm.IRModule, apart: SourceWeights | None) -> tuple[Manifest, list[Arrays]]:
        with tempfile.TemporaryDirectory(dir=self.library.parent) as folder:
            path, checkpoint = Path(folder, self.library.name), Path(folder, "weights.safetensors")
            manifest, _ = build.write(mod, path)
            if apart:
                write_safetensors(checkpoint, apart.take_checkpoint(manifest.weights), [path.name])
            return manifest, self.calls.outputs_of(Library(path, checkpoint if apart else None, manifest))
