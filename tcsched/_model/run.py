"""Running a compiled model once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._model.manifest import Manifest, read_manifest
from tcsched._model.serve.arguments import leading_view, read_inputs
from tcsched._model.serve.emulated import EmulatedSession
from tcsched._model.serve.model import Model, open_session
from tcsched._model.serve.views import to_array
from tcsched._tvm.aliases import RuntimeModule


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
    leading_view(views, None)
    return list(map(to_array, views))


def execute(library: RuntimeModule, device: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """`main` in a plain virtual machine, on any of TVM's devices."""
    import tvm

    machine = tvm.relax.VirtualMachine(library, device)
    return list(_flattened(machine["main"](*(tvm.runtime.tensor(array, device) for array in arrays))))


def _flattened(result: Any) -> Iterator[np.ndarray]:
    if hasattr(result, "numpy"):
        yield result.numpy()
    elif isinstance(result, int | float):
        yield np.array(result)
    elif result is not None:
        for part in result:
            yield from _flattened(part)
