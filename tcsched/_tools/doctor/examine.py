"""The order of the doctor's checks, and its report. This process loads neither TVM nor the driver."""

import dataclasses
import fnmatch
import importlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, Refused, unknown
from tcsched._base.steps import begin_step
from tcsched._base.version import VERSION
from tcsched._cuda.driver import version_text, why_no_models
from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._tools.doctor import gpus, installation, system
from tcsched._tools.doctor.checks import Check, KernelCheck, ModelCheck, device_name
from tcsched._tools.doctor.child import PASSED, Outcome
from tcsched._tools.doctor.findings import FAULT, NOTE, OK, Finding
from tcsched._tools.doctor.running import Runner, ending_of, titled

_EMULATED = GPUS["a100"]
_NOT_TRIED = Finding("trial kernel", NOTE, "not tried", "Fix the faults above first.")


class Examination:
    """`findings` grows as `run` goes on, so an interrupted one still has something to show."""

    def __init__(self, devices: Sequence[str], patterns: Sequence[str]) -> None:
        self._devices = ["gpu:0" if device == "gpu" else device for device in devices]
        self._patterns = patterns
        self.findings: list[Finding] = []
        self._driver_version: int | None = None
        self._gpus: list[dict[str, Any]] = []
        self._libraries: dict[str, dict[str, Any]] = {}

    @property
    def healthy(self) -> bool:
        return all(finding.status != FAULT for finding in self.findings)

    def run(self, gpu_seconds: float, options: Sequence[str]) -> None:
        try:
            folder = tempfile.TemporaryDirectory(prefix="tcsched-", ignore_cleanup_errors=True)
        except OSError as error:
            raise Failed(f"cannot make a temporary folder: {error}. Set TMPDIR to one that can be written.") from None
        with folder:
            runner = Runner(Path(folder.name), gpu_seconds, options)
            self._libraries = runner.libraries
            self._examine(runner)

    def report(self) -> dict[str, Any]:
        return {
            "ok": self.healthy,
            "findings": list(map(dataclasses.asdict, self.findings)),
            "version": VERSION,
            "python": system.describe_python(),
            "packages": system.packages(),
            "libraries": list(self._libraries.values()),
            "driver": {
                "cuda": version_text(self._driver_version) if self._driver_version else None,
                "kernel_module": system.kernel_module(),
            },
            "gpus": self._gpus,
            "environment": system.environment(),
        }

    def _examine(self, runner: Runner) -> None:
        self.findings += installation.required()
        can_build = self.healthy
        self.findings += [*installation.extras(), installation.cache()]
        can_link = can_build and self._has_linker(runner)
        usable = dict(self._usable_gpus(runner))
        if not can_build:
            self.findings.append(_NOT_TRIED)
            return
        emulated: list[Check] = []
        if self._wants(None):
            emulated.append(KernelCheck("compiler and emulator", _EMULATED, None, gpus.SMALLEST_SPEC))
            emulated += [ModelCheck("model in the emulator", _EMULATED, None)] if can_link else []
        models = can_link and not why_no_models(self._driver_version or 0)
        emulated, on_gpus = self._selected(emulated, list(self._gpu_checks(runner, usable, models)))
        if not self._patterns and (outcome := runner.call(_import, "xgboost", on_gpu=False)).kind != PASSED:
            self._fault("tuner", "importing xgboost", outcome, "pip install --force-reinstall xgboost-cpu")
        first = list(runner.findings(emulated))
        self.findings += first
        if on_gpus and len(first) > 1 and all(finding.check and finding.check["stage"] == "build" for finding in first):
            self.findings.append(_NOT_TRIED)  # the compiler is broken, and every check would say the same
            return
        for finding in runner.findings(on_gpus):
            self.findings.append(finding)

    def _has_linker(self, runner: Runner) -> bool:
        outcome = runner.call(installation.linker, on_gpu=False)
        if outcome.kind != PASSED:
            self._fault("linker", "looking for it", outcome, "Install tcsched again in a new virtual environment.")
            return False
        self.findings.append(outcome.value)
        return outcome.value.status == OK

    def _wants(self, ordinal: int | None) -> bool:
        return not self._devices or device_name(ordinal) in self._devices

    def _usable_gpus(self, runner: Runner) -> Iterator[tuple[int, Gpu]]:
        if self._devices == ["emulator"]:
            return
        begin_step("asking the driver")
        counted = runner.call(gpus.count_gpus, on_gpu=True)
        if counted.kind != PASSED:
            self._fault("GPU", "asking the driver", counted)
            return
        self._driver_version, count, why_none = counted.value
        known = list(map(device_name, (None, *range(count))))
        for device in self._devices:
            if device not in known:
                raise Refused(unknown("device", device, known) + ("" if count else f" There is no GPU: {why_none}"))
        if not count:
            self.findings.append(Finding("GPU", NOTE, why_none, gpus.remedy_for(why_none)))
        for ordinal in filter(self._wants, range(count)):
            if gpu := self._examine_gpu(runner, ordinal):
                yield ordinal, gpu

    def _examine_gpu(self, runner: Runner, ordinal: int) -> Gpu | None:
        begin_step(f"opening {device_name(ordinal)}")
        examined = runner.call(gpus.examine_gpu, ordinal, on_gpu=True)
        if examined.kind != PASSED:
            self._fault(titled("GPU", ordinal), "examining it", examined)
            return None
        self._gpus.append(examined.value.facts)
        self.findings += [
            dataclasses.replace(each, name=titled(each.name, ordinal)) for each in examined.value.findings
        ]
        if examined.value.gpu and (opened := runner.call(gpus.open_gpu, ordinal, on_gpu=True)).kind != PASSED:
            self._fault(titled("context", ordinal), "making a context", opened)
            return None
        return examined.value.gpu

    def _gpu_checks(self, runner: Runner, usable: dict[int, Gpu], models: bool) -> Iterator[Check]:
        """Of several GPUs of one kind, only the first gets every check, unless the others were asked for."""
        kinds = set()
        for ordinal, gpu in usable.items():
            every_template = bool(self._devices or self._patterns) or gpu not in kinds
            kinds.add(gpu)
            planned = runner.call(gpus.gpu_checks, gpu, ordinal, every_template, models, on_gpu=False)
            if planned.kind == PASSED:
                yield from planned.value
            else:
                self._fault(titled("templates", ordinal), "listing the checks", planned)

    def _selected(self, *groups: list[Check]) -> list[list[Check]]:
        def matches(name: str, pattern: str) -> bool:
            return fnmatch.fnmatchcase(name.lower(), pattern.lower())

        names = dict.fromkeys(check.name for group in groups for check in group)
        for pattern in self._patterns:
            # After a fault, the check may be one that could not be listed.
            if self.healthy and not any(matches(name, pattern) for name in names):
                raise Refused(unknown("check", pattern, names))
        wanted = {name for name in names if any(matches(name, pattern) for pattern in self._patterns or ["*"])}
        return [[check for check in group if check.name in wanted] for group in groups]

    def _fault(self, name: str, doing: str, outcome: Outcome, remedy: str | None = None) -> None:
        otherwise = "If the message names no cause and `nvidia-smi` works, report it with `tcsched doctor --json`."
        remedy = remedy or gpus.remedy_for(outcome.error or "", otherwise)
        facts = {**ending_of(outcome), "command": "tcsched doctor"}
        self.findings.append(Finding(name, FAULT, f"{doing}: {outcome.error}", remedy, facts))


def _import(module: str) -> None:
    importlib.import_module(module)
