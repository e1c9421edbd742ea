"""Ending a command on a signal, by unwinding it, so that its temporary files are removed."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def interrupting() -> Iterator[list[int]]:
    """Each of these signals raises KeyboardInterrupt, and joins the list, since native code may rename the error.

    One that is ignored, as SIGHUP is under nohup, or that the caller handles, stays so.
    """
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        for number in _ENDING if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield received
