"""Running a pack's models, in the order that leaves the most if the run is cut short."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Failed, TcschedError
from tcsched._base.worker import Worker
from tcsched._cuda.driver import LocalDevice
from tcsched._runtime.model.agreement import compare
from tcsched._search.pack.archive import Pack
from tcsched._search.pack.models.compiled import run_compiled
from tcsched._search.pack.models.pytorch import find_pytorch, reference_outputs, time_pytorch
from tcsched._search.pack.models.records import Case, PackedModel
from tcsched._search.pack.models.results import FAILED, MODELS_FILE, OK, UNCHECKED, WRONG, Results, Row
from tcsched._search.tuner.progress import Progress

_GPU_SECONDS, _PYTORCH_SECONDS, _EMULATED_SECONDS = 120.0, 600.0, 3600.0  # after which a step counts as hung


def run_models(
    pack: Pack, out: Path, device: LocalDevice, deadline: float, progress: Progress
) -> tuple[list[dict[str, Any]], list[str]]:
    """A row for each model and set of shapes, and notes on what was left out. No step starts after `deadline`."""
    results = Results(out / MODELS_FILE, device.name)
    with tempfile.TemporaryDirectory(prefix="tcsched-") as folder, contextlib.closing(Worker()) as worker:
        run = _Run(Path(folder), results, worker, device, deadline, progress)
        if pack.models and run.has_time():
            pack.unpack_models(Path(folder))
            run.all_steps(pack.models)
    rows = [results.row_of(model, case) for model in pack.models for case in model.cases]
    return list(map(dataclasses.asdict, rows)), list(dict.fromkeys(run.notes))


class _Run:
    """The library and PyTorch take turns in one worker, since a GPU in exclusive-process mode has room for one."""

    def __init__(
        self, unpacked: Path, results: Results, worker: Worker, device: LocalDevice, deadline: float, progress: Progress
    ) -> None:
        self._unpacked, self._results, self._worker = unpacked, results, worker
        self._is_mock, self._deadline, self._progress = device.is_mock, deadline, progress
        self._timings_tried: set[tuple[str, str, bool]] = set()
        self.notes: list[str] = []

    @functools.cached_property
    def _pytorch(self) -> tuple[str, str]:
        """Its version, and the device that it computes on."""
        if (found := self._call(find_pytorch)) is None:
            raise Failed("it is not installed.")
        version, has_gpu = found
        return version, "cuda" if has_gpu and not self._is_mock else "cpu"

    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def all_steps(self, models: list[PackedModel]) -> None:
        if self._is_mock and any(len(model.cases) > 1 for model in models):
            self.notes.append("On the mock driver, each model runs only at its first shapes.")
        for model in models:
            cases = model.cases[:1] if self._is_mock else model.cases
            pending = [case for case in cases if self._results.row_of(model, case).status not in (OK, WRONG)]
            self._worker.replace()
            outputs = [self._run_library(model, case) for case in pending]
            self._worker.replace()
            for case, found in zip(pending, outputs, strict=True):
                if found is not None and self._check(model, case, found):
                    self._time_pytorch(model, case, compiled=False)
        # torch.compile takes up to minutes for each, so every model's first shapes go before any model's second.
        for position in range(max(len(model.cases) for model in models)):
            for model in (model for model in models if position < len(model.cases)):
                for compiled in (False, True):
                    self._time_pytorch(model, model.cases[position], compiled)

    def _call(self, function: Callable[..., Any], *args: Any, timeout: float = _PYTORCH_SECONDS) -> Any:
        try:
            return self._worker.call(function, *args, timeout=_EMULATED_SECONDS if self._is_mock else timeout)
        except TcschedError:
            self._worker.replace()  # after a kernel's fault, every driver call in that process fails
            raise

    def _save(self, row: Row, news: str) -> None:
        self._results.save(row)
        self._progress.note(f"{row.model} {row.inputs}: {news}")

    def _run_library(self, model: PackedModel, case: Case) -> list[np.ndarray] | None:
        if not self.has_time():
            return None
        row = self._results.row_of(model, case)
        try:
            outputs, row.seconds = self._call(run_compiled, self._unpacked, model, case, timeout=_GPU_SECONDS)
        except TcschedError as error:
            row.status, row.detail = FAILED, str(error)
            self._save(row, f"failed: {error}")
            return None
        row.status, row.detail = UNCHECKED, "the run was cut short"
        self._save(row, "ran")
        return outputs

    def _check(self, model: PackedModel, case: Case, found: list[np.ndarray]) -> bool:
        """Whether there is a verdict. A model that has run is checked even after the deadline."""
        row = self._results.row_of(model, case)
        try:
            row.torch_version, device = self._pytorch
            wanted = self._call(reference_outputs, self._unpacked, model, case, device)
        except TcschedError as error:
            row.detail = f"PyTorch gave no reference: {error}"
            self._save(row, row.detail)
            return False
        if not all(np.isfinite(each).any() for each in wanted if each.size):
            row.detail = "with random weights, PyTorch gives an output that has no finite value"
            self._save(row, row.detail)
            return False
        agreements = [compare(*each, model.tolerance) for each in zip(model.outputs, found, wanted, strict=True)]
        wrong = [each.name for each in agreements if not each.ok]
        errors = [each.relative_error for each in agreements if each.relative_error is not None]
        row.relative_error = max(errors) if len(errors) == len(agreements) else None
        row.status, row.detail = (WRONG, f"these outputs differ: {', '.join(wrong)}") if wrong else (OK, None)
        self._save(row, row.detail or "agrees with PyTorch")
        return True

    def _time_pytorch(self, model: PackedModel, case: Case, compiled: bool) -> None:
        row, name = self._results.row_of(model, case), "torch.compile" if compiled else "eager PyTorch"
        is_timed = (row.torch_compile_seconds if compiled else row.eager_seconds) is not None
        step = model.name, case.label, compiled
        if self._is_mock or is_timed or row.status not in (OK, WRONG) or step in self._timings_tried:
            return
        self._timings_tried.add(step)
        if not self.has_time():
            self.notes.append(f"The time ran out before {name} was timed on every model. Run the pack again to go on.")
            return
        try:
            if self._pytorch[1] != "cuda":
                self.notes.append("PyTorch was not timed, since this build of it cannot use the GPU.")
                return
            times = self._call(time_pytorch, self._unpacked, model, case, compiled)
        except TcschedError as error:
            self.notes.append(f"{name} was not timed on {row.model} {row.inputs}: {error}")
            return
        if compiled:
            row.torch_compile_seconds, row.torch_compile_graph_seconds = times
        else:
            row.eager_seconds, row.eager_graph_seconds = times
        self._save(row, f"timed {name}")
