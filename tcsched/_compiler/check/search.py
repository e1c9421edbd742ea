"""Finding few layers to keep in float32, in few runs."""

import glob
from collections.abc import Callable, Sequence

_MOST_TRIALS = 64


def fewest(candidates: Sequence[int], suffice: Callable[[set[int]], bool]) -> set[int]:
    """Some of the candidates that suffice, given that all of them do and that none do not.

    It halves them as Junker's QuickXplain does, so that it finds k of n in about 2k·log(n/k) trials. Once the trials
    are spent, it takes whole what it has not yet divided.
    """
    trials = 0

    def needed(taken: set[int], others: Sequence[int]) -> set[int]:
        nonlocal trials
        if len(others) < 2 or trials >= _MOST_TRIALS:
            return set(others)
        first, second = others[: len(others) // 2], others[len(others) // 2 :]
        for half in (first, second):
            trials += 1
            if suffice({*taken, *half}):
                return needed(taken, half)
        of_first = needed({*taken, *second}, first)
        return of_first | needed(taken | of_first, second)

    return needed(set(), candidates)


def pattern_for(name: str) -> str:
    """A pattern that keeps this layer, and that a terminal can show. `--keep` takes an exact name literally."""
    return name if name.isprintable() else "".join(each if each.isprintable() else "?" for each in glob.escape(name))
