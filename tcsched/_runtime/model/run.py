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


@dataclass(frozen=True)
class ModelRun:
    outputs: dict[str, np.ndarray]
    launches: dict[str, int] | None  # by kernel; only the emulator counts them


def run_model(path: Path, inputs: Mapping[str, Any], device: str = "gpu", weights: Path | None = None) -> ModelRun:
    manifest = read_manifest(path)
    read_inputs(manifest, inputs)  # before the wait for loading
    session = open_session(path, manifest, device, cuda_graph=False, checkpoint=weights)
    with Model(manifest, session) as model:
        return ModelRun(
            outputs_of(model, manifest, inputs), session.launches if isinstance(session, EmulatedSession) else None
        )


def outputs_of(model: Model, manifest: Manifest, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Of one call, and then the new value of each input that it writes. The inputs that are given do not change."""
    written = {
        each.name: np.array(inputs[each.name]) for each in manifest.inputs if each.name in manifest.written_inputs
    }
    return model({**inputs, **written}) | written


def checked_inputs(manifest: Manifest, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """Tensors in host memory, as arrays in the model's order."""
    views = read_inputs(manifest, inputs)
    for wanted, view in zip(manifest.inputs, views, strict=True):
        require_host_memory(repr(wanted.name), view)
    return [view.to_array() for view in views]
