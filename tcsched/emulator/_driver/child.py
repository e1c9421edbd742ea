"""Calling Python functions in a child process that is on the mock driver."""

import collections
import functools
import multiprocessing.spawn
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tcsched._base.locks import ForkSafeLock
from tcsched._base.worker import Worker
from tcsched._tvm.without_pytorch import hide_pytorch
from tcsched.emulator._driver.environment import mock_driver_environment

Result = TypeVar("Result")


class MockProcess:
    """A worker on the mock driver that threads may share. It prints to the terminal, and has no time limit."""

    def __init__(self, gpu: Any = None, environment: Mapping[str, str] | None = None) -> None:
        environment = environment or mock_driver_environment(gpu)
        self._worker = Worker("the process on the mock driver", environment, survives=BaseException, detached=False)
        self._deferred: collections.deque[Callable[[], object]] = collections.deque()
        self.lock = ForkSafeLock()

    @property
    def is_running(self) -> bool:
        return self._worker.is_running

    def call(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """What the function raises is raised here. It may be one of the script that is running."""
        call = functools.partial(self._worker.call, timeout=None)
        with self.lock:
            if not self.is_running:
                call(_set_up)
            if function.__module__ == "__main__":
                call(multiprocessing.spawn.prepare, _main_module())
            while self._deferred:
                call(self._deferred.popleft())
            return call(functools.partial(function, *args, **kwargs))

    def call_later(self, function: Callable[..., object], /, *args: Any) -> None:
        """Before the next call, which may be to a new process. A finalizer may use this at any moment."""
        self._deferred.append(functools.partial(function, *args))

    def stop(self) -> None:
        with self.lock:
            self._worker.replace()


def call_on_mock_driver(gpu: Any, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """`function(*args, **kwargs)` in a new process whose GPU is `gpu`."""
    return call_in_environment(mock_driver_environment(gpu), function, *args, **kwargs)


def call_in_environment(
    environment: Mapping[str, str], function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """The same, for a `mock_driver_environment` with options."""
    process = MockProcess(environment=environment)
    try:
        return process.call(function, *args, **kwargs)
    finally:
        process.stop()


def _set_up() -> None:
    # TVM imports PyTorch if it can, and a CUDA build of that would load the real libcudart ahead of the mock one.
    hide_pytorch()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report


def _main_module() -> dict[str, Any]:
    """What the child needs to import the script that is running."""
    sys.modules.setdefault("__mp_main__", sys.modules["__main__"])
    main = multiprocessing.spawn.get_preparation_data("mock driver")
    return {key: main[key] for key in main if key.startswith("init_main")}
