"""The CUDA graphs of one loaded model, and which of them are worth keeping.

The whole of `main` is captured. TVM's `RewriteCUDAGraph` would leave out every kernel that touches an input or an
output, and would put graphs into the library for those who load it with plain TVM.
"""

import collections
import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tcsched._cuda.tensors.view import View

_MOST_GRAPHS = 128
_MOST_LOOP_LAUNCHES = 2**16  # in all of them. A graph holds each step of a loop, and the driver has memory for each
_MISSES_TO_EVICT = 8  # a capture costs as much as several calls without a graph
_REMEMBERED_MISSES = 1024  # keys


@dataclass(slots=True)
class Graph:
    """It holds its extents and its addresses, in tensor maps too."""

    handle: Any
    staged_inputs: list[int]  # the others are read in place, as are the aligned weights
    unaligned_weights: list[View]
    staging: list[View]  # where the graph reads those inputs, and then those weights
    results: list[View]
    loop_launches: int = 0
    last_used: int = 0


class GraphCache:
    """A key is whatever a graph fixes that may differ between calls."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._clock = cuda, itertools.count()
        self._graphs: dict[Hashable, Graph] = {}
        self._miss_times = functools.lru_cache(_REMEMBERED_MISSES)(_no_misses)

    def __len__(self) -> int:
        return len(self._graphs)

    def get(self, key: Hashable) -> Graph | None:
        if graph := self._graphs.get(key):
            graph.last_used = next(self._clock)
        return graph

    def admits(self, key: Hashable, loop_launches: int = 0) -> bool:
        """Whether to capture a graph that a call has just missed.

        A full cache takes one only if it was missed several times since the graph that it would evict was last used.
        Plain LRU would capture at every call of a cycle that is longer than the cache.
        """
        if self._has_room(loop_launches):
            return True
        if loop_launches > _MOST_LOOP_LAUNCHES:
            return False
        misses = self._miss_times(key)
        misses.append(next(self._clock))
        return len(misses) == misses.maxlen and misses[0] > self._graphs[self._least_recently_used()].last_used

    def add(self, key: Hashable, graph: Graph) -> None:
        while not self._has_room(graph.loop_launches):
            self._destroy(self._least_recently_used())
        graph.last_used = next(self._clock)
        self._graphs[key] = graph

    def clear(self) -> None:
        for key in list(self._graphs):
            self._destroy(key)

    def _has_room(self, loop_launches: int) -> bool:
        held = loop_launches and sum(graph.loop_launches for graph in self._graphs.values())
        return len(self._graphs) < _MOST_GRAPHS and held + loop_launches <= _MOST_LOOP_LAUNCHES

    def _least_recently_used(self) -> Hashable:
        return min(self._graphs.items(), key=lambda entry: entry[1].last_used)[0]

    def _destroy(self, key: Hashable) -> None:
        """It need not wait: the driver frees a graph that is in flight once that has run."""
        self._cuda.cuGraphExecDestroy(self._graphs.pop(key).handle)


def _no_misses(_key: Hashable) -> collections.deque[int]:
    return collections.deque(maxlen=_MISSES_TO_EVICT)
