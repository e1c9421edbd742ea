"""Reading logs. A line that is no record is skipped with a warning, and the others are used."""

import contextlib
import fcntl
import functools
import gc
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tcsched._base.errors import Refused, TcschedWarning
from tcsched._base.text import decode, read_at_most
from tcsched._search.log.record import BadRecord, NewerFormat, Record, record_from_json
from tcsched._workloads.keys import read_integer
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import OPERATORS, as_workload

SHIPPED_LOGS = Path(__file__).parents[2] / "_shipped" / "tuning_logs"

LogPath: TypeAlias = "str | os.PathLike[str]"

_COMMENT_MARKS = ("#", "//")
MAX_LOG_BYTES = 2**31  # about five million records
_MOST_LINES_NAMED = 5
_DECODER = json.JSONDecoder()  # the standard one, since a pack reads logs too


class BadLine(NamedTuple):
    line: int
    reason: str


@dataclass(frozen=True, eq=False)
class Log:
    path: Path
    records: list[Record] = field(repr=False)
    bad_lines: list[BadLine] = field(repr=False)

    def records_of(self, workload: Workload) -> list[Record]:
        """In the order in which they were written, however each spells the spec."""
        alike = self._by_extents.get(_extents(str(workload)), [])
        spellings = {record.workload: record for record in alike}
        matching = {spec for spec, record in spellings.items() if workload_of(record) == workload}
        return [record for record in alike if record.workload in matching]

    @functools.cached_property
    def _by_extents(self) -> dict[tuple[int, ...], list[Record]]:
        # Parsing every spec would take longer than reading the file, so only those with the right numbers are parsed.
        index = defaultdict(list)
        extents = functools.cache(_extents)
        with _no_garbage_collection():
            for record in self.records:
                index[extents(record.workload)].append(record)
        return index


def workload_of(record: Record) -> Workload | None:
    """None if this tcsched cannot read the spec, as when a later one has added an operator."""
    try:
        return as_workload(record.workload)
    except Refused:
        return None


def open_log(path: LogPath) -> Log:
    """The log as it stands now. It is read again, and warned about again, only when the file has changed."""
    if not isinstance(path, str | os.PathLike):
        raise Refused(f"a log is named by its path, not by {path!r:.60}.")
    file = Path(path).expanduser()
    try:
        status = file.stat()
        return _open_version(file, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise _unreadable(file, error) from None


def shipped_logs() -> list[Log]:
    return [open_log(path) for path in sorted(SHIPPED_LOGS.glob("*.jsonl"))]


def read_log(path: Path) -> Log:
    """Read the file afresh, and leave its bad lines to the caller."""
    try:
        text = _read_text(path)
    except OSError as error:
        raise _unreadable(path, error) from None
    records, bad_lines = [], []
    only_torn_lines = True
    with _no_garbage_collection():
        for number, line in _numbered_lines(text):
            try:
                records.append(record_from_json(_decoded(line), number))
            except BadRecord as error:
                bad_lines.append(BadLine(number, str(error)))
                only_torn_lines = only_torn_lines and _may_start_a_record(line)
            except NewerFormat as error:
                raise NewerFormat(f"{path}, line {number}: {error}") from None
    if not records and not only_torn_lines:
        line_number, reason = bad_lines[0]
        raise Refused(f"{path} is not a tuning log, which has one record on each line. Line {line_number}: {reason}.")
    return Log(path, records, bad_lines)


@functools.lru_cache(maxsize=16)
def _open_version(path: Path, version: tuple[int, ...]) -> Log:
    log = read_log(path)
    if log.bad_lines:
        named = "; ".join(f"line {line}: {reason}" for line, reason in log.bad_lines[:_MOST_LINES_NAMED])
        more = len(log.bad_lines) - _MOST_LINES_NAMED
        rest = f"; and {more} more, which `tcsched log check` lists" if more > 0 else ""
        warnings.warn(f"{path}: skipped {named}{rest}.", TcschedWarning, stacklevel=3)
    return log


def _unreadable(path: Path, error: OSError) -> Refused:
    if isinstance(error, FileNotFoundError):
        return Refused(f"there is no log at {path}. Check the name, or write one with `tcsched tune`.")
    return Refused(f"cannot read the log {path}: {error.strerror}.")


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # without locks, the worst is a warning about a line being written
            fcntl.flock(file, fcntl.LOCK_SH)
        raw = read_at_most(file, MAX_LOG_BYTES)
    return decode(raw)


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip("\0\x1a").strip()  # a power cut can leave zeros
        if line and not line.startswith(_COMMENT_MARKS):
            yield number, line


def _decoded(line: str) -> object:
    """A comma or a comment may follow the value."""
    try:
        value, end = _DECODER.raw_decode(line)
    except (ValueError, RecursionError):
        raise BadRecord("it is cut short" if _may_start_a_record(line) else "it is not JSON") from None
    if (rest := line[end:].lstrip(", \t")) and not rest.startswith(_COMMENT_MARKS):
        raise BadRecord("something follows its JSON value")
    return value


def _may_start_a_record(line: str) -> bool:
    start = '{"format":'
    return start.startswith(line[: len(start)])


def _extents(spec: str) -> tuple[int, ...]:
    text = spec.lower()
    op = text.partition(":")[0].strip()
    return tuple(sorted(map(int, _extent_pattern(op).findall(text)))) if op in OPERATORS else ()


@functools.cache
def _extent_pattern(op: str) -> re.Pattern[str]:
    """Finds the integers that an operator requires, which therefore appear in every spelling of a spec."""
    keys = [key for key, read in OPERATORS[op].required.items() if read is read_integer]
    return re.compile(rf"[:,;\s](?:{'|'.join(keys)})\s*=\s*\+?([0-9]{{1,30}})")


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Records hold no cycles, and searching them for some would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
