"""A table of text, and how figures are written in it."""

from dataclasses import dataclass
from typing import Any

NO_VALUE = "-"


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]
    text_columns: frozenset[str] = frozenset(
        {"workload", "layers", "check", "bound", "config", "origin", "library", "verdict"}
    )


def microseconds(seconds: float | None, spread: float | None = None) -> str:
    return NO_VALUE if seconds is None else f"{seconds * 1e6:,.1f}" + ("" if spread is None else f" ±{spread:.1%}")


def shown(value: Any, style: str) -> str:
    return NO_VALUE if value is None else format(value, style)
