"""Compiling graphs as any model is compiled, and comparing what the emulator or a GPU gives with the bounds."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import launches_of, variant_of
from tests.compiler.fallback.random_graphs.bounds import wrong_elements
from tests.compiler.fallback.random_graphs.generate import generate

_LOOSE = 0.1  # of an output's root mean square


@dataclass
class Outcome:
    failures: dict[int, str] = field(default_factory=dict)  # by seed
    counts: Counter = field(default_factory=Counter)

    def take_in(self, other):
        self.failures |= other.failures
        self.counts += other.counts


class Family:
    """The graphs of the fallback's operators. Another family overrides what differs."""

    together = 10  # graphs in a library, which saves time
    generate = staticmethod(generate)

    def gpu_for(self, seed):
        return ("a100", "h100", "t4")[seed // 100 % 3]

    def compile(self, mod, graphs, gpu, path):
        return tcsched.compile(mod, gpu, path)

    def misplaced(self, graphs, manifest, report):
        """What is wrong with where the operators run, if anything."""


FALLBACK = Family()


def check(seeds, outputs=None, plant=lambda mod: mod, family=FALLBACK, device="emulator"):
    """The graphs share a library. If it cannot be built or run, each is tried alone."""
    mod, graphs = family.generate(seeds, outputs)
    gpu = family.gpu_for(seeds[0]) if device == "emulator" else "local"
    # A GPU replays a CUDA graph, and reuses its buffers, from the second call on.
    runs = [*max((g.runs for g in graphs), key=len)] * (1 if device == "emulator" else 2)
    try:
        with tempfile.TemporaryDirectory() as folder:
            compiled = family.compile(plant(mod), graphs, gpu, Path(folder, "model.so"))
            manifest = read_manifest(compiled.path)
            with tcsched.load(compiled.path, device) as model:
                results = [
                    model({name: array for g in graphs for name, array in g.feeds(min(run, g.runs[-1])).items()})
                    for run in runs
                ]
    except tcsched.TcschedError as error:
        if len(seeds) == 1:
            return Outcome({seeds[0]: str(error)[:600]})
        outcome = Outcome()
        for seed in seeds:
            outcome.take_in(check([seed], plant=plant, family=family, device=device))
        return outcome if outcome.failures else Outcome({seeds[0]: f"only beside the seeds up to {seeds[-1]}: {error}"})
    outcome = Outcome(counts=Counter(map(_kind_of_launch, compiled.report.get("fallback", ()))))
    for run, found in zip(runs, results, strict=True):
        sizes = {axis.name: each[min(run, g.runs[-1])] for g in graphs for axis, each in g.axes.items()}
        outcome.counts.update(_tensor_core_launches(manifest, sizes))
        arrays = iter(found.values())
        for g in graphs:
            own = [next(arrays) for _ in g.outputs]
            if run in g.runs:
                outcome.take_in(compare(g, run, own))
    if problem := family.misplaced(graphs, manifest, compiled.report):
        outcome.failures[seeds[0]] = "; ".join(filter(None, (outcome.failures.get(seeds[0]), problem)))
    return outcome


def _kind_of_launch(launch):
    return f"{launch['schedule']}, {'fused' if len(launch['operators']) > 1 else 'alone'}"


def _tensor_core_launches(manifest, sizes):
    """The template and the operator of each one that a run at these sizes makes."""
    for call in manifest.calls:
        if not call.schedule and launches_of(manifest, call, sizes):
            kernel = variant_of(manifest, call, sizes)
            operands = "int8" if "dtype=int8" in kernel["workload"] else "float16"
            yield f"{kernel['config']['template']}: {kernel['workload'].partition(':')[0]} in {operands}"


def compare(g, run, arrays):
    outcome = Outcome(counts=Counter(runs=1))
    for node, found, right in zip(g.outputs, arrays, g.expected(run), strict=True):
        typical = right.value.nan_to_num(0, 0, 0).square().mean().sqrt()
        outcome.counts += Counter(
            {
                "elements": found.size,
                "undecided": int(right.undecided.sum()),
                "loosely bounded": int((right.finite_error > _LOOSE * typical).sum()),
                "exact": int((right.error == 0).sum()),
                "NaN or infinite": int((~right.value.isfinite() & ~right.undecided).sum()),
            }
        )
        if (str(found.dtype), found.shape) != (node.dtype, right.value.shape):
            problem = f"is {found.dtype}{list(found.shape)}, not {node.dtype}{list(right.value.shape)}"
        elif (wrong := wrong_elements(found, right)).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            problem = (
                f"has {wrong.sum()} of {wrong.size} elements wrong: "
                f"{float(found[at]):.9g} at {list(at)} is not {right.value[at]:.9g} ± {right.error[at]:.2g}"
            )
        else:
            continue
        sizes = "".join(f", {axis.name} = {sizes[run]}" for axis, sizes in g.axes.items())
        outcome.failures.setdefault(g.seed, f"{node.name}{sizes} {problem}")
    return outcome


def smallest_failure(seed, family=FALLBACK, device="emulator"):
    """The first part of a failing graph that fails by itself, as text."""
    whole, (g,) = family.generate([seed])
    for number, node in enumerate(g.nodes):
        if node.operands and (failure := check([seed], [number], family=family, device=device).failures):
            return f"{failure[seed]}\n{family.generate([seed], [number])[0]['main'].script()}"
    return whole["main"].script()
