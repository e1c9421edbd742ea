"""The order of a pack's trials, which makes the most of a short time on a GPU."""

import time
from collections import Counter
from dataclasses import dataclass

from tcsched._search.log.record import CRASH, FAULT, OK, TIMEOUT, Record, config_key
from tcsched._search.tuner.measurer import Measurer, Trial
from tcsched._search.tuner.tally import FINAL_ROUNDS, finalists
from tcsched._workloads.records import Workload

# Switching workloads draws the inputs and reference again, so time slices are few and long.
_FIRST_BATCH, _BATCH = 2, 14
# What each failure costs in time, against a pass. A hang costs its whole limit, and the others a new worker.
_PENALTIES = {OK: -1, FAULT: 1, CRASH: 1, TIMEOUT: 2}
_MOST_PENALTIES = 4


@dataclass
class Queue:
    """One workload's candidates."""

    workload: Workload
    trials: dict[object, Trial]  # the most promising first
    records: list[Record]
    elapsed: float = 0.0

    def untried(self) -> list[Trial]:
        tried = {config_key(record.config) for record in self.records}
        return [trial for key, trial in self.trials.items() if key not in tried]

    def finalists(self) -> list[Trial]:
        return [self.trials[config_key(record.config)]._replace(final=True) for record in finalists(self.records)]


class Schedule:
    """Which trial comes next. A template that keeps faulting or hanging on an operator waits for the rest."""

    def __init__(self, measurer: Measurer, queues: list[Queue]) -> None:
        self._measurer, self._queues = measurer, queues
        self._setbacks: Counter[tuple[str, str]] = Counter()

    def start_each(self, deadline: float) -> None:
        for queue in self._queues:
            self._advance(queue, _FIRST_BATCH - len(queue.records), deadline)

    def share_time(self, deadline: float) -> None:
        """The workload that has had the least time goes next, so that a few huge ones cannot use it all."""
        while time.monotonic() < deadline and (waiting := [queue for queue in self._queues if queue.untried()]):
            if trusted := [queue for queue in waiting if self._trusted(queue)]:
                self._advance(min(trusted, key=lambda queue: queue.elapsed), _BATCH, deadline)
            else:
                queue = min(waiting, key=lambda queue: queue.elapsed)
                self._run(queue, queue.untried()[0], deadline)

    def time_finalists(self, deadline: float) -> None:
        for _ in range(FINAL_ROUNDS):
            for queue in self._queues:
                for trial in queue.finalists():
                    self._run(queue, trial, deadline)

    def _trusted(self, queue: Queue) -> list[Trial]:
        return [trial for trial in queue.untried() if self._setbacks[_kind(trial)] < _MOST_PENALTIES]

    def _advance(self, queue: Queue, count: int, deadline: float) -> None:
        for _ in range(count):
            if trusted := self._trusted(queue):
                self._run(queue, trusted[0], deadline)

    def _run(self, queue: Queue, trial: Trial, deadline: float) -> None:
        started = time.monotonic()
        for _, record in self._measurer.run([trial], deadline):
            queue.records.append(record)
            self._setbacks[_kind(trial)] = max(0, self._setbacks[_kind(trial)] + _PENALTIES.get(record.status, 0))
        queue.elapsed += time.monotonic() - started


def _kind(trial: Trial) -> tuple[str, str]:
    return trial.config["template"], trial.workload.op
