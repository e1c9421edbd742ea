"""Branches that a few small inputs choose, as a flag or a sample rate does.

A call with the same shapes and the same values of those takes the same branches. So only the first such call waits to
read their conditions, and the others can be one CUDA graph.
"""

from typing import Any

from tcsched._runtime.gpu import open_device
from tcsched._tvm.vm import read_condition


class Decisions:
    """The conditions of one run, in their order."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self.begin(0, [])

    def begin(self, stream: int, known: list[bool]) -> None:
        """Each that has to be read is appended to `known`."""
        self._stream, self._known, self._count = stream, known, 0

    def next(self, condition: Any) -> bool:
        if self._count == len(self._known):
            open_device(self._ordinal).synchronize(self._stream)  # TVM copies on the default stream
            self._known.append(read_condition(condition))
        self._count += 1
        return self._known[self._count - 1]
