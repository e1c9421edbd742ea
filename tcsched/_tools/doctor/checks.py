"""What the doctor runs. The parent process holds these records, so the heavy imports wait for a child's call."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcsched._cuda.gpus import Gpu
from tcsched._tools.doctor.child import Mismatch


@dataclass(frozen=True)
class KernelCheck:
    name: str
    gpu: Gpu
    ordinal: int | None  # None for the emulator
    spec: str
    config: dict[str, Any] | None = None  # by default, what a user's build would choose

    def build(self, path: Path) -> dict[str, Any]:
        """Gives what the report says about the result."""
        from tcsched._runtime.kernel import kernel_to_json
        from tcsched._tools.api import build

        kernel = build(self.spec, self.gpu, self.config)
        path.write_text(json.dumps(kernel_to_json(kernel)))
        return {"config": kernel.config, "cubin_sha256": kernel.cubin_hash}

    def run(self, path: Path) -> str:
        from tcsched._kernels.configs.complete import describe
        from tcsched._runtime.check import check_kernel
        from tcsched._runtime.kernel import kernel_from_json

        kernel = kernel_from_json(json.loads(path.read_text()))
        check = check_kernel(kernel, "emulator" if self.ordinal is None else "gpu", ordinal=self.ordinal or 0)
        if check.failure:
            raise Mismatch(check.failure)
        return f"{describe(kernel.config)} matched NumPy{' in a sample of its outputs' if check.sampled else ''}"


@dataclass(frozen=True)
class ModelCheck:
    name: str
    gpu: Gpu
    ordinal: int | None
    dynamic: bool = False
    spec = config = None  # its kernels are known only once it is built

    def build(self, path: Path) -> dict[str, Any]:
        from tcsched._compiler.compile import compile
        from tcsched._tools.doctor.model import encoder_layer

        report = compile(encoder_layer(self.dynamic), self.gpu, path.with_suffix(".so")).report
        return {"kernels": [{"spec": op["workload"], "config": op["config"]} for op in report["ops"] if op["config"]]}

    def run(self, path: Path) -> str:
        from tcsched._tools.doctor.model import call_and_compare

        return call_and_compare(path.with_suffix(".so"), device_name(self.ordinal), self.dynamic)


Check = KernelCheck | ModelCheck


def device_name(ordinal: int | None) -> str:
    return "emulator" if ordinal is None else f"gpu:{ordinal}"
