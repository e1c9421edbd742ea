"""The errors that tcsched raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable

_SYNONYMS = {"cpu": "emulator", "cuda": "gpu", "cuda:0": "gpu", "cuda:1": "gpu:1"}  # other libraries' names


class TcschedError(Exception):
    """Base of every error that tcsched raises on purpose."""


class Refused(TcschedError, ValueError):
    """The input was refused (exit status 2). The message gives the values and the way out."""


class IllegalWorkload(Refused):
    """This workload may not run on this GPU's tensor cores."""


class IllegalConfig(Refused):
    """This config cannot serve this workload on this GPU."""


class Failed(TcschedError, RuntimeError):
    """The input was accepted, but a build, a run or a check failed (exit status 1)."""


class CheckFailed(Failed):
    """A model met an index out of range, an integer division by zero, a false assertion or a branch that does not fit.

    It stays usable.
    """


class TcschedWarning(UserWarning):
    """Something was passed over, and the work goes on. The command line prints it as one line."""


def unknown(what: str, given: object, known: Iterable[str], *, suggest: bool = True) -> str:
    """Words for a name that is not among the known ones, with the nearest one if any is near."""
    names = list(known)
    by_lower = {name.lower(): name for name in names}
    spelt = str(given).lower()
    meant = _SYNONYMS[spelt] if _SYNONYMS.get(spelt) in by_lower else spelt
    nearest = difflib.get_close_matches(meant, by_lower, n=1) if suggest else []
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    return f"unknown {what} {given!r}.{hint} Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Of another library's error, whose later lines are often its own stack."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:500]
