"""Where candidates run: the emulator, this machine's GPU, or (in rpc/) others' GPUs."""

import time
from collections.abc import Callable
from typing import Protocol

from tcsched._base.errors import Failed, TcschedError
from tcsched._base.worker import Pool, Worker, WorkerHung, usable_cores
from tcsched._cuda.driver import LocalDevice, local_device
from tcsched._runtime.kernel import Kernel
from tcsched._search.log.record import CRASH, FAULT, TIMEOUT
from tcsched._search.tuner.trial import Outcome, emulator_trial, gpu_trial, open_gpu

START_SECONDS = 120.0  # for a new process to import what it needs and open its device

# A trial on a GPU has hung once it has outlasted the sum of these.
_LEAST_TRIAL_SECONDS = 20.0
_SECONDS_PER_GB = 15.0  # to draw, copy and compare its tensors
_RUNS_AT_PEAK_RATE = 1000
_EMULATED_TRIAL_SECONDS = 600.0
_START_ATTEMPTS = 3


class Runner(Protocol):
    """Threads may share one."""

    device: LocalDevice | None  # None for the emulator
    width: int  # how many candidates it runs at once

    def run(self, kernel: Kernel, final: bool) -> Outcome: ...

    def close(self) -> None: ...


def gives_times(runner: Runner) -> bool:
    return runner.device is not None and not runner.device.is_mock


def trial_limit(kernel: Kernel, device: LocalDevice | None) -> float:
    """The seconds after which a trial counts as hung."""
    if device is None or device.is_mock:
        return _EMULATED_TRIAL_SECONDS
    workload = kernel.workload
    gigabytes = workload.tensor_bytes / 1e9
    at_peak = workload.macs / kernel.gpu.peak_macs_per_s(workload.accumulate)
    return _LEAST_TRIAL_SECONDS + _SECONDS_PER_GB * gigabytes + _RUNS_AT_PEAK_RATE * at_peak


class LocalRunner:
    """`prepare` runs first in each new worker, so that starting up is not taken for a hang."""

    def __init__(
        self,
        trial: Callable[[Kernel, bool], Outcome],
        device: LocalDevice | None,
        width: int = 1,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self.device, self.width = device, width
        self._trial, self._prepare = trial, prepare
        self._workers = Pool(width)

    def run(self, kernel: Kernel, final: bool) -> Outcome:
        with self._workers.borrowed() as worker:
            if self._prepare and not worker.is_running:
                start_worker(worker, self._prepare)
            try:
                outcome = worker.call(self._trial, kernel, final, timeout=trial_limit(kernel, self.device))
            except TcschedError as error:
                outcome = Outcome(TIMEOUT if isinstance(error, WorkerHung) else CRASH, str(error))
            if outcome.status in (FAULT, CRASH):
                worker.replace()  # after a fault, every driver call in that process fails
            return outcome

    def release_gpu(self) -> None:
        """Between trials, for another process: a GPU in exclusive-process mode has room for only one."""
        for worker in self._workers.members:
            worker.replace()

    def close(self) -> None:
        self._workers.close()


def start_worker(worker: Worker, prepare: Callable[[], None]) -> None:
    """A device that does not open is no fault of a candidate's, so it ends the run and is not logged."""
    for attempt in reversed(range(_START_ATTEMPTS)):
        try:
            worker.call(prepare, timeout=START_SECONDS)
            return
        except TcschedError as error:
            worker.replace()
            if not attempt:
                raise Failed(f"a worker cannot open the GPU: {error}. The records so far are in the log.") from None
            time.sleep(1)  # the driver may still be clearing up after the last worker


def emulator_runner() -> Runner:
    return LocalRunner(emulator_trial, None, usable_cores())


def gpu_runner(device: LocalDevice | None = None) -> Runner:
    """For this machine's first GPU. Raises NoGpu."""
    return LocalRunner(gpu_trial, device or local_device(), prepare=open_gpu)
