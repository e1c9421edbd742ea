"""Telling whoever listens which step a long job is at. Each step is a debug record of the logger `tcsched.steps`."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger("tcsched.steps")

_Item = TypeVar("_Item")


def begin_step(doing: str) -> None:
    logger.debug("%s", doing)


def counted(doing: str, items: Iterable[_Item], total: int) -> Iterator[_Item]:
    for number, item in enumerate(items, start=1):
        begin_step(f"{doing}, {number} of {total}")
        yield item
