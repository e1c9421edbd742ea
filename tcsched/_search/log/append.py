"""Appending to a log, so that no finished record is lost. It runs inside a pack too, so it uses no library."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tcsched._base.errors import Failed, Refused
from tcsched._base.text import encoding_of
from tcsched._search.log.record import Record


def create_log(path: Path) -> None:
    """Make sure that `path` can be appended to, before any work is spent on it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path) as descriptor:
            encoding = encoding_of(os.pread(descriptor, 4, 0)).upper()
    except OSError as error:
        raise Refused(f"cannot write the log {path}: {error.strerror}.") from None
    if not encoding.startswith("UTF-8"):
        raise Refused(f"the log {path} is {encoding}, and records are added in UTF-8. Merge it into a new log first.")


def append_records(path: Path, records: Iterable[Record]) -> None:
    append_lines(path, [record.to_line() for record in records])


def append_lines(path: Path, lines: list[str]) -> None:
    """When this returns, the lines are on the disk. If they do not fit, the file is as it was."""
    if not lines:
        return
    try:
        with _locked(path) as descriptor:
            size = os.fstat(descriptor).st_size
            torn = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
            _write_or_undo(descriptor, (("\n" if torn else "") + "\n".join(lines) + "\n").encode(), size)
    except OSError as error:
        unwritten = f" This one was not written:\n{lines[0]}" if len(lines) == 1 else ""
        raise Failed(f"cannot append to {path}: {error.strerror}. Its earlier records are safe.{unwritten}") from None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    # The lock is on the log itself and dies with its holder, so a killed tuner leaves nothing to clear away.
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def _write_or_undo(descriptor: int, data: bytes, size_before: int) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
        os.fsync(descriptor)
    except OSError:
        with contextlib.suppress(OSError):  # the torn line that would stay is harmless
            os.ftruncate(descriptor, size_before)
        raise
