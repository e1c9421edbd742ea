"""Joining logs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tcsched._search.log.append import append_records, create_log
from tcsched._search.log.read import open_log, workload_of
from tcsched._search.log.record import Record, config_key

RECORDS_FILE = "records.jsonl"  # in the folder that a pack writes


class Merged(NamedTuple):
    added: int
    duplicates: int
    bad_lines: int


def merge_logs(sources: Sequence[Path], target: Path) -> Merged:
    """Append to `target` the records that it lacks, so merging twice adds nothing. No source is changed."""
    logs = [open_log(source) for source in sources]
    seen = set(map(_identity, open_log(target).records)) if target.exists() else set()
    create_log(target)
    fresh = []
    for record in (record for log in logs for record in log.records):
        if (identity := _identity(record)) not in seen:
            seen.add(identity)
            fresh.append(record)
    append_records(target, fresh)
    total = sum(len(log.records) for log in logs)
    return Merged(len(fresh), total - len(fresh), sum(len(log.bad_lines) for log in logs))


def _identity(record: Record) -> tuple[object, ...]:
    rest = record._replace(workload="", config={}, versions=None, line=0)
    return workload_of(record) or record.workload, config_key(record.config), *map(repr, rest)
