"""How a kernel's blocks divide the output, so that a check can run a few and know which outputs they must write."""

import math
from abc import ABC, abstractmethod

import numpy as np

from tcsched._workloads.records import Workload


class OutputTiles(ABC):
    """The tiles of one workload under one config, numbered in row-major order of `grid`.

    The first launch has a block for each split of each tile, all tiles of one split together, unless it is persistent.
    With several splits it leaves partial results in the workspace, and a second launch reduces them to the output.
    """

    @property
    @abstractmethod
    def grid(self) -> tuple[int, ...]: ...

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    @abstractmethod
    def splits(self) -> int:
        """The blocks that share one tile's reduction, as in split-K."""

    @property
    @abstractmethod
    def macs_each(self) -> int:
        """What one tile costs, its ragged edges included."""

    @property
    def blocks_each(self) -> int:
        """A cluster's blocks count as one, and so do their tiles."""
        return 1

    @property
    def may_be_empty(self) -> bool:
        """Whether a tile may lie wholly outside the output."""
        return False

    def as_built_for(self, workload: Workload) -> "OutputTiles":
        """The tiles here of a kernel that was built for `workload`, whose typical extents may have shaped them."""
        return self

    @abstractmethod
    def outputs_of(self, tiles: np.ndarray) -> np.ndarray:
        """The sorted flat indices of these tiles' outputs."""

    @abstractmethod
    def holding_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """The distinct tiles that hold these flat indices of the output."""

    @abstractmethod
    def holding_partials(self, partials: np.ndarray) -> np.ndarray:
        """The distinct tiles whose partial results lie at these indices of the workspace, in 32-bit elements."""

    @abstractmethod
    def reduced_at(self, tiles: np.ndarray) -> np.ndarray:
        """Where in the second launch's grid these tiles' partial results are reduced, as fractions from 0 to 1."""
