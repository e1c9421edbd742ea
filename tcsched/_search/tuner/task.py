"""One workload being tuned: its candidates, what is already known of them, and which to try next."""

from collections.abc import Callable, Iterable, Sequence

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import Space, shipped_space
from tcsched._runtime.kernel import Config
from tcsched._search.log.evidence import Entry, checked_config, gather, measurements
from tcsched._search.log.read import Log, shipped_logs, workload_of
from tcsched._search.log.record import MEASURED, Record, config_key
from tcsched._search.strategy.registry import shortlist
from tcsched._search.tuner.measurer import Trial
from tcsched._search.tuner.search import Observation, Search
from tcsched._search.tuner.tally import best_of, conclusive
from tcsched._workloads.records import Workload

_MOST_HISTORY = 4000


def candidates(workload: Workload, gpu: Gpu, spaces: Sequence[Space] | None) -> tuple[list[Config], list[Config]]:
    """The configs of users' implementations, and those of `spaces` or else of the templates with the top priority."""
    if spaces is not None:
        if configs := legal_configs(workload, gpu, spaces):
            return [], configs
        raise Refused(f"the space has no config that suits {workload} on {gpu}. Widen it, or leave out --space.")
    listed = shortlist(workload, gpu)
    listed.require_any(workload, gpu)
    registered = [one.config_for(workload, gpu) for one in listed.open if not one.is_template]
    templates = [one for one in listed.open if one.is_template]
    leading = [one for one in templates if one.priority == templates[0].priority]
    configs = legal_configs(workload, gpu, [shipped_space(one.name) for one in leading])
    return registered, configs or [one.config_for(workload, gpu) for one in leading]


def history_of(gpu: Gpu, log: Log) -> list[Observation]:
    """The latest measurements and failures on this GPU, of any workload."""
    records = [record for one in (*shipped_logs(), log) for record in one.records]
    history = []
    for record in [one for one in records if one.origin == MEASURED and one.gpu_name == gpu.name][-_MOST_HISTORY:]:
        workload = workload_of(record)
        if workload is not None and not isinstance(config := checked_config(record, workload, gpu), str):
            history.append(Observation(workload, config, record.seconds))
    return history


class Task:
    def __init__(
        self, workload: Workload, count: int, gpu: Gpu, spaces: Sequence[Space] | None, log: Log, *, timed: bool
    ) -> None:
        self.workload, self.count, self.gpu = workload, count, gpu
        first, configs = candidates(workload, gpu, spaces)
        evidence = gather(workload, gpu, [log, *shipped_logs()])
        if timed and spaces is None:
            allowed = {one.name for one in shortlist(workload, gpu).open}
            entries = [entry for entry in evidence.usable if entry.config["template"] in allowed]
            if known := next(measurements(entries, gpu, log), None):
                first.append(known.config)  # the best of an older template, a shipped log or a sister GPU
        self._first = {config_key(config): config for config in first}
        self._configs = {**self._first, **{config_key(config): config for config in configs}}
        estimates = rank(workload, gpu, list(self._configs.values())).tolist()
        self._estimates, self._best_estimate = dict(zip(self._configs, estimates, strict=True)), min(estimates)
        self._untried = set(self._configs)
        self._offered: set[object] = set()  # of `_first`, which the search does not know about
        self._search: Search | None = None
        # Its trials so far, in this run and in those that this one resumes.
        self.records: list[Record] = []

        def counts(entry: Entry) -> bool:
            return entry.log is log and not entry.is_of_older_template and config_key(entry.config) in self._configs

        passed = [
            entry
            for entry in evidence.usable
            if counts(entry) and entry.record.gpu_name == gpu.name and (entry.record.origin == MEASURED or not timed)
        ]
        failed = [entry for entry in evidence.failures.values() if counts(entry)]
        for record in conclusive([entry.record for entry in (*passed, *failed)]):
            self.tell(record)

    @property
    def tried(self) -> int:
        return len(self._configs) - len(self._untried)

    @property
    def remaining(self) -> int:
        return len(self._untried)

    @property
    def best(self) -> Record | None:
        return best_of(self.records)

    @property
    def total_seconds(self) -> float:
        """What one pass of its model spends on it, as far as is known."""
        return self.count * ((self.best and self.best.seconds) or self._best_estimate)

    def best_estimated(self, count: int) -> list[Trial]:
        order = sorted(self._untried, key=lambda key: (key not in self._first, self._estimates[key], key))
        return [self.trial(self._configs[key]) for key in order[: max(count, 0)]]

    def searched(self, count: int, seed: int, history: Callable[[], Iterable[Observation]]) -> list[Trial]:
        """The next configs to measure. `history` gives other workloads' trials on this GPU, to learn from."""
        waiting = [key for key in self._first if key in self._untried and key not in self._offered]
        if waiting:
            self._offered.update(waiting[:count])
            return [self.trial(self._first[key]) for key in waiting[:count]]
        if self._search is None:
            others = [seen for seen in history() if seen.workload != self.workload]
            own = [Observation(self.workload, record.config, record.seconds) for record in self.records]
            configs = list(self._configs.values())
            self._search = Search(self.workload, self.gpu, configs, seed=seed, history=[*others, *own])
        while asked := self._search.ask(count):
            if fresh := [config for config in asked if config_key(config) not in self._offered]:
                return [self.trial(config) for config in fresh]
        return []

    def trial(self, config: Config, *, final: bool = False) -> Trial:
        return Trial(self.workload, config, self._estimates[config_key(config)], final)

    def tell(self, record: Record) -> None:
        self.records.append(record)
        self._untried.discard(config_key(record.config))
        if self._search is not None:
            self._search.tell(record.config, record.seconds)
