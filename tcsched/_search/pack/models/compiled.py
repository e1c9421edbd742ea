"""Running a pack's compiled model, in a worker of its own that has neither TVM's Python nor PyTorch."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import CheckFailed, Failed
from tcsched._cuda.driver import DEFAULT_CUDA, MOCK_DRIVER_VARIABLE
from tcsched._runtime.gpu import open_device
from tcsched._runtime.timing import captured
from tcsched._search.pack.models.records import LIBRARY_FILE, RUNTIME_FOLDER, Case, PackedModel
from tcsched._search.pack.models.timing import median_seconds
from tcsched._tvm.c_abi import Runtime, Tensor

# The machine holds a call's results during the next, so only the third call allocates nothing, as a capture must.
_CALLS_BEFORE_CAPTURE = 2


class _LoadedModel:
    def __init__(self, unpacked: Path, model: PackedModel) -> None:
        self._model, self._device = model, open_device()
        try:
            if MOCK_DRIVER_VARIABLE not in os.environ:  # the mock driver has its own
                ctypes.CDLL(str(unpacked / RUNTIME_FOLDER / f"libcudart.so.{DEFAULT_CUDA}"))
            self._runtime = runtime = Runtime(unpacked / RUNTIME_FOLDER)
        except OSError as error:
            raise Failed(f"the pack's runtime does not load here: {error}") from None
        self._machine = runtime.start_machine(unpacked / model.folder / LIBRARY_FILE)
        self._device.synchronize(0)  # TVM has copied the library's constants on the default stream
        runtime.use_stream(self._device.stream)
        weights = list(map(self._transformed, model.transforms))
        self._last_arguments = [runtime.array(weights)] if weights else []

    def _transformed(self, transform: dict[str, Any]) -> Any:
        sources = [self._uploaded(self._model.weight(index)) for index in transform["inputs"]]
        if transform["function"] is None:
            return sources[0]
        result = self._runtime.function_of(self._machine, transform["function"])(*sources)
        self._device.synchronize()  # before the sources are freed
        return result

    def _uploaded(self, array: np.ndarray) -> Tensor:
        tensor = self._runtime.empty(array.shape, array.dtype.name)
        self._device.upload(tensor.address, array)
        return tensor

    def run(self, case: Case) -> tuple[list[np.ndarray], float | None]:
        device, body = self._device, self._runtime.function_of(self._machine, self._model.body)
        flags = self._uploaded(np.zeros(len(self._model.errors) + 1, np.uint8))
        # These calls get other inputs, so that only the CUDA graph's own results can pass the check.
        inputs = list(map(self._uploaded, case.drawn(seed=1)))
        call = functools.partial(body, flags, *inputs, *self._last_arguments)
        for _ in range(_CALLS_BEFORE_CAPTURE):
            call()
        for tensor, array in zip(inputs, case.drawn(), strict=True):
            device.upload(tensor.address, array)
        results: list[Tensor] = []
        with captured(device, [lambda: results.extend(self._runtime.tensors_in(call()))]) as replay:
            replay()
            seconds = None if device.info.is_mock else median_seconds(device, replay)
            outputs = [device.download(each.address, each.shape, each.dtype) for each in results]
        if raised := np.flatnonzero(device.download(flags.address, flags.shape, flags.dtype)).tolist():
            raise CheckFailed(f"on random inputs, {self._model.errors[raised[0]]}")
        return outputs, seconds


_LOADED: dict[str, _LoadedModel] = {}


def run_compiled(unpacked: Path, model: PackedModel, case: Case) -> tuple[list[np.ndarray], float | None]:
    """The outputs of a call that is replayed as a CUDA graph, and its seconds, which the mock driver does not give."""
    with open_device().current():
        if model.folder not in _LOADED:
            _LOADED[model.folder] = _LoadedModel(unpacked, model)
        return _LOADED[model.folder].run(case)
