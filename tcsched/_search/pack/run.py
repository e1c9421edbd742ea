"""Running a pack: check and time its models, and then its candidates, best first, for as long as there is time."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, Refused, TcschedError
from tcsched._base.files import write_text
from tcsched._cuda.driver import why_driver_too_old
from tcsched._cuda.gpus import describe_local
from tcsched._search.log.append import create_log
from tcsched._search.log.merge import RECORDS_FILE
from tcsched._search.log.read import Log, open_log
from tcsched._search.log.record import ESTIMATED, MEASURED, config_key
from tcsched._search.pack.archive import Pack
from tcsched._search.pack.models.results import FAILED, OK, WRONG
from tcsched._search.pack.models.run import run_models
from tcsched._search.pack.schedule import Queue, Schedule
from tcsched._search.pack.vendor import read_vendor_times, time_vendors
from tcsched._search.tuner.measurer import Measurer, Trial
from tcsched._search.tuner.progress import Progress
from tcsched._search.tuner.runners import LocalRunner, Runner, gives_times, gpu_runner
from tcsched._search.tuner.tally import best_of, conclusive, failures_by_cause
from tcsched._workloads.records import Workload

VENDOR_FILE, SUMMARY_FILE = "vendor.jsonl", "summary.json"
SUMMARY_FORMAT = 1

_MODELS_END = 0.45  # the share of the time after which no step of a model starts, if there are kernels too
# The shares of the rest by which each phase must end: the first batches, the vendor's libraries, the other candidates.
_FIRST_ENDS, _VENDOR_ENDS, _SEARCH_ENDS = 0.5, 0.7, 0.88
_MOCK_DRIVER_MACS = 2**27  # the mock driver emulates every block


def run_pack(
    path: Path,
    out: Path,
    seconds: float | None,
    progress: Progress,
    make_runner: Callable[[], Runner] = gpu_runner,
    *,
    only: str | None = None,
) -> dict[str, Any]:
    """Records are appended as they come, and a second run into the same folder goes on where the first stopped.

    `only` is "models" or "kernels".
    """
    started = time.monotonic()
    if seconds is not None and not 0 < seconds < math.inf:
        raise Refused(f"--time must be a number of seconds above 0, not {seconds}.")
    pack, runner = Pack(path), make_runner()
    device, timed = runner.device, gives_times(runner)
    assert device is not None
    if device.capability != pack.gpu.capability:
        raise Refused(
            f"this pack is for {pack.gpu} ({pack.gpu.arch}), and the {device.name} is sm_{device.capability}. "
            f"Make one with `tcsched pack --gpu sm_{device.capability}`."
        )
    if too_old := why_driver_too_old(pack.cuda, device.driver_version):
        raise Refused(f"this pack cannot run here: {too_old}")
    gpu = describe_local(device) if timed else pack.gpu

    if only and not {"models": pack.models, "kernels": pack.trials}[only]:
        raise Refused(f"this pack holds no {only}. Leave --only out.")
    create_log(out / RECORDS_FILE)
    seconds = seconds or math.inf
    models_end = started + seconds * (_MODELS_END if pack.trials and not only else 1)
    models, notes = run_models(pack, out, device, -math.inf if only == "kernels" else models_end, progress)
    kernels_started = time.monotonic()

    def by(share: float) -> float:
        return kernels_started + share * (started + seconds - kernels_started)

    log = open_log(out / RECORDS_FILE)
    queues = [_resumed(pack, workload, log, gpu.name, timed) for workload in pack.trials]
    # Small workloads go first, since a run that is cut short then covers the most.
    wanted = [] if only == "models" else sorted(queues, key=lambda queue: queue.workload.macs)
    runnable = [queue for queue in wanted if timed or queue.workload.macs <= _MOCK_DRIVER_MACS]
    if not timed:
        notes.append(
            f"The {device.name} gives no times"
            + (", so the records hold the cost model's estimates." if wanted else ".")
        )
    if skipped := len(wanted) - len(runnable):
        notes.append(f"{skipped} workloads are too large for the mock driver, and were left out.")
    if wanted:
        progress.start(f"running {path.name} on the {device.name}", sum(len(queue.untried()) for queue in runnable))
    with Measurer(gpu, pack, runner, log.path, progress.advance) as measurer:
        schedule = Schedule(measurer, runnable)
        schedule.start_each(by(_FIRST_ENDS))
        if timed:
            workloads = [queue.workload for queue in runnable]
            if isinstance(runner, LocalRunner):
                runner.release_gpu()
            notes += time_vendors(workloads, gpu.name, out / VENDOR_FILE, by(_VENDOR_ENDS))
            schedule.share_time(by(_SEARCH_ENDS))
            schedule.time_finalists(by(1))
        schedule.share_time(by(1))
    vendor = read_vendor_times(out / VENDOR_FILE, gpu.name)
    summary = {
        "format": SUMMARY_FORMAT,
        "gpu": gpu.name,
        "device": device.name,
        "origin": MEASURED if timed else ESTIMATED,
        "log": str(log.path),
        "trials": len(measurer.records),
        "failures": failures_by_cause([record for queue in queues for record in queue.records]),
        "elapsed_seconds": round(time.monotonic() - started, 1),
        "notes": notes,
        "workloads": [_row(queue, pack.counts[queue.workload], vendor.get(str(queue.workload))) for queue in queues],
        "models": models,
    }
    try:
        write_text(out / SUMMARY_FILE, json.dumps(summary, indent=2) + "\n")
    except TcschedError as error:
        raise Failed(f"{error} The records are safe.") from None
    return summary


def exit_status(summary: dict[str, Any]) -> int:
    """1 if nothing passed, if a model is wrong or failed, or if none of a workload's tried candidates passed."""
    tried = [row for row in summary["workloads"] if row["trials"]]
    statuses = {row["status"] for row in summary["models"]}
    any_failed = statuses & {WRONG, FAILED} or not all(row["config"] for row in tried)
    return 0 if (tried or OK in statuses) and not any_failed else 1


def _resumed(pack: Pack, workload: Workload, log: Log, gpu: str, timed: bool) -> Queue:
    trials: dict[object, Trial] = {config_key(trial.config): trial for trial in pack.trials[workload]}
    records = [
        record
        for record in log.records_of(workload)
        if config_key(record.config) in trials
        and (record.gpu_name, record.origin) == (gpu, MEASURED if timed else ESTIMATED)
        and record.template_version == pack.template_versions[record.config["template"]]
    ]
    return Queue(workload, trials, conclusive(records))


def _row(queue: Queue, count: int, vendor: dict[str, Any] | None) -> dict[str, Any]:
    best = best_of(queue.records)
    return {
        "workload": str(queue.workload),
        "count": count,
        "trials": len(queue.trials) - len(queue.untried()),
        "untried": len(queue.untried()),
        "failures": failures_by_cause(queue.records),
        "config": best.config if best else None,
        "seconds": best.seconds if best else None,
        "vendor": vendor and {key: vendor.get(key) for key in ("library", "seconds", "product_seconds")},
    }
