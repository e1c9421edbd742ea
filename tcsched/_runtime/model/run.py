"""Running a compiled model once."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._cuda.tensors.view import require_host_memory
from tcsched._runtime.model.manifest import Manifest, read_manifest
from tcsched._runtime.serve.arguments import read_inputs
from tcsched._runtime.serve.emulated import EmulatedSession
from tcsched._runtime.serve.model import Model, open_session
from tcsched._tvm.aliases import RuntimeModule
from tcsched._tvm.tensors import flattened


@dataclass(frozen=True)
class ModelRun:
    outputs: dict[str, np.ndarray]
    launches: dict[str, int] | None  # by kernel; only the emulator counts them


def run_model(path: Path, inputs: Mapping[str, Any], device: str = "gpu") -> ModelRun:
    manifest = read_manifest(path)
    read_inputs(manifest, inputs)  # before the wait for loading
    session = open_session(path, manifest, device, cuda_graph=False)
    with Model(manifest, session) as model:
        return ModelRun(model(inputs), session.launches if isinstance(session, EmulatedSession) else None)


def checked_inputs(manifest: Manifest, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """Tensors in host memory, as arrays in the model's order."""
    views = read_inputs(manifest, inputs)
    for wanted, view in zip(manifest.inputs, views, strict=True):
        require_host_memory(repr(wanted.name), view)
    return [view.to_array() for view in views]


def execute(library: RuntimeModule, device: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """`main` in a plain virtual machine, on any of TVM's devices."""
    import tvm

    machine = tvm.relax.VirtualMachine(library, device)
    results = flattened(machine["main"](*(tvm.runtime.tensor(array, device) for array in arrays)))
    return [np.array(result) if isinstance(result, int | float) else result.numpy() for result in results]
