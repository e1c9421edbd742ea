"""The one lookup: which implementation and config a workload gets, and why."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tcsched._base.text import microseconds
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.complete import describe
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._runtime.kernel import Config
from tcsched._search.log.evidence import Entry, Evidence, gather, gather_with_static, measurements, why_failed
from tcsched._search.log.read import Log, LogPath, open_log, shipped_logs
from tcsched._search.log.record import DEFECTS, ESTIMATED, MEASURED
from tcsched._search.strategy.registry import Implementation, Shortlist, no_implementation, shortlist, shortlist_under
from tcsched._workloads.legality import require_legal, why_illegal
from tcsched._workloads.records import Workload

USER_LOG, SHIPPED_LOG = "user", "shipped"
FALLBACK = "tvm"  # what reports call the implementation of an operator that was declined
_MOST_RECORDS_NAMED = 8


class PassedOver(NamedTuple):
    name: str  # an implementation, or a record's location, such as `tuned.jsonl:12`
    reason: str


@dataclass(frozen=True)
class Choice:
    implementation: str
    config: Config
    origin: str  # "measured", "estimated", "default", or "given" by a registered implementation
    reason: str
    passed_over: tuple[PassedOver, ...]
    log: str | None  # USER_LOG or SHIPPED_LOG if a record was used; None is a miss
    seconds: float | None  # as `origin` says; None if there is no figure for this GPU


def choose(workload: Workload, gpu: Gpu, log: "LogPath | Log | None" = None, *, template: str | None = None) -> Choice:
    """A measurement on this GPU, else one on its arch, else an estimate, else the default. All are of `template`."""
    require_legal(workload, gpu)
    own = log if log is None or isinstance(log, Log) else open_log(log)
    evidence = gather_with_static(workload, gpu, [own, *shipped_logs()] if own else shipped_logs())
    listed = shortlist(workload, gpu) if template is None else shortlist_under(template, workload, gpu)
    return _Lookup(workload, gpu, own, evidence, listed).choice()


def best_in_log(workload: Workload, gpu: Gpu, log: Log) -> Choice | None:
    """The same lookup, in one log alone. None if no record of it matches."""
    if why_illegal(workload, gpu):
        return None
    return _Lookup(workload, gpu, log, gather(workload, gpu, [log]), shortlist(workload, gpu)).from_records()


def count_hits(choices: Iterable[Choice]) -> dict[str, int]:
    """How many choices came from the user's log, from a shipped one, and from neither."""
    counts = Counter(choice.log for choice in choices)
    return {"hits": counts[USER_LOG], "shipped_hits": counts[SHIPPED_LOG], "misses": counts[None]}


