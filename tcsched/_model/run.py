"""Running a compiled model, on the GPU or in the emulator. TVM is imported only where the model is loaded."""

import platform
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._cuda import NoGpu, local_device
from tcsched._errors import Failed, Refused, unknown
from tcsched._gpus import GPUS, resolve_gpu
from tcsched._model.manifest import Input, Manifest, read_manifest
from tcsched._runtime.call import DEVICES
from tcsched._tvm.aliases import RuntimeModule


@dataclass(frozen=True)
class ModelRun:
    outputs: dict[str, np.ndarray]
    launches: dict[str, int] | None  # by kernel; only the emulator counts them


def run_model(path: Path, inputs: Mapping[str, Any], device: str = "gpu") -> ModelRun:
    if device not in DEVICES:
        raise Refused(unknown("device", device, DEVICES))
    manifest = read_manifest(path)
    arrays = checked_inputs(manifest, inputs)
    if manifest.machine != platform.machine():
        raise Refused(f"{str(path)!r} is for an {manifest.machine} host, and this one is {platform.machine()}.")
    if device == "emulator":
        from tcsched.emulator._driver import call_on_mock_driver

        gpu = resolve_gpu(manifest.gpu if manifest.gpu in GPUS else manifest.arch)
        outputs, launches = call_on_mock_driver(gpu, _run_and_count, path.resolve(), manifest.arch, arrays)
    else:
        if reason := why_no_gpu(manifest.arch):
            raise Refused(f"{reason} The emulator needs no GPU: use --device emulator.")
        outputs, launches = _run_here(path, manifest.arch, arrays), None
    named = len(set(manifest.outputs)) == len(manifest.outputs) == len(outputs)
    names = manifest.outputs if named else [f"output_{index}" for index in range(len(outputs))]
    return ModelRun(dict(zip(names, outputs, strict=True)), launches)


def why_no_gpu(arch: str) -> str | None:
    """Why this machine cannot run a model that was compiled for `arch`; None if it can."""
    try:
        device = local_device()
    except NoGpu as error:
        return str(error)
    if device.capability != resolve_gpu(arch).capability:
        return f"the model is compiled for {arch}, and the {device.name} is sm_{device.capability}. Use --gpu local."
    return None


def checked_inputs(manifest: Manifest, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """The inputs in the model's order. Nothing is converted: a cast could lose something unasked."""
    names = [wanted.name for wanted in manifest.inputs]
    for name in inputs:
        if name not in names:
            raise Refused(unknown("input", name, names))
    if missing := [wanted for wanted in manifest.inputs if wanted.name not in inputs]:
        raise Refused(f"missing input: {', '.join(f'{each.name!r} ({_described(each)})' for each in missing)}.")
    sizes: dict[str, int] = {}
    arrays = [np.asarray(inputs[name], order="C") for name in names]
    for wanted, array in zip(manifest.inputs, arrays, strict=True):
        if str(array.dtype) != wanted.dtype or not _fits(wanted, array.shape, sizes):
            given = _described(Input(wanted.name, str(array.dtype), list(array.shape)))
            bound = "".join(f", with {axis} = {sizes[axis]}" for axis in wanted.shape or () if axis in sizes)
            raise Refused(f"the input {wanted.name!r} is {given}, and the model takes {_described(wanted)}{bound}.")
    for axis, size in sizes.items():
        low, high = manifest.axes[axis]
        if not (low or 1) <= size <= (high or size):
            limits = f"{low or 1} to {high}" if high else f"{low or 1} or more"
            raise Refused(f"the axis {axis} has size {size}, and the model is compiled for {limits}.")
    return arrays


def _fits(wanted: Input, shape: tuple[int, ...], sizes: dict[str, int]) -> bool:
    if wanted.shape is None:
        return True
    return len(wanted.shape) == len(shape) and all(
        size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        for axis, size in zip(wanted.shape, shape, strict=True)
        if axis is not None
    )


def _described(tensor: Input) -> str:
    axes = ", ".join("?" if axis is None else str(axis) for axis in tensor.shape or ())
    return tensor.dtype if tensor.shape is None else f"{tensor.dtype}[{axes}]"


def _run_and_count(path: Path, arch: str, arrays: list[np.ndarray]) -> tuple[list[np.ndarray], dict[str, int]]:
    from tcsched.emulator._driver import launch_counts

    return _run_here(path, arch, arrays), dict(launch_counts())


def _run_here(path: Path, arch: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
    import tvm

    from tcsched._relax.codegen.device import DeviceCode
    from tcsched._tvm.codegen import compiling_with

    if not tvm.runtime.enabled("cuda"):
        raise Refused("TVM could not load its CUDA runtime. `tcsched doctor` checks the driver and the packages.")
    # A process that loads one path twice keeps the first file's code, and TVM links an archive beside itself.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(path, Path(folder) / ("model.tar" if path.suffix == ".tar" else "model.so"))
        try:
            # What plain `tvm.compile` exports without a driver is source.
            with compiling_with(DeviceCode(arch).image):
                library = tvm.runtime.load_module(str(copy))
        except RuntimeError as error:
            raise Refused(f"cannot load {str(path)!r}: {_first_line(error)}") from None
    try:
        return execute(library, tvm.cuda(), arrays)
    except (RuntimeError, ValueError, TypeError) as error:
        raise Failed(f"the model failed as it ran: {_first_line(error)}") from None


def execute(library: RuntimeModule, device: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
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


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:500]
