"""Showing a run's progress on standard error: a bar on a terminal, and a line for each trial elsewhere."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tcsched._base.text import microseconds, printable
from tcsched._kernels.configs.complete import describe
from tcsched._search.log.record import OK, Record


class Progress:
    """This one shows nothing."""

    def start(self, what: str, trials: int | None) -> None: ...

    def advance(self, record: Record) -> None: ...

    def note(self, text: str) -> None: ...


class Lines(Progress):
    def __init__(self) -> None:
        self._done, self._total = 0, 0

    def start(self, what: str, trials: int | None) -> None:
        self._total = trials or 0
        self.note(what)

    def note(self, text: str) -> None:
        print(f"tcsched: {printable(text)}", file=sys.stderr, flush=True)

    def advance(self, record: Record) -> None:
        self._done += 1
        # Finalists come after the counted trials.
        position = f"{self._done}/{self._total}" if self._done <= self._total else str(self._done)
        print(f"[{position}] {record.workload}  {_result(record)}", file=sys.stderr, flush=True)


class _Bar(Progress):
    def __init__(self, bar: Any) -> None:
        self._bar, self._task = bar, None

    def start(self, what: str, trials: int | None) -> None:
        self.note(what)
        self._task = self._bar.add_task("", total=trials)

    def note(self, text: str) -> None:
        self._bar.console.print(f"tcsched: {printable(text)}", markup=False, highlight=False)

    def advance(self, record: Record) -> None:
        self._bar.update(self._task, advance=1, description=_result(record)[:48])


@contextlib.contextmanager
def shown_progress(wanted: bool) -> Iterator[Progress]:
    if not (wanted and sys.stderr.isatty()):
        yield Lines() if wanted else Progress()
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
        yield _Bar(bar)


def _result(record: Record) -> str:
    if record.status == OK:
        return f"{describe(record.config)}  {microseconds(record.seconds)} {record.origin}"
    return f"{describe(record.config)}  {record.status}: {printable(' '.join((record.detail or '').split()))}"
