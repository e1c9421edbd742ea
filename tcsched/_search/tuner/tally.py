"""What one workload's records on one GPU say about what is left to do."""

from collections import Counter
from collections.abc import Sequence

from tcsched._search.log.record import DEFECTS, OK, Record, config_key, fastest_first

FINAL_ROUNDS = 3  # a finalist that falls back lets another in
_FINALISTS = 3


def leaders(records: Sequence[Record]) -> list[Record]:
    """The configs that passed, the fastest first. One that passed and then failed is out."""
    defective = {config_key(record.config) for record in records if record.status in DEFECTS}
    return fastest_first(one for one in records if one.status == OK and config_key(one.config) not in defective)


def best_of(records: Sequence[Record]) -> Record | None:
    return next(iter(leaders(records)), None)


def finalists(records: Sequence[Record]) -> list[Record]:
    """The leaders that have been timed only once. Among many noisy times, the lowest is partly luck."""
    runs = Counter(config_key(record.config) for record in records)
    return [record for record in leaders(records)[:_FINALISTS] if runs[config_key(record.config)] == 1]


def conclusive(records: Sequence[Record]) -> list[Record]:
    """The records of an earlier run whose trials need no repeat.

    Where nothing passed, the machine may have been at fault, so only the kernels' own defects count.
    """
    any_passed = any(record.status == OK for record in records)
    return [record for record in records if any_passed or record.status in DEFECTS]


def failures_by_cause(records: Sequence[Record]) -> dict[str, int]:
    return dict(sorted(Counter(record.status for record in records if record.status != OK).items()))
