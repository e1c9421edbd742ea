"""A child process that runs functions for us, and is replaced when it dies or hangs.

It needs only the standard library, and starts from inside a pack's zip file too.
"""

import contextlib
import multiprocessing
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import IO, Any, TypeVar

from tcsched._base.errors import Failed, TcschedError
from tcsched._base.locks import ForkSafeLock

Result = TypeVar("Result")

_OUTPUT_BYTES = 6000


class WorkerDied(Failed):
    """The process ended during a call. The arguments say how, and give the last line that it printed, if any."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class WorkerHung(Failed):
    """A call outlasted its limit, and the process was killed."""


class Closed(Exception):
    """The worker was closed by its owner. It is no TcschedError, since it says nothing about what the call ran."""


class Worker:
    """One thread at a time may call it, and any thread may close it.

    The process starts at the first call, and ends with its parent. A forked child of the parent starts its own.
    """

    def __init__(
        self,
        name: str = "the worker",
        environment: Mapping[str, str] | None = None,
        *,
        survives: type[BaseException] = TcschedError,
        detached: bool = True,
    ) -> None:
        """An error that it `survives` is raised again in the caller. Any other ends the process.

        A `detached` process gets none of the terminal's signals, and what it prints is kept for `output`.
        """
        self._name, self._environment, self._survives = name, environment, survives
        self._child: _Child | None = None
        self._lock, self._closed = ForkSafeLock(), False
        self._output = tempfile.TemporaryFile(buffering=0) if detached else None  # noqa: SIM115
        if self._output:
            weakref.finalize(self, self._output.close)  # only then is it sure that no other thread reads it

    @property
    def is_running(self) -> bool:
        """Whether the next call finds what earlier ones left in the process."""
        child = self._child
        return child is not None and child.parent == os.getpid() and child.process.poll() is None

    def call(self, function: Callable[..., Result], *args: Any, timeout: float | None) -> Result:
        """Run a module-level function there. It, its arguments and its result are pickled."""
        request = pickle.dumps((function, args))
        child = self._running_child()
        try:
            child.connection.send(self._survives)
            child.connection.send_bytes(request)
            if not child.connection.poll(timeout):
                raise WorkerHung(f"no answer within {timeout:.0f} s")
            reply = child.connection.recv_bytes()
        except (EOFError, OSError):
            cause = f"{self._name} {child.ending()}", *self.output().strip().splitlines()[-1:]
            self.replace()
            raise (Closed(": ".join(cause)) if self._closed else WorkerDied(*cause)) from None
        except BaseException:  # after a timeout or Ctrl-C, the next call must not get this one's reply
            self.replace()
            raise
        value, trace = pickle.loads(reply)
        if trace:
            raise value from Failed(f"in {self._name}:\n{trace}")
        return value

    def output(self) -> str:
        """The end of what a detached process printed during the last call."""
        if not self._output:
            return ""
        start = max(0, os.fstat(self._output.fileno()).st_size - _OUTPUT_BYTES)
        return os.pread(self._output.fileno(), _OUTPUT_BYTES, start).decode(errors="replace")

    def replace(self) -> None:
        """End the process, so that the next call gets a new one."""
        with self._lock:
            child, self._child = self._child, None
        if child and child.parent == os.getpid():
            child.kill()

    def close(self) -> None:
        self._closed = True
        self.replace()

    def _running_child(self) -> "_Child":
        if not self.is_running:
            self.replace()
        with self._lock:
            if self._closed:
                raise Closed(f"{self._name} is closed.")
            if self._output:
                self._output.seek(0)  # the process shares this position
                self._output.truncate()
            self._child = self._child or _Child(self._environment, self._output)
            return self._child


class Pool:
    """Lends each worker to one thread at a time. The last one returned is the first lent, as it is warm."""

    def __init__(self, width: int) -> None:
        self.members = [Worker() for _ in range(width)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for member in self.members:
            self._idle.put(member)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Worker]:
        member = self._idle.get()
        try:
            yield member
        finally:
            self._idle.put(member)

    def close(self) -> None:
        for member in self.members:
            member.close()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


class _Child:
    def __init__(self, environment: Mapping[str, str] | None, output: IO[bytes] | None) -> None:
        self.parent, self._detached = os.getpid(), output is not None
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program_calling(__name__, "serve"), str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=self._detached,  # Ctrl-C is for the parent, which then ends its workers
            )

    def ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        status = self.process.returncode or 0
        return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"

    def kill(self) -> None:
        if self._detached:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with whatever it started
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver may take long to go
            self.process.wait(10)


def program_calling(module: str, function: str) -> str:
    """Text for `python -c`. It imports what this process would, and unlike multiprocessing, not the user's script."""
    folders = list(map(os.path.abspath, sys.path))
    return f"import sys; sys.path[:] = {folders!a}; from {module} import {function}; {function}()"


def serve() -> None:
    """The child's side."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            survives, request = connection.recv(), connection.recv_bytes()
            connection.send_bytes(_answer(request, survives))
    os._exit(0)  # after a kernel's fault, TVM would abort as it frees its tensors


def _exit_with_parent(connection: Connection) -> None:
    """The connection ends when the parent does, even under `kill -9`, and even while a call here hangs."""
    watcher = select.poll()
    watcher.register(connection, select.POLLHUP)
    watcher.poll()
    os._exit(1)


def _answer(request: bytes, survives: type[BaseException]) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((function(*args), ""))
    except survives as error:
        return pickle.dumps((_picklable(error), traceback.format_exc()))
    except BaseException:  # noqa: BLE001 (the parent reports the last line)
        traceback.print_exc()
        os._exit(1)
    finally:
        sys.stdout.flush()


def _picklable(error: BaseException) -> BaseException:
    """Some errors hold native handles, or cannot be rebuilt from their arguments."""
    with contextlib.suppress(pickle.PickleError, TypeError, AttributeError, ValueError):
        if isinstance(error, Exception):
            return pickle.loads(pickle.dumps(error))
    return Failed(f"{type(error).__name__}: {error}")