@dataclass
class _Lookup:
    workload: Workload
    gpu: Gpu
    own: Log | None
    evidence: Evidence
    shortlist: Shortlist

    def __post_init__(self) -> None:
        self.losers = dict(self.shortlist.closed)
        # The config of each registered implementation that is still in the running.
        self.given: dict[str, Config] = {}
        for one in self.shortlist.open:
            if not one.is_template:
                config = one.config_for(self.workload, self.gpu)
                if failure := self.evidence.failure_of(config):
                    self.losers[one.name] = why_failed(failure)
                else:
                    self.given[one.name] = config
        self.open = [one for one in self.shortlist.open if one.name not in self.losers]
        self.entries = [entry for entry in self.evidence.usable if self._owner(entry)]

    def from_records(self) -> Choice | None:
        if measured := next(measurements(self.entries, self.gpu, self.own), None):
            return self._from_measurement(measured)
        # The user has tuned this workload, perhaps in a space of their own, so the templates' priorities give way.
        return None if self._registered_leads() else self._from_own_estimates()

    def choice(self) -> Choice:
        if choice := self.from_records():
            return choice
        for _, level in itertools.groupby(self.open, key=lambda one: one.priority):
            if choice := self._from_level(list(level)):
                return choice
        for one in self.open:
            if choice := self._from_default(one):
                return choice
        raise no_implementation(self.workload, self.gpu, self.losers)

    def _registered_leads(self) -> bool:
        return bool(self.open) and not self.open[0].is_template

    def _owner(self, entry: Entry) -> str | None:
        """The open implementation that offers this record's config."""
        for one in self.open:
            if entry.config["template"] == one.name if one.is_template else entry.config == self.given[one.name]:
                return one.name
        return None

    def _from_measurement(self, entry: Entry) -> Choice:
        record = entry.record
        if record.gpu_name == self.gpu.name:
            return self._from_record(entry, MEASURED, f"the fastest measured on {record.gpu}", record.seconds)
        return self._from_record(entry, MEASURED, f"the fastest measured on {record.gpu}, another {record.arch}", None)

    def _from_own_estimates(self) -> Choice | None:
        entries = [entry for entry in self.entries if entry.log is self.own]
        return self._from_estimates([entry for entry in entries if entry.record.gpu_name == self.gpu.name] or entries)

    def _from_estimates(self, entries: list[Entry]) -> Choice | None:
        """A logged estimate may be an older cost model's, so the current one ranks the logged configs again."""
        if not entries:
            return None
        seconds = rank(self.workload, self.gpu, [entry.config for entry in entries])
        best = int(seconds.argmin())
        return self._from_record(entries[best], ESTIMATED, "the best estimate among the checked", float(seconds[best]))

    def _from_record(self, entry: Entry, origin: str, why: str, seconds: float | None) -> Choice:
        log = USER_LOG if entry.log is self.own else SHIPPED_LOG
        age = ", made on an older template" if entry.is_of_older_template else ""
        name = self._owner(entry)
        assert name is not None
        for one in self.open:
            if one.name != name:
                self.losers.setdefault(one.name, f"the log's best {origin} config is {name}'s.")
        location = entry.location if log == USER_LOG else f"the shipped {entry.location}"
        return self._choice(name, entry.config, origin, f"{why} ({location}{age})", log, seconds)

    def _from_level(self, level: list[Implementation]) -> Choice | None:
        for one in self.open:
            if one.priority < level[0].priority:
                self.losers[one.name] = f"its priority, {one.priority}, is below {level[0].priority}."
        if not level[0].is_template:
            first = level[0]
            self.losers.update({one.name: f"{first.name} was registered later at its level." for one in level[1:]})
            why = f"registered with priority {first.priority}"
            return self._choice(first.name, self.given[first.name], "given", why, None, None)
        names = [one.name for one in level]
        shipped = [
            entry
            for entry in self.entries
            if entry.record.gpu_name == self.gpu.name
            and entry.config["template"] in names
            and not entry.is_of_older_template
        ]
        return self._from_estimates(shipped) or self._from_model(names)

    def _from_model(self, templates: list[str]) -> Choice | None:
        bests = {}
        for name in templates:
            ranked = _ranked_space(self.workload, self.gpu, name, 1 + len(self.evidence.failures))
            if best := next((pair for pair in ranked if not self.evidence.failure_of(pair[1])), None):
                bests[name] = best
            else:
                self.losers[name] = "its space has no config left for this workload."
        if not bests:
            return None
        winner = min(bests, key=lambda name: bests[name][0])
        seconds, config = bests[winner]
        for name, (slower, its_best) in bests.items():
            self.losers[name] = (
                f"its best, {describe(its_best)}, is estimated at {microseconds(slower)}, "
                f"against {microseconds(seconds)} for {winner}."
            )
        return self._choice(
            winner, config, ESTIMATED, "no tuning record found; using the cost model's choice", None, seconds
        )

    def _from_default(self, one: Implementation) -> Choice | None:
        config = one.config_for(self.workload, self.gpu)
        failure = self.evidence.failure_of(config)
        if failure and failure.record.status in DEFECTS:
            self.losers[one.name] = f"its space has no config left, and {why_failed(failure)}"
            return None
        return self._choice(one.name, config, "default", "the default; the space has no config left", None, None)

    def _choice(
        self, name: str, config: Config, origin: str, why: str, log: str | None, seconds: float | None
    ) -> Choice:
        passed_over = [PassedOver(*loser) for loser in self.losers.items() if loser[0] != name]
        passed_over += _rejected_records(self.evidence, self.own)
        pinned = f"{name} is pinned; " if self.shortlist.pinned == name else ""
        return Choice(name, dict(config), origin, f"{pinned}{why}", tuple(passed_over), log, seconds)


def _rejected_records(evidence: Evidence, own: Log | None) -> list[PassedOver]:
    """Only the user's: the shipped logs hold every arch, and that is no news."""
    rejected = [PassedOver(entry.location, reason) for entry, reason in evidence.rejected if entry.log is own]
    if len(rejected) > _MOST_RECORDS_NAMED:
        rest = PassedOver(f"{len(rejected) - _MOST_RECORDS_NAMED} more records", "they failed or cannot be used here.")
        return [*rejected[:_MOST_RECORDS_NAMED], rest]
    return rejected


@functools.lru_cache(maxsize=4096)
def _ranked_space(workload: Workload, gpu: Gpu, template: str, count: int) -> list[tuple[float, Config]]:
    """The template's best `count` configs by the cost model, with their estimates."""
    configs = legal_configs(workload, gpu, [shipped_space(template)])
    if not configs:
        return []
    seconds = rank(workload, gpu, configs)
    return [(float(seconds[index]), configs[index]) for index in seconds.argsort(kind="stable")[:count]]
