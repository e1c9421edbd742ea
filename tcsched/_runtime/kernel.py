"""A compiled program as plain data: what was verified and timed is what ships."""

import base64
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, TypeAlias

from tcsched._base.sizes import Symbolic, bind, parse
from tcsched._cuda.binary import Resources, cuda_of
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.program import WORKSPACE, Launch, Pointer, Program, Scalar, TensorMap
from tcsched._workloads.records import MAX_EXTENT, TensorSpec, Workload
from tcsched._workloads.spec import as_workload

Config: TypeAlias = dict[str, Any]

PARTIAL_SUM_BYTES = 4  # split-K keeps float32 or int32 in the workspace

_PTX_TARGET = re.compile(r"^\.target (sm_\w+)", re.MULTILINE)
_RECORDS = {kind.__name__: kind for kind in (Program, Launch, Pointer, Scalar, TensorMap, Resources)}


@dataclass(frozen=True)
class Kernel:
    """Compiled code for one workload on one GPU."""

    workload: Workload
    gpu: Gpu
    config: Config
    origin: str  # "given", "measured", "estimated" or "default"
    program: Program = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    resources: Resources = field(repr=False)

    @property
    def source(self) -> str:
        return self.program.source

    @property
    def launches(self) -> tuple[Launch[int], ...]:
        """Those that a call makes, in numbers: on the GPU that it was built for, at the typical run-time extents."""
        return self.program.launches_at(self.workload.extents, self.gpu.sms)

    @property
    def workspace_bytes(self) -> int:
        """With run-time extents at their typical values."""
        return bind(self.program.workspace_bytes, self.workload.extents)

    @property
    def most_workspace_bytes(self) -> int:
        """Enough for any run-time extents."""
        return bind(self.program.workspace_bytes, dict.fromkeys(self.workload.dynamic, MAX_EXTENT))

    @property
    def workspace(self) -> TensorSpec:
        return TensorSpec(WORKSPACE, (self.program.workspace_bytes,), "uint8")

    @property
    def tensors(self) -> list[TensorSpec]:
        """Those whose addresses a call takes, in order."""
        workspace = [self.workspace] if self.program.workspace_bytes else []
        return [*self.workload.inputs, self.workload.output, *workspace]

    @property
    def notes(self) -> tuple[str, ...]:
        """What about this kernel bears on its numerical results."""
        return self.workload.notes(self.config)

    @property
    def arch(self) -> str:
        """What it was compiled for: the GPU's arch, or its `a` variant, which no other arch runs."""
        target = _PTX_TARGET.search(self.ptx)
        return target[1] if target else self.gpu.arch

    @property
    def cuda(self) -> int:
        """The major version of the CUDA that built it, which the driver must support."""
        return cuda_of(self.ptx)

    @property
    def cubin_hash(self) -> str:
        return hashlib.sha256(self.cubin).hexdigest()

    def running_at(self, extents: Mapping[str, int]) -> "Kernel":
        """With only the launches that are made at these run-time extents, and with their config."""
        config = next((other for when, other in self.program.other_configs if bind(when, extents)), self.config)
        launches = tuple(launch for launch in self.program.launches if bind(launch.condition, extents))
        program = replace(self.program, launches=launches, other_configs=())
        return replace(self, config=dict(config), program=program)

    def with_first_launch(self, **changes: Any) -> "Kernel":
        """The first after any prologue."""
        launches, index = list(self.program.launches), self.program.main_index
        launches[index] = replace(launches[index], **changes)
        return replace(self, program=replace(self.program, launches=tuple(launches)))


def kernel_to_json(kernel: Kernel) -> dict[str, Any]:
    """Packs store this form, so a change to it raises `PACK_FORMAT`."""
    return {
        **vars(kernel),
        "workload": str(kernel.workload),
        "gpu": vars(kernel.gpu),
        "program": to_json(kernel.program),
        "cubin": base64.b64encode(kernel.cubin).decode(),
        "resources": to_json(kernel.resources),
    }


def kernel_from_json(data: Mapping[str, Any]) -> Kernel:
    parsed = {
        "workload": as_workload(data["workload"]),
        "gpu": Gpu(**data["gpu"]),
        "program": from_json(data["program"]),
        "cubin": base64.b64decode(data["cubin"]),
        "resources": from_json(data["resources"]),
    }
    return Kernel(**{**data, **parsed})


def to_json(part: Any) -> Any:
    """Of a program or any part of one. A record is an object that names its `kind`."""
    if isinstance(part, Symbolic):
        return {"size": str(part)}
    if is_dataclass(part):
        return {"kind": type(part).__name__, **{name: to_json(each) for name, each in vars(part).items()}}
    return list(map(to_json, part)) if isinstance(part, tuple) else part


def from_json(data: Any) -> Any:
    match data:
        case {"size": text}:
            return parse(text)
        case {"kind": kind, **fields}:
            return _RECORDS[kind](**{str(name): from_json(each) for name, each in fields.items()})
        case list():
            return tuple(map(from_json, data))
    return data
