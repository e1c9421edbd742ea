"""Compiling graphs as any model is compiled, and comparing what the emulator gives with the bounds."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tcsched
from tests.fallback.random_graphs.bounds import wrong_elements
from tests.fallback.random_graphs.generate import generate

_GPUS = ("a100", "h100", "t4")


@dataclass
class Outcome:
    failures: dict[int, str] = field(default_factory=dict)  # by seed
    counts: Counter = field(default_factory=Counter)

    def take_in(self, other):
        self.failures |= other.failures
        self.counts += other.counts


def check(seeds, outputs=None, plant=lambda mod: mod):
    """Several graphs share a library, which saves time. If it cannot be built or run, each is tried alone."""
    mod, graphs = generate(seeds, outputs)
    try:
        with tempfile.TemporaryDirectory() as folder:
            compiled = tcsched.compile(plant(mod), _GPUS[seeds[0] // 100 % len(_GPUS)], Path(folder, "model.so"))
            runs = [
                compiled({k: v for g in graphs for k, v in g.feeds(min(run, g.runs[-1])).items()}, device="emulator")
                for run in max((g.runs for g in graphs), key=len)
            ]
    except tcsched.TcschedError as error:
        if len(seeds) == 1:
            return Outcome({seeds[0]: str(error)[:600]})
        outcome = Outcome()
        for seed in seeds:
            outcome.take_in(check([seed], plant=plant))
        return outcome if outcome.failures else Outcome({seeds[0]: f"only beside the seeds up to {seeds[-1]}: {error}"})
    outcome = Outcome(counts=Counter(map(_kind_of_launch, compiled.report.get("fallback", ()))))
    for run, found in enumerate(runs):
        arrays = iter(found.values())
        for g in graphs:
            own = [next(arrays) for _ in g.outputs]
            if run in g.runs:
                outcome.take_in(compare(g, run, own))
    return outcome


def _kind_of_launch(launch):
    return f"{launch['schedule']}, {'fused' if len(launch['operators']) > 1 else 'alone'}"


def compare(g, run, arrays):
    outcome = Outcome()
    for node, found, right in zip(g.outputs, arrays, g.expected(run), strict=True):
        outcome.counts += Counter(
            {
                "elements": found.size,
                "undecided": int(right.undecided.sum()),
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


def smallest_failure(seed):
    """The first part of a failing graph that fails by itself, as text."""
    whole, (g,) = generate([seed])
    for number, node in enumerate(g.nodes):
        if node.operands and (failure := check([seed], [number]).failures):
            return f"{failure[seed]}\n{generate([seed], [number])[0]['main'].script()}"
    return whole["main"].script()
