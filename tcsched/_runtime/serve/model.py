"""`tcsched.load`, and the model that it returns."""

import os
import platform
import re
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tcsched._base.errors import CheckFailed, Refused, TcschedWarning, unknown
from tcsched._base.locks import ForkSafeLock
from tcsched._cuda.driver import NoGpu, local_device, why_no_models
from tcsched._cuda.gpus import resolve_gpu
from tcsched._cuda.tensors.layout import Layout
from tcsched._cuda.tensors.view import View
from tcsched._runtime.model.checkpoint import require_weights_if_apart
from tcsched._runtime.model.manifest import Manifest, TensorInfo, read_manifest
from tcsched._runtime.serve.arguments import InputReader, leading_view, read_targets, target_for
from tcsched._runtime.serve.emulated import EmulatedSession
from tcsched._runtime.serve.session import Session
from tcsched._runtime.serve.written_inputs import strided_written_inputs


def load(
    path: str | os.PathLike[str],
    device: str = "gpu",
    cuda_graph: bool = True,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> "Model":
    """Load a library that `tcsched.compile` wrote. `device` is "gpu", "gpu:1" or "emulator".

    With `cuda_graph`, a call whose shapes recur is replayed as a CUDA graph. `weights` is a safetensors file, or
    the index of its shards, for a library that was compiled with its weights apart.
    """
    if not isinstance(path, str | os.PathLike):
        raise Refused(f"load takes the path of a compiled model, not {type(path).__name__}.")
    if not isinstance(weights, str | os.PathLike | None):
        raise Refused(f"weights is the path of a safetensors file, not {type(weights).__name__}.")
    manifest, checkpoint = read_manifest(Path(path)), None if weights is None else Path(weights)
    return Model(manifest, open_session(Path(path), manifest, device, cuda_graph, checkpoint))


def open_session(
    path: Path, manifest: Manifest, device: str, cuda_graph: bool, checkpoint: Path | None = None
) -> Session:
    require_weights_if_apart(path, manifest, checkpoint)
    ordinal = ordinal_of(device)
    if manifest.machine != platform.machine():
        raise Refused(f"{str(path)!r} is for an {manifest.machine} host, and this one is {platform.machine()}.")
    if ordinal is None:
        return EmulatedSession(path, manifest, cuda_graph, checkpoint)
    if reason := why_no_gpu(manifest.arch, ordinal):
        raise Refused(f'{reason} The emulator needs no GPU: use --device emulator, or device="emulator".')
    from tcsched._runtime.serve.gpu import GpuSession

    return GpuSession(path, manifest, ordinal, cuda_graph, checkpoint)


def ordinal_of(device: str) -> int | None:
    """The number of the GPU that `device` names, or None for the emulator."""
    if device == "emulator":
        return None
    if not (match := re.fullmatch(r"gpu(?::([0-9]{1,4}))?", str(device))):
        raise Refused(unknown("device", device, ("gpu", "gpu:1", "emulator")))
    return int(match[1] or 0)


def why_no_gpu(arch: str, ordinal: int = 0) -> str | None:
    """Why this machine cannot run a model that was compiled for `arch`; None if it can."""
    try:
        device = local_device(ordinal)
    except NoGpu as error:
        return str(error)
    if device.capability != resolve_gpu(arch).capability:
        return f"the model is compiled for {arch}, and the {device.name} is sm_{device.capability}. Use --gpu local."
    return why_no_models(device.driver_version)


def _close_dropped(session: Session) -> None:
    """There is no caller to raise an error to."""
    try:
        session.close()
    except CheckFailed as error:
        warnings.warn(str(error), TcschedWarning, stacklevel=1)


class Model:
    """A loaded model. Threads may share it; their calls run one after another."""

    def __init__(self, manifest: Manifest, session: Session) -> None:
        self.inputs: dict[str, TensorInfo] = {each.name: each for each in manifest.inputs}
        self.outputs: dict[str, TensorInfo] = {each.name: each for each in manifest.outputs}
        self.state: dict[str, TensorInfo] = {each.name: each for each in manifest.state_tensors}
        self._manifest, self._session, self._lock = manifest, session, ForkSafeLock()
        self._reader = InputReader(manifest)
        self._finalizer = weakref.finalize(self, _close_dropped, session)
        self._finalizer.atexit = False  # the process's end frees it all, and a forked child owns none of it

    def __call__(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run once. Inputs and outputs go by the model's own names, and `out` may give tensors for some outputs.

        If all tensors are on the GPU, the work is only enqueued, on their framework's current stream.
        """
        views, targets = self._reader.read(inputs), {} if out is None else read_targets(out)
        if not self._manifest.written_inputs:
            return self._call(views, targets)
        strided = strided_written_inputs(self._manifest, inputs, views, targets)
        outputs = self._call(views, targets)
        for own, copy in strided:
            own.framework.assign(own.tensor, copy.tensor)
        return outputs

    def reset(self) -> None:
        """Put the model's state, such as a cache, back as it was at loading."""
        with self._lock:
            self._require_open()
            self._session.reset()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise Refused("the model has been closed. Load it again.")

    def _call(self, views: list[View], targets: Mapping[str, View], weights: tuple[int, ...] = ()) -> dict[str, Any]:
        leader, on_host = leading_view([*views, *targets.values()], self._session.gpu)
        stream, wait = None, True
        if leader and leader.layout.gpu is not None:
            stream, wait = leader.framework.stream(leader.layout.gpu), on_host or not leader.framework.has_streams
        outputs: dict[str, Any] = {}

        def place(results: list[Layout]) -> list[View]:
            names = self.outputs if len(self.outputs) == len(results) else [f"output_{n}" for n in range(len(results))]
            for name in targets:
                if name not in names:
                    raise Refused(unknown("output", name, names))
            placed = []
            for name, result in zip(names, results, strict=True):
                view = target_for(name, result, targets.get(name), leader)
                outputs[name] = view.tensor
                placed.append(view)
            return placed

        with self._lock:
            self._require_open()
            self._session.call(views, place, stream, wait, weights)
        return outputs

    def close(self) -> None:
        """Wait for the last call, and free the model's memory. Its results stay valid.

        It raises any error in values that a call has left, such as an index out of range.
        """
        with self._lock:
            if self._finalizer.detach():
                self._session.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each.values())) for each in (self.inputs, self.outputs))
        return f"<tcsched model for {self._manifest.gpu}: ({inputs}) -> ({outputs})>"
