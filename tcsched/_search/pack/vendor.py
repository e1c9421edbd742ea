"""Timing cuBLAS and cuDNN beside a pack's kernels, where PyTorch is there."""

import contextlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tcsched._base.errors import TcschedError
from tcsched._base.worker import Worker
from tcsched._cuda.gpus import table_name
from tcsched._runtime.torch_calls import why_no_vendor
from tcsched._runtime.vendor import time_vendor, why_no_torch
from tcsched._search.log.append import append_lines
from tcsched._search.log.record import MEASURED, now
from tcsched._search.tuner.runners import START_SECONDS, start_worker
from tcsched._search.tuner.trial import open_gpu
from tcsched._workloads.records import Workload

VENDOR_FORMAT = 1
_VENDOR_SECONDS = 90.0  # the first call also loads the libraries


def read_vendor_times(path: Path, gpu: str) -> dict[str, dict[str, Any]]:
    """What earlier runs wrote for this GPU, by spec."""
    rows = {}
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a torn line is only timed again
            row = json.loads(line)
            if (row["format"], table_name(row["gpu"])) == (VENDOR_FORMAT, gpu):
                rows[row["workload"]] = row
    return rows


def time_vendors(workloads: Iterable[Workload], gpu: str, path: Path, deadline: float) -> list[str]:
    """Append a line to `path` for each workload that it lacks, until `deadline`. Returns notes on what was left out."""
    done = read_vendor_times(path, gpu)
    waiting = [workload for workload in workloads if str(workload) not in done and not why_no_vendor(workload)]
    if not waiting:
        return []
    notes = []
    # PyTorch has a process of its own, so that neither its faults nor its memory touch our kernels.
    # The caller has let go of the GPU, which in exclusive-process mode would otherwise not open.
    with contextlib.closing(Worker()) as worker:
        try:
            reason = worker.call(why_no_torch, timeout=START_SECONDS)
        except TcschedError as error:
            reason = f"PyTorch did not start ({error})"
        if reason:
            return [f"cuBLAS and cuDNN were not timed: {reason}."]
        for index, workload in enumerate(waiting):
            if time.monotonic() >= deadline:
                notes.append(f"The time ran out before cuBLAS or cuDNN was timed on {len(waiting) - index} workloads.")
                break
            try:
                if index == 0 or not worker.is_running:
                    start_worker(worker, open_gpu)
                row = worker.call(_vendor_row, workload, gpu, timeout=_VENDOR_SECONDS)
            except TcschedError as error:
                notes.append(f"PyTorch was not timed on {workload}: {error}")
                worker.replace()
            else:
                append_lines(path, [json.dumps(row)])
    return notes


def _vendor_row(workload: Workload, gpu: str) -> dict[str, Any]:
    vendor = time_vendor(workload)
    assert vendor is not None
    return {
        "format": VENDOR_FORMAT,
        "workload": str(workload),
        "gpu": gpu,
        "origin": MEASURED,
        "library": vendor.library,
        "seconds": vendor.timing.seconds,
        "spread": vendor.timing.spread,
        "product_seconds": vendor.gemm_timing.seconds,
        "date": now(),
        "versions": {"torch": vendor.torch_version},
    }
