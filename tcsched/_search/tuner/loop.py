"""Spending a budget of trials and time on a list of tasks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tcsched._search.log.read import read_log
from tcsched._search.tuner.measurer import Measurer, Trial
from tcsched._search.tuner.tally import FINAL_ROUNDS, finalists
from tcsched._search.tuner.task import Task, history_of

MEASURED_TRIALS, ESTIMATED_TRIALS = 32, 3
_BATCH = 8  # the search learns between batches
_FIRST_BATCH = 4  # small, so that every workload soon has a record
_GUARANTEED_SHARE = 0.25  # of the trials, for a workload however little time it takes
_SEARCH_SHARE_OF_TIME = 0.9  # the rest is for the finalists


@dataclass(frozen=True)
class Budget:
    trials: int | None = None  # for each workload; within one group, on average
    seconds: float | None = None
    seed: int = 0

    def trials_each(self, timed: bool) -> float:
        if self.trials is not None:
            return self.trials
        if not timed:
            return ESTIMATED_TRIALS
        return MEASURED_TRIALS if self.seconds is None else math.inf


def run_loop(measurer: Measurer, groups: Sequence[Sequence[Task]], budget: Budget, started: float) -> None:
    """A group is one model's tasks, which share their trials. `started` is a `time.monotonic()`."""
    tasks = [task for group in groups for task in group]
    seconds = math.inf if budget.seconds is None else budget.seconds
    if measurer.gives_times:
        _search(measurer, groups, budget, started + _SEARCH_SHARE_OF_TIME * seconds)
        for _ in range(FINAL_ROUNDS):
            for task in sorted(tasks, key=lambda task: -task.total_seconds):
                again = [task.trial(record.config, final=True) for record in finalists(task.records)]
                _run(measurer, [task], again, started + seconds)
    else:
        _estimate(measurer, tasks, budget, started + seconds)


def _run(measurer: Measurer, tasks: Sequence[Task], trials: Sequence[Trial], deadline: float) -> int:
    task_of = {task.workload: task for task in tasks}
    results = measurer.run(trials, deadline)
    for trial, record in results:
        task_of[trial.workload].tell(record)
    return len(results)


def _estimate(measurer: Measurer, tasks: Sequence[Task], budget: Budget, deadline: float) -> None:
    """With no times to learn from, the cost model's order stands, and each workload gets the same number."""
    trials = int(budget.trials_each(timed=False))
    if budget.seconds is not None:
        _run(measurer, tasks, [trial for task in tasks for trial in task.best_estimated(1 - task.tried)], deadline)
    _run(measurer, tasks, [trial for task in tasks for trial in task.best_estimated(trials - task.tried)], deadline)
    while budget.trials is None:
        without_config = [task for task in tasks if task.best is None and task.tried < MEASURED_TRIALS]
        more = [trial for task in without_config for trial in task.best_estimated(trials)]
        if not _run(measurer, tasks, more, deadline):
            break


def _search(measurer: Measurer, groups: Sequence[Sequence[Task]], budget: Budget, deadline: float) -> None:
    each = budget.trials_each(timed=True)
    batch = max(_BATCH, 2 * measurer.runner.width)
    while time.monotonic() < deadline:
        choices = [choice for group in groups if (choice := next_task(group, each))]
        if not choices:
            break
        _, task, allowance = min(choices, key=lambda choice: choice[0])
        count = int(min(allowance, batch if task.tried else max(_FIRST_BATCH, measurer.runner.width)))
        trials = task.searched(count, budget.seed, lambda: history_of(measurer.gpu, read_log(measurer.log)))
        if not _run(measurer, [task], trials, deadline):
            break


def next_task(group: Sequence[Task], each: float) -> tuple[float, Task, float] | None:
    """The group's next task: its rank (the lowest goes first), the task, and the most trials that it may take.

    Past a guaranteed few, a task's trials follow its share of the group's time.
    """
    left = each * len(group) - sum(task.tried for task in group)
    open_tasks = [task for task in group if task.remaining]
    guaranteed = math.ceil(_GUARANTEED_SHARE * (each if each < math.inf else MEASURED_TRIALS))
    if unstarted := [task for task in open_tasks if task.tried < guaranteed]:
        task = min(unstarted, key=lambda task: (task.tried, -task.total_seconds))
        return task.tried - guaranteed, task, (guaranteed if len(group) > 1 else each) - task.tried
    if left <= 0 or not open_tasks:
        return None
    mean_seconds = sum(task.total_seconds for task in group) / len(group)

    def weighted_trials(task: Task) -> float:
        return (task.tried - guaranteed + 1) * mean_seconds / task.total_seconds

    task = min(open_tasks, key=weighted_trials)
    return weighted_trials(task), task, left
