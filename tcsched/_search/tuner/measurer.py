"""Trials from config to record: build, drop what spills, check, time, append."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from tcsched._base.errors import TcschedError
from tcsched._cuda.driver import version_text
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.kernel import Config, Kernel
from tcsched._search.log.append import append_records
from tcsched._search.log.record import BUILD, ESTIMATED, MEASURED, OK, SPILL, Record, now
from tcsched._search.tuner.runners import Runner, gives_times
from tcsched._search.tuner.trial import Outcome
from tcsched._workloads.records import Workload

_DETAIL_CHARACTERS = 300


class Trial(NamedTuple):
    workload: Workload
    config: Config
    estimate: float  # the seconds to log if nothing times it
    final: bool = False


class Builder(Protocol):
    """Where kernels come from: the compiler, or a pack. Threads may share one."""

    width: int  # how many it builds at once
    cuda: int
    versions: dict[str, str]  # of the tools that made the kernels
    template_versions: dict[str, int]

    def build(self, workload: Workload, config: Config) -> Kernel: ...

    def close(self) -> None: ...


class Measurer(AbstractContextManager):
    """Use it in a `with` block, which ends its workers."""

    def __init__(
        self, gpu: Gpu, builder: Builder, runner: Runner, log: Path, on_record: Callable[[Record], None]
    ) -> None:
        self.gpu, self.builder, self.runner, self.log = gpu, builder, runner, log
        self.gives_times = gives_times(runner)
        self.records: list[Record] = []  # those of this run
        self._on_record = on_record
        self._versions = dict(builder.versions)
        if runner.device:
            self._versions |= {"device": runner.device.name, "driver": version_text(runner.device.driver_version)}
        self._threads = ThreadPoolExecutor(builder.width + runner.width)
        self._turns = threading.Semaphore(runner.width)
        self._reporting = threading.Lock()

    def __exit__(self, *exception: object) -> None:
        # Closing the workers wakes their threads. A thread that holds a result still appends it before this returns.
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.builder.close()
        self.runner.close()
        self._threads.shutdown()

    def run(self, trials: Iterable[Trial], deadline: float = math.inf) -> list[tuple[Trial, Record]]:
        """Each trial with its record, but for those that could not start by `deadline`, a `time.monotonic()`."""
        futures = [(trial, self._threads.submit(self._run_one, trial, deadline)) for trial in trials]
        for future in wait([future for _, future in futures], return_when=FIRST_EXCEPTION).done:
            future.result()
        return [(trial, record) for trial, future in futures if (record := future.result())]

    def _run_one(self, trial: Trial, deadline: float) -> Record | None:
        if time.monotonic() >= deadline:
            return None
        try:
            kernel = self.builder.build(trial.workload, trial.config)
        except TcschedError as error:
            return self._append(trial, None, Outcome(BUILD, str(error)), ESTIMATED)
        if defect := kernel.resources.defect:
            return self._append(trial, kernel, Outcome(SPILL, defect), ESTIMATED)
        with self._turns:
            if time.monotonic() >= deadline:
                return None
            outcome = self.runner.run(kernel, trial.final)
            if outcome.status == OK and not self.gives_times:
                outcome = Outcome(OK, seconds=trial.estimate)
            return self._append(trial, kernel, outcome, MEASURED if self.gives_times else ESTIMATED)

    def _append(self, trial: Trial, kernel: Kernel | None, outcome: Outcome, origin: str) -> Record:
        record = Record(
            workload=str(trial.workload),
            gpu=self.gpu.name,
            arch=self.gpu.arch,
            config=trial.config,
            template_version=self.builder.template_versions[trial.config["template"]],
            cubin_sha256=kernel.cubin_hash if kernel else None,
            origin=origin,
            status=outcome.status,
            seconds=outcome.seconds and float(f"{outcome.seconds:.5g}"),
            spread=outcome.spread,
            samples=outcome.samples,
            detail=outcome.detail and outcome.detail[:_DETAIL_CHARACTERS],
            date=now(),
            versions=self._versions,
        )
        with self._reporting:
            append_records(self.log, [record])
            self.records.append(record)
            self._on_record(record)
        return record
