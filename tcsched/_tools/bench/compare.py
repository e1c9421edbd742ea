"""Comparing a benchmark with an earlier one."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import table_name
from tcsched._tools.bench.results import AnyResults, ModelResults

# Two runs differ by more than their own spreads show, since clocks and temperature change between them.
LEAST_NOISE = 0.03
SLOWER, FASTER, SAME, FAILED, NEW, DROPPED = "slower", "faster", "same", "failed", "new", "not run"
WHOLE_MODEL = "whole model"


@dataclass(frozen=True)
class Change:
    workload: str
    verdict: str
    old_seconds: float | None
    new_seconds: float | None
    change: float | None = None  # +0.1 is a tenth more time
    noise: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.verdict in (SLOWER, FAILED)


def require_comparable(old: AnyResults, new: AnyResults, workloads: Iterable[str] = ()) -> None:
    """`new` need have no rows yet."""
    if type(old) is not type(new):
        raise Refused("a compiled model's results cannot be compared with those of single workloads.")
    if _source(old) != _source(new):
        raise Refused(f"the old times are {_source(old)} and the new ones {_source(new)}, so they cannot be compared.")
    if isinstance(old, ModelResults) and isinstance(new, ModelResults):
        for before, after in itertools.zip_longest(old.model.inputs, new.model.inputs, fillvalue="nothing"):
            if before != after:
                raise Refused(f"the old results are for the input {before!r} and the new ones for {after!r}.")
    elif not {row.workload for row in old.ops} & set(workloads):
        raise Refused("the old results have none of these workloads. Give the targets that they were made from.")


def _source(results: AnyResults) -> str:
    return f"{results.timing} for {table_name(results.gpu)}" + (f" on the {results.device}" if results.device else "")


class _Time(NamedTuple):
    workload: str
    seconds: float | None
    spread: float | None


def _times(results: AnyResults) -> list[_Time]:
    """A model's own time comes first. Its launches are added up by workload, since their order may change."""
    if not isinstance(results, ModelResults):
        return [_Time(row.workload, row.seconds, row.spread) for row in results.ops]
    totals = {WHOLE_MODEL: _Time(WHOLE_MODEL, results.model.seconds, results.model.spread)}
    for row in results.ops:
        _, seconds, spread = totals.get(row.workload, (None, None, None))
        totals[row.workload] = _Time(
            row.workload, (seconds or 0) + (row.seconds or 0), max(spread or 0, row.spread or 0)
        )
    return list(totals.values())


def count_regressions(results: AnyResults, changes: Sequence[Change]) -> int:
    """In a model, time may move from one launch to another. Only the whole counts."""
    return sum(change.is_regression for change in (changes[:1] if isinstance(results, ModelResults) else changes))


def compare(old: AnyResults, new: AnyResults) -> list[Change]:
    before = {row.workload: row for row in _times(old)}
    changes = [_change(before.pop(row.workload, None), row) for row in _times(new)]
    return changes + [Change(row.workload, DROPPED, row.seconds, None) for row in before.values()]


def _change(old: _Time | None, new: _Time) -> Change:
    if new.seconds is None:
        return Change(new.workload, FAILED, old.seconds if old else None, None)
    if old is None or not old.seconds:
        return Change(new.workload, NEW, None, new.seconds)
    change = new.seconds / old.seconds - 1
    noise = max(LEAST_NOISE, (old.spread or 0) + (new.spread or 0))
    verdict = SLOWER if change > noise else FASTER if change < -noise else SAME
    return Change(new.workload, verdict, old.seconds, new.seconds, change, noise)
