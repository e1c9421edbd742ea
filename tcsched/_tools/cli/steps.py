"""Showing a long job's steps on standard error: one changing line on a terminal, and an occasional line elsewhere."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tcsched._base.steps import logger
from tcsched._tools.cli.common import echo

_FIRST_LINE_SECONDS, _LINE_SECONDS = 2, 5


class _Listener(logging.Handler):
    def __init__(self, show: Callable[[str], object]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextlib.contextmanager
def shown_steps(first: str) -> Iterator[None]:
    with (_changing_line if sys.stderr.isatty() else _lines)(first) as show:
        listener, level, propagate = _Listener(show), logger.level, logger.propagate
        logger.addHandler(listener)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False  # some libraries give the root logger a handler
        try:
            yield
        finally:
            logger.removeHandler(listener)
            logger.setLevel(level)
            logger.propagate = propagate


@contextlib.contextmanager
def _changing_line(first: str) -> Iterator[Callable[[str], object]]:
    from rich import console, progress

    columns = progress.SpinnerColumn(), progress.TimeElapsedColumn(), progress.TextColumn("{task.description}")
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as line:
        task = line.add_task(first, total=None)
        yield lambda step: line.update(task, description=step)


@contextlib.contextmanager
def _lines(first: str) -> Iterator[Callable[[str], object]]:
    """A quick job prints nothing."""
    steps, done, start = [first], threading.Event(), time.monotonic()

    def report() -> None:
        wait = _FIRST_LINE_SECONDS
        while not done.wait(wait):
            echo(f"[{time.monotonic() - start:3.0f} s] {steps[-1]}", err=True)
            wait = _LINE_SECONDS

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield steps.append
    finally:
        done.set()
        thread.join()
