"""Calling a Python function in a child process that is on the mock driver."""

import multiprocessing.spawn
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tcsched._errors import Failed
from tcsched.emulator._driver.environment import mock_driver_environment, program_calling

Result = TypeVar("Result")


def call_on_mock_driver(gpu: Any, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """`function(*args, **kwargs)` in a new process whose GPU is `gpu`. All three, and the result, are pickled."""
    return call_in_environment(mock_driver_environment(gpu), function, *args, **kwargs)


def call_in_environment(
    environment: Mapping[str, str], function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """The same, for a `mock_driver_environment` with options. What the function raises is raised here."""
    setup: dict[str, Any] = {}
    if function.__module__ == "__main__":
        main = multiprocessing.spawn.get_preparation_data("mock driver")
        setup.update((key, main[key]) for key in main if key.startswith("init_main"))
        sys.modules.setdefault("__mp_main__", sys.modules["__main__"])
    with tempfile.TemporaryDirectory(prefix="tcsched-") as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        with request.open("wb") as file:
            pickle.dump(setup, file)
            pickle.dump((function, args, kwargs), file)
        program = program_calling(__name__, "serve")
        status = subprocess.run([sys.executable, "-c", program, request, reply], env=environment).returncode
        if status or not reply.exists():
            raise Failed(f"the process on the mock driver ended early, with status {status}.")
        value, trace = pickle.loads(reply.read_bytes())
    if trace:
        raise value from Failed(f"in the process on the mock driver:\n{trace}")
    return value


def serve() -> None:
    # TVM imports PyTorch if it can, and a CUDA build of that would load the real libcudart ahead of the mock one.
    sys.modules["torch"] = None  # type: ignore[assignment]
    request, reply = map(Path, sys.argv[1:])
    with request.open("rb") as file:
        multiprocessing.spawn.prepare(pickle.load(file))
        function, args, kwargs = pickle.load(file)
    try:
        outcome = function(*args, **kwargs), ""
    except Exception as error:  # noqa: BLE001 (it is raised again in the parent)
        outcome = _portable(error), traceback.format_exc()
    reply.write_bytes(pickle.dumps(outcome))


def _portable(error: Exception) -> Exception:
    """Some errors hold native handles, or cannot be rebuilt from their arguments."""
    try:
        return pickle.loads(pickle.dumps(error))
    except (pickle.PickleError, TypeError, AttributeError, ValueError):
        return Failed(f"{type(error).__name__}: {error}")
