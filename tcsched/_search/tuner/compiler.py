"""Building candidates in parallel, in workers, so that a compiler's crash costs one candidate."""

import importlib.metadata
from collections.abc import Callable

from tcsched._base.version import VERSION
from tcsched._base.worker import Pool, usable_cores
from tcsched._cuda.driver import DEFAULT_CUDA
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.nvrtc import compiler_version
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Config, Kernel
from tcsched._tvm.without_pytorch import hide_pytorch
from tcsched._workloads.records import Workload

_BUILD_SECONDS = 300.0
_MOST_BUILDERS = 16  # each holds TVM in memory


def compile_candidate(workload: Workload, gpu: Gpu, config: Config, cuda: int) -> Kernel:
    hide_pytorch()
    from tcsched._kernels.build import build_kernel

    return build_kernel(workload, gpu, config, cuda=cuda)


class Compiler:
    def __init__(
        self,
        gpu: Gpu,
        compile_one: Callable[[Workload, Gpu, Config, int], Kernel] = compile_candidate,
        cuda: int = DEFAULT_CUDA,
    ) -> None:
        self.width = min(usable_cores(), _MOST_BUILDERS)
        self.versions = {
            "tcsched": VERSION,
            "tvm": importlib.metadata.version("apache-tvm"),
            "nvrtc": compiler_version(cuda),
        }
        self.template_versions = {name: template.version for name, template in TEMPLATES.items()}
        self._gpu, self._compile_one, self.cuda = gpu, compile_one, cuda
        self._workers = Pool(self.width)

    def build(self, workload: Workload, config: Config) -> Kernel:
        with self._workers.borrowed() as worker:
            return worker.call(self._compile_one, workload, self._gpu, config, self.cuda, timeout=_BUILD_SECONDS)

    def close(self) -> None:
        self._workers.close()
