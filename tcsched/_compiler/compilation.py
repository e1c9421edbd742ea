"""What the passes that choose, build and link kernels share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tcsched._compiler.codegen.device import DeviceCode
from tcsched._compiler.fallback.cuda.syntax import PRELUDE
from tcsched._compiler.fallback.kernels import Fusion
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.partition.sites import Site
from tcsched._compiler.partition.variants import Variant, boxes_by_kernel
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.model.manifest import Call, Manifest
from tcsched._search.log.read import Log
from tcsched._search.strategy.choice import Choice
from tcsched._tvm.aliases import Expr, PrimFunc, Target
from tcsched._workloads.records import Workload


@dataclass(frozen=True)
class EmittedCall:
    """What the code generator says of a call that launches kernels, as it emits the call."""

    entry: Call  # the manifest's, but for its layers, which depend on the calls before it
    labels: set[int | None]  # of its results' layers
    site: Site | None = None  # what it computes on tensor cores
    fallbacks: list[FallbackLaunch] = field(default_factory=list)


@dataclass
class Compilation:
    """One model's way to one GPU. The passes fill in the fields that start empty."""

    gpu: Gpu
    target: Target  # with a host
    log: Log | None
    runs_here: bool = False  # whether TVM may run the result in this process, or it is only exported
    manifests: dict[str, Manifest] = field(default_factory=dict)  # by public function; each gains its calls and memory
    axes: Mapping[str, str] = field(default_factory=dict)  # the manifest's name for each of the inputs' dynamic axes
    profiles: list[dict[str, int]] = field(default_factory=list)  # the size of each of those axes, by the module's name
    planned: list[Site] = field(default_factory=list)
    choices: dict[Workload, Choice] = field(default_factory=dict)
    kernels: dict[Workload, Kernel] = field(default_factory=dict)  # by each variant's `built_as`
    variants: dict[str, tuple[Variant, ...]] = field(default_factory=dict)  # by the host function's name
    calls: dict[Expr, EmittedCall] = field(default_factory=dict)  # all that were emitted, by `emitted.key_of`
    fallbacks: list[FallbackLaunch] = field(default_factory=list)  # of the calls that the library keeps
    fallback_sites: dict[Expr, Site] = field(default_factory=dict)  # by the variable of each GEMM left to the fallback
    emitted: list[Site] = field(default_factory=list)  # what the library computes, which is what a report counts
    fusions: dict[str, Fusion] = field(default_factory=dict)  # by the name of the fallback's kernel
    host_functions: dict[str, PrimFunc] = field(default_factory=dict)
    input_checks: dict[str, PrimFunc] = field(default_factory=dict)  # by the name of the function that takes the inputs
    errors: list[str] = field(default_factory=list)  # the message for each flag that a kernel may set
    branches: list[dict[str, object]] = field(default_factory=list)  # what the report says of each If
    device_code: DeviceCode = field(init=False)

    def __post_init__(self) -> None:
        self.device_code = DeviceCode(self.gpu.arch, runs_here=self.runs_here)

    @property
    def manifest(self) -> Manifest | None:
        """The one that a library holds, if it has a `main`."""
        return self.manifests.get("main")

    @manifest.setter
    def manifest(self, manifest: Manifest) -> None:
        self.manifests["main"] = manifest

    @property
    def kernels_by_function(self) -> dict[str, list[Kernel]]:
        return {name: [self.kernels[each] for each in boxes_by_kernel(own)] for name, own in self.variants.items()}

    def cuda_sources(self) -> dict[str, str]:
        """After linking. A tensor-core kernel goes by the host function that launches it, and its number there."""
        return {
            **{
                f"{function}_{number}": kernel.source
                for function, kernels in self.kernels_by_function.items()
                for number, kernel in enumerate(kernels)
            },
            **{name: PRELUDE + fusion.program.source for name, fusion in self.fusions.items()},
            **{f"plain_{number}": source for number, source in enumerate(self.device_code.plain_sources)},
        }
