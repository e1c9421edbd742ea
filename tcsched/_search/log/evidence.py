"""What the logs say about one workload on one GPU. Every record is checked again here, before it is used."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.configs.complete import as_logged, complete_config, describe
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Config
from tcsched._search.log.read import Log
from tcsched._search.log.record import DEFECTS, MEASURED, OK, Record, config_key, fastest_first
from tcsched._workloads.records import Workload
from tcsched._workloads.static import static_spellings


class Entry(NamedTuple):
    """A record and the log that holds it. Once it is checked, its config is complete."""

    log: Log
    record: Record

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def location(self) -> str:
        return f"{self.log.path.name}:{self.record.line}"

    @property
    def is_of_older_template(self) -> bool:
        return self.record.template_version < TEMPLATES[self.config["template"]].version


@dataclass
class Evidence:
    usable: list[Entry] = field(default_factory=list)
    rejected: list[tuple[Entry, str]] = field(default_factory=list)  # with the reason
    failures: dict[object, Entry] = field(default_factory=dict)  # those that still stand, by `config_key`

    def failure_of(self, config: Mapping[str, Any]) -> Entry | None:
        return self.failures.get(config_key(config)) if self.failures else None


def gather_with_static(workload: Workload, gpu: Gpu, logs: Sequence[Log]) -> Evidence:
    """With the records of the static workload of its typical extents."""
    own = gather(workload, gpu, logs)
    if not workload.dynamic:
        return own
    static = gather(workload, gpu, logs, logged_as=static_spellings(workload))
    # A pass of this very kernel says more than a failure of the static one.
    passed = {config_key(entry.config) for entry in own.usable}
    failures = {key: entry for key, entry in static.failures.items() if key not in passed} | own.failures
    usable = [entry for entry in (*own.usable, *static.usable) if config_key(entry.config) not in failures]
    return Evidence(usable, own.rejected + static.rejected, failures)


def gather(workload: Workload, gpu: Gpu, logs: Iterable[Log], logged_as: Iterable[Workload] = ()) -> Evidence:
    evidence = Evidence()
    by_config = defaultdict(list)
    for log, spelling in itertools.product(logs, logged_as or [workload]):
        for record in log.records_of(spelling):
            checked = checked_config(record, workload, gpu)
            if isinstance(checked, str):
                evidence.rejected.append((Entry(log, record), checked))
            else:
                by_config[config_key(checked)].append(Entry(log, record._replace(config=checked)))
    for key, entries in by_config.items():
        if failure := _standing_failure(entries):
            evidence.failures[key] = failure
            evidence.rejected.append((failure, why_failed(failure)))
        else:
            evidence.usable += [entry for entry in entries if entry.record.status == OK]
    return evidence


def checked_config(record: Record, workload: Workload, gpu: Gpu) -> Config | str:
    """The record's complete config, or the reason why it cannot be used on this GPU."""
    if not same_arch(record.arch, gpu.arch):
        return f"it is for {record.arch}, and {gpu} is {gpu.arch}."
    completed = _completed(workload, gpu, config_key(as_logged(record.config)))
    return completed if isinstance(completed, str) else dict(completed)


def same_arch(one: str, other: str) -> bool:
    return one.rstrip("af") == other.rstrip("af")


def why_failed(failure: Entry) -> str:
    detail = f" ({failure.record.detail})" if failure.record.detail else ""
    return f"{describe(failure.config)} is logged as {failure.record.status}{detail}."


def measurements(entries: Iterable[Entry], gpu: Gpu, own: Log | None) -> Iterator[Entry]:
    """The measured entries in the order of lookup, where `own` is the user's log. Only one GPU's times are compared."""
    groups: defaultdict[tuple[bool, bool, float, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.record.origin == MEASURED:
            name = entry.record.gpu_name
            unlikeness = abs(GPUS[name].sms - gpu.sms) if name in GPUS else math.inf
            groups[name != gpu.name, entry.log is not own, unlikeness, name].append(entry)
    for group in sorted(groups):
        entry_of = {id(entry.record): entry for entry in groups[group]}
        yield from (entry_of[id(record)] for record in fastest_first([entry.record for entry in groups[group]]))


def _standing_failure(entries: list[Entry]) -> Entry | None:
    passes = [entry.record for entry in entries if entry.record.status == OK]
    failures = (entry for entry in entries if entry.record.status != OK)
    standing = [entry for entry in failures if not any(_clears(passed, entry.record) for passed in passes)]
    return max(standing, key=lambda entry: (entry.record.status in DEFECTS, entry.record.trust), default=None)


def _clears(passed: Record, failure: Record) -> bool:
    """A pass on a newer template clears any failure. One on the same template clears what the machine may have caused.

    The emulator says nothing about a hang on a GPU, so its pass clears only what never reached one.
    """
    if passed.template_version != failure.template_version:
        return passed.template_version > failure.template_version
    return failure.status not in DEFECTS and (passed.origin == MEASURED or failure.origin != MEASURED)


@functools.lru_cache(maxsize=16384)
def _completed(workload: Workload, gpu: Gpu, key: tuple[tuple[str, Any], ...]) -> Config | str:
    try:
        return complete_config(workload, gpu, dict(key))
    except Refused as error:
        return str(error)
