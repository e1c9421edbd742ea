"""A model in the emulator. It lives in a process on the mock driver, which all models for one GPU share."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Failed
from tcsched._cuda.gpus import Gpu, stored_gpu
from tcsched._cuda.tensors.layout import Layout
from tcsched._cuda.tensors.view import View, view_of_array
from tcsched._runtime.model.checkpoint import checkpoint_version
from tcsched._runtime.model.manifest import Manifest, read_manifest
from tcsched._runtime.serve.session import Place, weight_views
from tcsched.emulator._driver import MockProcess, launch_counts

_process_for = functools.cache(MockProcess)
_keys = itertools.count()
_SESSIONS: dict[int, Any] = {}  # in the mock driver's process


def emulated_gpu(manifest: Manifest) -> Gpu:
    return stored_gpu(manifest.gpu, manifest.arch)


class EmulatedSession:
    gpu: int | None = None

    def __init__(self, path: Path, manifest: Manifest, cuda_graph: bool, checkpoint: Path | None = None) -> None:
        self._process, self._key = _process_for(emulated_gpu(manifest)), next(_keys)
        self._source = path.resolve(), manifest, cuda_graph, checkpoint and checkpoint.absolute()
        self._checkpoint_version = checkpoint and checkpoint_version(checkpoint)
        self.launches: dict[str, int] = {}  # of the last call, by kernel
        self._written = [at for at, each in enumerate(manifest.inputs) if each.name in manifest.written_inputs]
        self._has_advanced = False  # whether its state is no longer what loading gives
        self._process.call(_open, self._key, *self._source)

    def reset(self) -> None:
        self._process.call(_reset, self._key)
        self._has_advanced = False

    def call(
        self, inputs: Sequence[View], place: Place, stream: int | None, wait: bool, weights: tuple[int, ...] = ()
    ) -> None:
        inputs = [*inputs, *weight_views(self._source[1], weights, None)]
        with self._process.lock:
            if not self._process.call(_is_open, self._key):  # the process is new after a fork, or any model's fault
                path, manifest, _, checkpoint = self._source
                if self._has_advanced:
                    raise Failed("the emulator has restarted, and the model's state is lost. Call reset().")
                if read_manifest(path) != manifest:
                    raise Failed(f"the emulator has restarted, and {str(path)!r} has changed. Load it again.")
                if checkpoint and checkpoint_version(checkpoint) != self._checkpoint_version:
                    raise Failed(f"the emulator has restarted, and {str(checkpoint)!r} has changed. Load it again.")
                self._process.call(_open, self._key, *self._source)
            try:
                given = [view.to_array() for view in inputs]
                arrays, written, self.launches = self._process.call(_call, self._key, given, self._written)
            except Failed:
                if self._process.is_running and self._process.call(_has_faulted, self._key):
                    self._process.stop()
                raise
        self._has_advanced = bool(self._source[1].state)
        for at, array in zip(self._written, written, strict=True):
            ctypes.memmove(inputs[at].address, array.ctypes.data, array.nbytes)
        results = list(map(view_of_array, arrays))
        for target, result in zip(place([each.layout for each in results]), results, strict=True):
            ctypes.memmove(target.address, result.address, result.layout.nbytes)

    def close(self) -> None:
        self._process.call_later(_close, self._key)


def _open(key: int, path: Path, manifest: Manifest, cuda_graph: bool, checkpoint: Path | None) -> None:
    from tcsched._runtime.serve.gpu import GpuSession

    _SESSIONS[key] = GpuSession(path, manifest, 0, cuda_graph, checkpoint)


def _is_open(key: int) -> bool:
    return key in _SESSIONS


def _reset(key: int) -> None:
    if _is_open(key):
        _SESSIONS[key].reset()


def _call(
    key: int, arrays: list[np.ndarray], written: list[int]
) -> tuple[list[np.ndarray], list[np.ndarray], dict[str, int]]:
    """The outputs, the inputs that are written, and the launches."""
    outputs: list[np.ndarray] = []

    def place(results: list[Layout]) -> list[View]:
        outputs.extend(np.empty(result.shape, result.dtype) for result in results)
        return list(map(view_of_array, outputs))

    before = launch_counts()
    _SESSIONS[key].call(list(map(view_of_array, arrays)), place, None, True)
    return outputs, [arrays[at] for at in written], dict(launch_counts() - before)


def _has_faulted(key: int) -> bool:
    return _SESSIONS[key].device.has_faulted()


def _close(key: int) -> None:
    if _is_open(key):
        _SESSIONS.pop(key).close()
