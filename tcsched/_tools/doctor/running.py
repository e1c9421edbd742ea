"""Building checks in one child, running each in another, and saying what became of them."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.steps import begin_step
from tcsched._tools.doctor.checks import Check, device_name
from tcsched._tools.doctor.child import ERROR, PASSED, Outcome, attempt, new_child
from tcsched._tools.doctor.findings import FAULT, OK, Finding
from tcsched._tools.doctor.gpus import remedy_for

CPU_SECONDS = 600  # to build a check or to emulate one, on the slowest of hosts

_REPORT = "report it with the output of `tcsched doctor --json`."
_NEW_ENVIRONMENT = f"Install tcsched again in a new virtual environment. If it fails there too, {_REPORT}"


class Runner:
    def __init__(self, folder: Path, gpu_seconds: float, options: Sequence[str]) -> None:
        """`options` are added to each command that repeats a check."""
        self._folder, self._gpu_seconds, self._options = folder, gpu_seconds, options
        self.libraries: dict[str, dict[str, Any]] = {}  # that any child loaded, by path

    def call(self, function: Any, *args: Any, on_gpu: bool) -> Outcome:
        with new_child(self._folder) as child:
            return self._noted(attempt(child, function, *args, seconds=self._gpu_seconds if on_gpu else CPU_SECONDS))

    def findings(self, checks: Sequence[Check]) -> Iterator[Finding]:
        """One child at a time is alive, as a GPU in exclusive-process mode demands."""
        paths = [self._folder / f"check{number}" for number in range(len(checks))]
        builds = []
        with new_child(self._folder) as builder:
            for number, (check, path) in enumerate(zip(checks, paths, strict=True), start=1):
                begin_step(f"building {number} of {len(checks)}: {titled(check.name, check.ordinal)}")
                builds.append(self._noted(attempt(builder, check.build, path, seconds=CPU_SECONDS)))
        for number, (check, path, build) in enumerate(zip(checks, paths, builds, strict=True), start=1):
            begin_step(f"running {number} of {len(checks)}: {titled(check.name, check.ordinal)}")
            run = self.call(check.run, path, on_gpu=check.ordinal is not None) if build.kind == PASSED else None
            yield self._finding(check, build, run)

    def _noted(self, outcome: Outcome) -> Outcome:
        self.libraries.update({library["path"]: library for library in outcome.libraries})
        return outcome

    def _finding(self, check: Check, build: Outcome, run: Outcome | None) -> Finding:
        last, device = run or build, device_name(check.ordinal)
        command = shlex.join(["tcsched", "doctor", "--device", device, "--check", check.name, *self._options])
        facts = {
            "device": device,
            "gpu": check.gpu.name,
            "spec": check.spec,
            "config": check.config,
            **(build.value or {}),
            "stage": "run" if run else "build",
            **ending_of(last),
            "command": command,
        }
        name = titled(check.name, check.ordinal)
        if last.kind == PASSED:
            return Finding(name, OK, last.value, check=facts)
        detail = f"{check.spec or 'the model'} {'failed on the ' + device if run else 'did not build'}: {last.error}"
        return Finding(name, FAULT, detail, f"{_remedy(check, build, run)} To repeat it: {command}", facts)


def titled(name: str, ordinal: int | None) -> str:
    return f"{name} ({device_name(ordinal)})" if ordinal else name


def ending_of(outcome: Outcome) -> dict[str, Any]:
    output = None if outcome.kind == PASSED else outcome.output
    return {"outcome": outcome.kind, "error": outcome.error, "output": output, "seconds": round(outcome.seconds, 2)}


def _remedy(check: Check, build: Outcome, run: Outcome | None) -> str:
    if run is None and build.error_type == "CompileError":
        loaded = " and ".join(library["path"] for library in build.libraries if library["name"] == "libnvrtc")
        return f"NVRTC is {loaded}. {_NEW_ENVIRONMENT}"
    last = run or build
    if last.kind == ERROR and last.error_type:
        return remedy_for(last.error or "", f"If that names no cause on this machine, {_REPORT}")
    if run is None or check.ordinal is None:
        return _NEW_ENVIRONMENT
    return remedy_for(run.error or "", f"This is likely a bug in tcsched, so {_REPORT}")
