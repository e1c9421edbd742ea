"""Comparing a benchmark with an earlier one."""

from collections.abc import Iterable
from dataclasses import dataclass

from tcsched._bench.results import Results, Row
from tcsched._errors import Refused

# Two runs differ by more than their own spreads show, since clocks and temperature change between them.
LEAST_NOISE = 0.03
SLOWER, FASTER, SAME, FAILED, NEW, DROPPED = "slower", "faster", "same", "failed", "new", "not run"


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


def require_comparable(old: Results, new: Results, workloads: Iterable[str]) -> None:
    """`new` need have no rows yet."""
    if _source(old) != _source(new):
        raise Refused(f"the old times are {_source(old)} and the new ones {_source(new)}, so they cannot be compared.")
    if not {row.workload for row in old.ops} & set(workloads):
        raise Refused("the old results have none of these workloads. Give the targets that they were made from.")


def _source(results: Results) -> str:
    return f"{results.timing} for {results.gpu}" + (f" on the {results.device}" if results.device else "")


def compare(old: Results, new: Results) -> list[Change]:
    before = {row.workload: row for row in old.ops}
    changes = [_change(before.pop(row.workload, None), row) for row in new.ops]
    return changes + [Change(row.workload, DROPPED, row.seconds, None) for row in before.values()]


def _change(old: Row | None, new: Row) -> Change:
    if new.seconds is None:
        return Change(new.workload, FAILED, old.seconds if old else None, None)
    if old is None or old.seconds is None:
        return Change(new.workload, NEW, None, new.seconds)
    change = new.seconds / old.seconds - 1
    noise = max(LEAST_NOISE, (old.spread or 0) + (new.spread or 0))
    verdict = SLOWER if change > noise else FASTER if change < -noise else SAME
    return Change(new.workload, verdict, old.seconds, new.seconds, change, noise)
