"""All that the rest of tcsched knows about a template. Everything but `generate` is decided without a compiler."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config, Launch
from tcsched._workloads.records import Workload

KnobValues: TypeAlias = Mapping[str, tuple[int, ...]]  # a space, for one dtype
Knobs: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Program:
    source: str
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    arch: str | None = None  # what to compile for, if its instructions need more than the GPU's usual arch


class Template(ABC):
    """Apart from `accepts`, its methods are given only legal workloads that it accepts."""

    name: ClassVar[str]  # its space is schedules/<name>.toml
    # Raised whenever the generated code changes, so that the log can tell which measurements are of older code.
    version: ClassVar[int]
    # Where no record matches, the highest that applies is taken. Among equals, the estimate decides.
    priority: ClassVar[int]
    operators: ClassVar[tuple[str, ...]]  # of which it accepts some workloads
    keys: ClassVar[tuple[str, ...]]
    # Knobs that a release added, each with the value that gives the kernels of the records logged before it.
    added_knobs: ClassVar[Knobs] = {}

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

    def blocks_per_sm(self, workload: Workload, gpu: Gpu, config: Config) -> int:
        """How many blocks of the first launch ptxas is asked to fit on an SM. It is asked for fewer if it spills."""
        return 1

    @abstractmethod
    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        """CUDA source whose functions' names begin with `name`. This imports TVM."""
