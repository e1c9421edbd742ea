"""An operator's entry in the table of specs, and the readers that turn a key's text into its value."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tcsched._base.dtypes import canonical_dtype
from tcsched._base.errors import Refused
from tcsched._workloads.records import Workload

Reader: TypeAlias = Callable[[str, str], Any]  # takes the key, for its message, and the text

_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass(frozen=True)
class Operator:
    make: Callable[..., Workload]  # takes the keys that a spec gives, by name
    required: Mapping[str, Reader]
    optional: Mapping[str, Reader]

    @property
    def readers(self) -> dict[str, Reader]:
        return {**self.required, **self.optional}


def read_integer(key: str, text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", text):
        raise Refused(f"{key} needs a whole number, not {text[:40]!r}.")
    return int(text)


def read_integers(key: str, text: str) -> tuple[int, ...]:
    return tuple(read_integer(key, part) for part in re.split("[xX×]", text))


def read_flag(key: str, text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise Refused(f"{key}={text} must be 0 or 1.")
    return _FLAGS[text.lower()]


def read_dtype(_: str, text: str) -> str:
    return canonical_dtype(text)


def read_names(_: str, text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.lower().split("+"))
