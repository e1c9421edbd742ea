"""Calls in a child process, with a time limit. However one ends, the caller gets an Outcome."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tcsched._base.errors import TcschedError
from tcsched._base.worker import Worker, WorkerDied, WorkerHung
from tcsched._cuda.driver import CudaError
from tcsched._tools.doctor.system import loaded_libraries

PASSED, MISMATCH, ERROR, CUDA_ERROR, CRASH, TIMEOUT = "passed", "mismatch", "error", "cuda_error", "crash", "timeout"

_START_SECONDS = 60
_STACK_SECONDS = 1  # for a child that is out of time to print where it is
_PR_SET_PDEATHSIG = 1


class Mismatch(TcschedError):
    """The code ran to its end, and its output is wrong."""


@dataclass(frozen=True)
class Outcome:
    kind: str
    value: Any = None
    error: str | None = None
    error_type: str | None = None  # of an error of our own, whose message gives the way out if there is one
    output: str = ""  # the end of what the child printed, with its stack
    seconds: float = 0
    libraries: list[dict[str, Any]] = field(default_factory=list)


def new_child(folder: Path) -> contextlib.closing[Worker]:
    """It starts with an empty cache, so that the compiler really runs, and leaves files only in `folder`.

    PyTorch is not hidden from it: the CUDA libraries that it loads are part of what a user's program meets.
    """
    environment = {**os.environ, "TCSCHED_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder)}
    return contextlib.closing(Worker("its process", environment))


def attempt(child: Worker, function: Callable[..., Any], *args: Any, seconds: float) -> Outcome:
    """After a call that failed, the next one gets a new process."""
    start = time.monotonic()
    try:
        if not child.is_running:
            child.call(_set_up, timeout=_START_SECONDS)
        fields = child.call(_call, function, args, seconds, timeout=seconds + _STACK_SECONDS)
    except WorkerHung:
        fields = {"kind": TIMEOUT, "error": f"it had not finished after {seconds:g} s, and was killed"}
    except WorkerDied as death:
        fields = {"kind": CRASH, "error": death.args[0]}  # without its last line, which is the end of a stack
    if fields["kind"] != PASSED:
        child.replace()
    return Outcome(**fields, output=child.output(), seconds=time.monotonic() - start)


def _set_up() -> None:
    # A worker ends with its parent by a Python thread, which a hang that holds the GIL would stop.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    faulthandler.enable()


def _call(function: Callable[..., Any], args: tuple[Any, ...], seconds: float) -> dict[str, Any]:
    faulthandler.dump_traceback_later(seconds)
    try:
        fields = {"kind": PASSED, "value": function(*args)}
    except Exception as error:  # noqa: BLE001 (whatever a broken installation raises is the finding)
        traceback.print_exc()
        kind = MISMATCH if isinstance(error, Mismatch) else CUDA_ERROR if isinstance(error, CudaError) else ERROR
        if isinstance(error, TcschedError):
            fields = {"kind": kind, "error": str(error).strip(), "error_type": type(error).__name__}
        else:
            fields = {"kind": kind, "error": f"{type(error).__name__}: {error}".strip()}
    faulthandler.cancel_dump_traceback_later()
    return {**fields, "libraries": loaded_libraries()}
