"""All that the rest of tcsched knows about a template. Everything but `generate` is decided without a compiler."""

import importlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, TypeAlias

from tcsched._base.errors import IllegalConfig
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.occupancy import occupancy_of
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Program
from tcsched._workloads.records import Workload

KnobValues: TypeAlias = Mapping[str, tuple[int, ...]]  # a space, for one dtype
Knobs: TypeAlias = Mapping[str, int]


class Template(ABC):
    """Apart from `accepts`, its methods are given only legal workloads that it accepts."""

    name: ClassVar[str]  # of its folder, and of its space in schedules/
    # Raised whenever the generated code changes, so that the log can tell which measurements are of older code.
    version: ClassVar[int]
    # Where no record matches, the highest that applies is taken. Among equals, the estimate decides.
    priority: ClassVar[int]
    operators: ClassVar[tuple[str, ...]]  # of which it accepts some workloads
    keys: ClassVar[tuple[str, ...]]
    # Knobs that a release added, each with the value that gives the kernels of the records logged before it.
    added_knobs: ClassVar[Knobs] = {}
    # In the distance between configs, a block_ knob counts this many times, so that the others give way first.
    tile_weight: ClassVar[int] = 3

    @abstractmethod
    def accepts(self, workload: Workload) -> bool:
        """Whether it is a template for this kind of workload. If not, reports do not mention it."""

    @abstractmethod
    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        """Why none of its configs can compute the workload on this GPU."""

    @abstractmethod
    def check_config(self, workload: Workload, gpu: Gpu, config: Config) -> str | None:
        """Why a complete config cannot compute the workload; None if it can."""

    @abstractmethod
    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        """Those worth trying: legal, unlikely to spill, and not absurd for the shape. The order never varies."""

    @abstractmethod
    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        """The legal config with the given values that is nearest the defaults, or else IllegalConfig."""

    @abstractmethod
    def describe(self, config: Config) -> str:
        """A complete config in a few characters, for tables and messages."""

    @abstractmethod
    def issued_macs(self, workload: Workload, config: Config) -> int:
        """The multiply-accumulates that the tensor cores do, the ragged edges of tiles included."""

    @abstractmethod
    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        """What the kernels of these complete configs ask of the hardware."""

    def priority_for(self, workload: Workload, gpu: Gpu) -> int:
        return self.priority

    def fits_registers(self, workload: Workload, config: Config) -> bool:
        """Whether a legal config is unlikely to spill."""
        return True

    def blocks_per_sm(self, workload: Workload, gpu: Gpu, config: Config) -> int:
        """How many blocks of the first launch ptxas is asked to fit on an SM. It is asked for fewer if it spills."""
        return int(occupancy_of(self.cost_traits(workload, gpu, [config]), gpu).blocks[0])

    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        """CUDA source whose functions' names begin with `name`, from the folder's codegen.py, which imports TVM."""
        return importlib.import_module(f"{__package__}.{self.name}.codegen").generate(workload, gpu, config, name)

    def combinations(self, values: KnobValues) -> Iterator[Config]:
        return map(self._config, itertools.product(*(values[key] for key in self.keys)))

    def nearest_legal(self, workload: Workload, gpu: Gpu, space: KnobValues, given: Knobs, wanted: Knobs) -> Config:
        """Of the space's configs with the `given` values. One that may spill is the last resort."""

        def distance(choice: tuple[int, ...]) -> float:
            steps = ((key, abs(math.log2(value / wanted[key]))) for key, value in zip(self.keys, choice, strict=True))
            return sum(step * (self.tile_weight if key.startswith("block_") else 1) for key, step in steps)

        values = [(given[key],) if key in given else space[key] for key in self.keys]
        choices, may_spill = sorted(itertools.product(*values), key=distance), None
        for config in map(self._config, choices):
            if self.check_config(workload, gpu, config) is None:
                if self.fits_registers(workload, config):
                    return config
                may_spill = may_spill or config
        if may_spill is None:
            nearest = self._config(choices[0])
            reason = self.check_config(workload, gpu, nearest)
            raise IllegalConfig(f"the config {self.describe(nearest)} is refused: {reason}")
        return may_spill

    def _config(self, choice: Sequence[int]) -> Config:
        return {"template": self.name, **dict(zip(self.keys, choice, strict=True))}


def up_to_extents(space: KnobValues, **extents: int) -> dict[str, tuple[int, ...]]:
    """Drop each of these knobs' sizes beyond the first that covers its extent."""
    kept = {key: space[key][: 1 + sum(size < extent for size in space[key])] for key, extent in extents.items()}
    return {**space, **kept}
