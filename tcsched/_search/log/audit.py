"""Looking through a whole log: its workloads, and the records that can no longer be used."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import GPUS, Gpu, is_named, resolve_gpu, stored_gpu
from tcsched._search.log.evidence import Entry, checked_config, same_arch
from tcsched._search.log.read import BadLine, Log, LogPath, open_log, workload_of
from tcsched._search.log.record import Record
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import as_workload


class Series(NamedTuple):
    """The records of one workload on one GPU, in the log's order."""

    workload: Workload
    gpu: Gpu
    records: list[Record]


def gpu_of(record: Record) -> Gpu:
    if not record.arch.startswith("sm"):
        raise Refused(f"its arch is {record.arch!r}, not one such as sm_80.")
    return stored_gpu(record.gpu, record.arch)


def gpu_for_log(gpu: Any, log: "LogPath | None") -> Gpu:
    """`resolve_gpu`, which also knows the names that only the log's records give an arch."""
    try:
        return resolve_gpu(gpu)
    except Refused:
        is_name = isinstance(gpu, str) and isinstance(log, str | os.PathLike) and Path(log).expanduser().is_file()
        for record in open_log(log).records if is_name and log else ():
            if is_named(record.gpu, gpu):
                return gpu_of(record)
        raise


def series_of(log: Log) -> list[Series]:
    """Records whose workload or arch this tcsched does not know are left out; `problems_of` names them."""
    groups = defaultdict(list)
    for record in log.records:
        groups[workload_of(record), record.gpu_name, record.arch].append(record)
    series = []
    for (workload, *_), records in groups.items():
        with contextlib.suppress(Refused):
            if workload is not None:
                series.append(Series(workload, gpu_of(records[0]), records))
    return series


def problems_of(log: Log) -> tuple[list[BadLine], int]:
    """The lines that can never be used, and the number of records that were made on an older template."""
    problems, older = list(log.bad_lines), 0
    for record in log.records:
        try:
            checked = checked_config(record, as_workload(record.workload), gpu_of(record))
        except Refused as error:
            checked = str(error)
        if record.gpu in GPUS and not same_arch(GPUS[record.gpu].arch, record.arch):
            checked = f"its arch is {record.arch}, and {record.gpu} is {GPUS[record.gpu].arch}."
        if isinstance(checked, str):
            problems.append(BadLine(record.line, checked))
        else:
            older += Entry(log, record).is_of_older_template
    return sorted(problems), older
