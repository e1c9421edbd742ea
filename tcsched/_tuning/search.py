"""Which configs to measure next. The caller measures them and reports back, so there is no I/O here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tcsched._cost.model import rank
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._workloads.records import Workload


class Observation(NamedTuple):
    """One trial on the GPU being tuned."""

    workload: Workload
    config: Config
    seconds: float | None  # None if it failed in any way


class Search:
    def __init__(
        self,
        workload: Workload,
        gpu: Gpu,
        configs: Sequence[Config],
        *,
        seed: int = 0,
        history: Iterable[Observation] = (),
    ) -> None:
        order = np.argsort(rank(workload, gpu, configs), kind="stable")
        self._open = {frozenset(configs[index].items()): configs[index] for index in order}
        for seen in history:
            if seen.workload == workload:
                self.tell(seen.config, seen.seconds)

    @property
    def remaining(self) -> int:
        return len(self._open)

    def ask(self, count: int) -> list[Config]:
        return [self._open.pop(key) for key in list(self._open)[:count]]

    def tell(self, config: Config, seconds: float | None) -> None:
        self._open.pop(frozenset(config.items()), None)
