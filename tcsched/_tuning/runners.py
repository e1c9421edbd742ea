"""Where candidates run: the emulator, this machine's GPU, or (in rpc.py) others' GPUs."""

from collections.abc import Callable
from typing import Protocol

from tcsched._errors import TcschedError
from tcsched._log.record import CRASH, FAULT, TIMEOUT
from tcsched._runtime.kernel import Kernel
from tcsched._tuning.trial import DeviceFacts, Outcome, device_facts, emulator_trial, gpu_trial
from tcsched._tuning.worker import Closed, Pool, Worker, WorkerHung, usable_cores

TRIAL_SECONDS = 60.0
_EMULATOR_TRIAL_SECONDS = 600.0
START_SECONDS = 120.0


class Runner(Protocol):
    """Threads may share one."""

    @property
    def device(self) -> DeviceFacts | None:
        """None for the emulator."""

    @property
    def width(self) -> int:
        """How many candidates it runs at once."""

    def run(self, kernel: Kernel, final: bool) -> Outcome: ...

    def close(self) -> None: ...


def gives_times(runner: Runner) -> bool:
    return runner.device is not None and not runner.device.is_stand_in


class LocalRunner:
    def __init__(
        self, trial: Callable[[Kernel, bool], Outcome], device: DeviceFacts | None, width: int, timeout: float
    ) -> None:
        self.device, self.width = device, width
        self._trial, self._timeout = trial, timeout
        self._workers = Pool(Worker() for _ in range(width))

    def run(self, kernel: Kernel, final: bool) -> Outcome:
        with self._workers.borrowed() as worker:
            try:
                outcome = worker.call(self._trial, kernel, final, timeout=self._timeout)
            except Closed:
                raise
            except TcschedError as error:
                outcome = Outcome(TIMEOUT if isinstance(error, WorkerHung) else CRASH, str(error))
            if outcome.status in (FAULT, CRASH):
                worker.replace()  # after a fault, every driver call in that process fails
            return outcome

    def close(self) -> None:
        for worker in self._workers.members:
            worker.close()


def emulator_runner() -> Runner:
    return LocalRunner(emulator_trial, None, usable_cores(), _EMULATOR_TRIAL_SECONDS)


def gpu_runner(timeout: float = TRIAL_SECONDS) -> Runner:
    """For this machine's first GPU. Raises NoGpu."""
    return LocalRunner(gpu_trial, device_facts(), 1, timeout)
