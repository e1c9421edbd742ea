"""What a trace of any form of model offers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Traced(NamedTuple):
    """Of one call."""

    outputs: list[np.ndarray]
    results: dict[str, list[np.ndarray]]  # by layer; one in a branch or a loop has none


class Trace(Protocol):
    @property
    def multiplying(self) -> Collection[str]:
        """The layers whose operands it can round."""
        ...

    def run(self, layers: Collection[str], rounded: Collection[str] = ()) -> Iterator[Traced]:
        """Make the check's calls, from the first state. The layers in `rounded` round their operands to float16."""
        ...

    def run_given(self, results: Sequence[Mapping[str, np.ndarray]]) -> Iterator[Traced]:
        """Likewise, with these arrays in the place of some layers' first results in each call. It gives their own."""
        ...
