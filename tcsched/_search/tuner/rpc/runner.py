"""Running candidates on every server that has a key. A trial whose server is lost goes to another."""

import contextlib
import re
import socket
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tcsched._base.errors import Failed, Refused, TcschedError, TcschedWarning
from tcsched._base.worker import Closed, Worker
from tcsched._cuda.driver import LocalDevice, why_driver_too_old
from tcsched._cuda.gpus import Gpu, describe_local
from tcsched._kernels.toolchain.choice import choose_cuda
from tcsched._runtime.kernel import Kernel
from tcsched._search.tuner.rpc.link import count_servers, open_session, run_in_session
from tcsched._search.tuner.runners import START_SECONDS, Runner, gives_times, trial_limit
from tcsched._search.tuner.trial import Outcome

_CONNECT_SECONDS = 10.0
_TRACKER_SECONDS = 60.0
_COMEBACK_SECONDS = 15.0  # how long a run that has lost its last server waits for one
_MOST_ATTEMPTS = 3  # for one trial, beyond one for each server
_ADDRESS = re.compile(r"\[?(.+?)\]?:([0-9]{1,5})")


class Tracker(NamedTuple):
    host: str
    port: int
    key: str

    def __str__(self) -> str:
        return f"the tracker at {self.host}:{self.port}"


def remote_runner(
    address: str, key: str, gpu: Gpu, *, must_measure: bool, cuda: int | None = None
) -> tuple[Runner, str | None]:
    """A runner that holds a session with each free server, and a note on those that it left out."""
    match = _ADDRESS.fullmatch(str(address).strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise Refused(f"--rpc takes the tracker's host:port, such as 127.0.0.1:9190, not {address!r}.")
    runner = RemoteRunner(Tracker(match[1], int(match[2]), key), cuda)
    with contextlib.ExitStack() as on_error:
        on_error.callback(runner.close)
        left_out = runner.connect(gpu)
        if must_measure and not gives_times(runner):
            raise Refused("cannot measure: the servers have the mock driver, which gives no times.")
        on_error.pop_all()
    return runner, f"{len(left_out)} of the servers were left out: {' '.join(left_out)}" if left_out else None


class RemoteRunner:
    def __init__(self, tracker: Tracker, cuda: int | None = None) -> None:
        self.device: LocalDevice | None = None
        self.width = 0
        self._tracker, self._cuda = tracker, cuda
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._live = 0
        self._changed = threading.Condition()
        self._closed = threading.Event()

    def connect(self, gpu: Gpu) -> list[str]:
        """Returns the reason for each server that cannot be used."""
        self._workers.append(Worker())
        self._workers += [Worker() for _ in range(self._free_servers(self._workers[0]) - 1)]
        threads = ThreadPoolExecutor(len(self._workers))
        futures = [threads.submit(self._open, worker) for worker in self._workers]
        threads.shutdown(wait=False)
        answers = [future.result() for future in futures]
        devices = [one for one in answers if isinstance(one, LocalDevice) and one.capability == gpu.capability]
        # The kernels are built for the oldest driver that they can be built for. Later drivers run them too.
        devices = sorted((one for one in devices if not self._why_too_old(one)), key=lambda one: one.driver_version)
        # Times from different GPUs are never compared, so one run uses one model: the one asked for, or the commonest.
        counts = Counter(map(_model, devices))
        ranks = {model: (model[0] == gpu.name, count) for model, count in counts.items()}
        self.device = max(devices, key=lambda one: ranks[_model(one)], default=None)
        left_out = []
        for worker, answer in zip(self._workers, answers, strict=True):
            if reason := self._why_unusable(answer, gpu):
                left_out.append(reason)
                worker.close()
            else:
                self._idle.append(worker)
        if not self._idle:
            raise Refused(f"no server with the key {self._tracker.key!r} can be used: {' '.join(set(left_out))}")
        self.width = self._live = len(self._idle)
        return left_out

    def run(self, kernel: Kernel, final: bool) -> Outcome:
        # The server itself stops a trial that hangs, so a longer silence is the network's.
        limit = trial_limit(kernel, self.device) + START_SECONDS
        for _ in range(self.width + _MOST_ATTEMPTS):
            worker = self._borrow()
            try:
                outcome = worker.call(run_in_session, kernel, final, timeout=limit)
            except TcschedError as error:
                cause = str(error)
                warnings.warn(
                    f"an RPC server was lost ({cause}); its trial is run again.", TcschedWarning, stacklevel=1
                )
                self._give_back(worker if self._reconnect(worker) else None)
            else:
                self._give_back(worker)
                return outcome
        raise Failed(f"one trial keeps losing its RPC server ({cause}). The records so far are in the log.")

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.close()
        with self._changed:
            self._changed.notify_all()

    def _free_servers(self, worker: Worker) -> int:
        tracker = self._tracker
        try:
            # TVM would go on trying for a minute.
            socket.create_connection((tracker.host, tracker.port), _CONNECT_SECONDS).close()
            total, free, keys = worker.call(count_servers, *tracker, timeout=_TRACKER_SECONDS)
        except (OSError, UnicodeError, TcschedError) as error:
            raise Refused(f"cannot reach {tracker}: {getattr(error, 'strerror', None) or error}.") from None
        if not total:
            raise Refused(
                f"{tracker} has no server with the key {tracker.key!r}. Its keys: {', '.join(keys) or 'none'}."
            )
        return max(free, 1)

    def _open(self, worker: Worker) -> LocalDevice | str:
        try:
            return worker.call(open_session, *self._tracker, timeout=START_SECONDS)
        except TcschedError as error:
            return str(error)

    def _why_unusable(self, answer: LocalDevice | str, gpu: Gpu) -> str | None:
        if isinstance(answer, str):
            return answer
        if answer.capability == gpu.capability and (too_old := self._why_too_old(answer)):
            return too_old
        # The arch comes first, since one that is too old for tcsched has no model.
        if self.device is None or answer.capability != self.device.capability or _model(answer) != _model(self.device):
            return f"it has the {answer.name}, and this run is on {self.device.name if self.device else gpu.name}."
        return None

    def _why_too_old(self, server: LocalDevice) -> str | None:
        cuda = choose_cuda(self._cuda, describe_local(server).arch, (self.device or server).driver_version)
        return why_driver_too_old(cuda, server.driver_version)

    def _reconnect(self, worker: Worker) -> bool:
        """Take a server that is free again, as the lost one is if only its session broke."""
        assert self.device is not None
        worker.replace()
        give_up = time.monotonic() + (_COMEBACK_SECONDS if self._live == 1 else 0)
        with contextlib.suppress(TcschedError):
            while not worker.call(count_servers, *self._tracker, timeout=_TRACKER_SECONDS)[1]:
                if time.monotonic() >= give_up or self._closed.wait(1):
                    break
            else:
                if self._why_unusable(self._open(worker), describe_local(self.device)) is None:
                    return True
        worker.close()
        return False

    def _borrow(self) -> Worker:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._live or self._closed.is_set())
            if self._closed.is_set():
                raise Closed("the runner is closed.")
            if not self._idle:
                raise Failed(
                    f"every server with the key {self._tracker.key!r} is lost. The records so far are in the log, "
                    "and the same command resumes from them."
                )
            return self._idle.pop(0)

    def _give_back(self, worker: Worker | None) -> None:
        with self._changed:
            if worker is None:
                self._live -= 1
            else:
                self._idle.append(worker)
            self._changed.notify_all()


def _model(device: LocalDevice) -> tuple[str, bool]:
    return describe_local(device).name, device.is_mock
