"""One run of the tuner, from its tasks to its report."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, IllegalWorkload, Refused
from tcsched._base.text import counts_text
from tcsched._cuda.driver import DEFAULT_CUDA, NoGpu, why_driver_too_old
from tcsched._cuda.gpus import Gpu, describe_local
from tcsched._kernels.configs.space_files import Space
from tcsched._search.log.append import create_log
from tcsched._search.log.read import Log, open_log, read_log
from tcsched._search.log.record import ESTIMATED, MEASURED, OK
from tcsched._search.strategy.choice import choose
from tcsched._search.tuner.compiler import Compiler
from tcsched._search.tuner.loop import Budget, run_loop
from tcsched._search.tuner.measurer import Builder, Measurer
from tcsched._search.tuner.progress import Progress
from tcsched._search.tuner.runners import Runner, emulator_runner, gives_times, gpu_runner
from tcsched._search.tuner.tally import failures_by_cause
from tcsched._search.tuner.task import Task
from tcsched._workloads.records import Workload

Group = Sequence[tuple[Workload, int]]  # one target's workloads, each with the number of times that it occurs


class TuningFailed(Failed):
    """Some workload has no config that passed. The report says what was tried."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


def local_runner(gpu: Gpu, *, must_measure: bool, cuda: int = DEFAULT_CUDA) -> tuple[Runner, str | None]:
    """This machine's GPU if it can run what `cuda` builds for `gpu`, and otherwise the emulator, with the reason."""
    try:
        runner = gpu_runner()
    except NoGpu as error:
        reason = str(error)
    else:
        device = runner.device
        assert device is not None
        if too_old := why_driver_too_old(cuda, device.driver_version):
            reason = too_old
        elif device.is_mock:
            reason = f"the {device.name} gives no times."
        elif device.capability != gpu.capability:
            reason = f"this machine's {device.name} is sm_{device.capability}, and {gpu} is {gpu.arch}."
        else:
            return runner, None
    if must_measure:
        raise Refused(f"cannot measure: {reason} Use --rpc or `tcsched pack` for a GPU elsewhere, or drop --measure.")
    return emulator_runner(), reason


def run_session(
    groups: Sequence[Group],
    gpu: Gpu,
    log: Path,
    runner: Runner,
    budget: Budget,
    *,
    spaces: Sequence[Space] | None = None,
    template: str | None = None,
    progress: Progress | None = None,
    make_builder: Callable[[Gpu], Builder] = Compiler,
) -> dict[str, Any]:
    """Tune, and report. It closes `runner`. Raises TuningFailed if a workload is left with no config that passed."""
    started, timed, progress = time.monotonic(), gives_times(runner), progress or Progress()
    # Times are logged under the name of the GPU that gave them, which need not be the one that was asked for.
    tuned_gpu = describe_local(runner.device) if timed and runner.device else gpu
    builder = make_builder(tuned_gpu)
    with Measurer(tuned_gpu, builder, runner, log, progress.advance) as measurer:
        known = open_log(log) if log.exists() else Log(log, [], [])
        task_groups = [[Task(*pair, tuned_gpu, spaces, known, timed=timed) for pair in group] for group in groups]
        tasks = [task for group in task_groups for task in group]
        create_log(log)
        device = runner.device.name if runner.device else "emulator"
        doing = f"measuring on the {device}" if timed else f"estimating for {gpu}, checking on the {device}"
        progress.start(doing, _trials_ahead(task_groups, budget.trials_each(timed)))
        run_loop(measurer, task_groups, budget, started)
    written = read_log(log)
    report = {
        "gpu": tuned_gpu.name,
        "log": str(log),
        "origin": MEASURED if timed else ESTIMATED,
        "device": device,
        "cuda": builder.cuda,
        "trials": len(measurer.records),
        "failures": failures_by_cause(measurer.records),
        "elapsed_seconds": round(time.monotonic() - started, 1),
        "workloads": [_task_report(task, written, template) for task in tasks],
    }
    if without_config := [task for task in tasks if task.best is None]:
        raise TuningFailed(_why_no_config(without_config, len(tasks)), report)
    return report


def _trials_ahead(groups: Sequence[Sequence[Task]], each: float) -> int | None:
    if each == math.inf:
        return None
    ahead = 0
    for group in groups:
        allowed = int(each) * len(group) - sum(task.tried for task in group)
        ahead += max(0, min(allowed, sum(task.remaining for task in group)))
    return ahead


def _task_report(task: Task, log: Log, template: str | None) -> dict[str, Any]:
    """Its config is the one that a build from this log will use, or with `template`, a build under that template."""
    try:
        choice = choose(task.workload, task.gpu, log, template=template) if task.best else None
    except IllegalWorkload:  # the space was of a barred template
        choice = None
    return {
        "workload": str(task.workload),
        "count": task.count,
        "trials": task.tried,
        "untried": task.remaining,
        "failures": failures_by_cause(task.records),
        **{key: choice and getattr(choice, key) for key in ("implementation", "config", "origin", "seconds", "reason")},
    }


def _why_no_config(without_config: Sequence[Task], total: int) -> str:
    failures = [record for task in without_config for record in task.records if record.status != OK]
    which = str(without_config[0].workload) + (
        f" and {len(without_config) - 1} more of {total}" if len(without_config) > 1 else ""
    )
    if not failures:
        return f"the time ran out before any trial of {which}. Run the command again to go on, or raise --time."
    causes = counts_text(failures_by_cause(failures))
    way_out = "Raise --trials to go on." if any(task.remaining for task in without_config) else "The space is used up."
    return f"no config passed for {which}. Failures by cause: {causes}. {way_out} The first: {failures[0].detail}"
