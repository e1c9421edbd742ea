"""All that is decided once for a kind of call: the workload, its legality, the kernel, and where each tensor goes."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tcsched._api import build
from tcsched._errors import Refused, unknown
from tcsched._gpus import GPUS, Gpu, describe_device
from tcsched._legality import require_legal
from tcsched._operators.shapes import Reading, from_text_keys, stored_order
from tcsched._runtime.call import DEVICES, call_kernel
from tcsched._runtime.gpu import Device, open_device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.launcher import LoadedKernel
from tcsched._tensors import dlpack
from tcsched._tensors.dlpack import Layout
from tcsched._tensors.frameworks import Framework
from tcsched._workloads.dtypes import BITS
from tcsched._workloads.epilogue import BIAS, STEP_KINDS, Step, parse_epilogue
from tcsched._workloads.gemm.workload import GemmWorkload

TENSORS = ("x", "w", "bias", "residual", "scale", "out")  # the order in which a call lists them
_OPERANDS = {
    kind.operand.argument: kind.operand for kind in STEP_KINDS.values() if kind.operand and kind.operand.argument
}
_EMULATED_GPU = GPUS["a100"]

Launcher = Callable[[Sequence[int], Any], None]  # takes the addresses and the stream

_loading = threading.Lock()
_loaded: dict[tuple[Device, str], LoadedKernel] = {}


class Options(NamedTuple):
    read: Callable[..., Reading]
    window: tuple[Any, ...]  # what `read` takes after the two operands
    epilogue: str | None
    out_dtype: Any
    accumulate: Any
    log: str | os.PathLike[str] | None
    device: str


@dataclass(frozen=True)
class Call:
    """A legal call, not yet compiled."""

    workload: GemmWorkload
    reading: Reading
    names: tuple[str, ...]  # the argument that each of the kernel's inputs comes from


@dataclass(frozen=True, slots=True)
class Plan:
    launch: Launcher | None  # None if the output is empty
    inputs: tuple[tuple[str, int, int], ...]  # of each: its argument, that one's index among those given, and its bytes
    allocate: Callable[[Any], Any]  # gives the output as it lies in memory
    out_axes: tuple[int, ...] | None  # the permutation that gives the caller's view, if one is needed
    out_bytes: int
    workspace_bytes: int
    device: Device | None  # None in the emulator


def check_call(options: Options, layouts: Mapping[str, Layout]) -> Call:
    """Refuses what no copy could fix, and raises NeedsCopy for a tensor whose strides no kernel reads."""
    _check_devices(options.device, layouts)
    for name in ("x", "w"):
        if layouts[name].dtype not in BITS:
            raise Refused(f"{name} is {layouts[name].dtype}: tcsched takes float16 × float16 and int8 × int8 only.")
    reading = options.read(layouts["x"], layouts["w"], *options.window)
    steps = _epilogue(options.epilogue, layouts)
    out_dtype = layouts["out"].dtype if options.out_dtype is None and "out" in layouts else options.out_dtype
    dtypes = {"dtype": layouts["x"].dtype, "weight_dtype": layouts["w"].dtype, "out": out_dtype}
    dtypes = {key: _dtype_name(dtype) for key, dtype in {**dtypes, "accumulate": options.accumulate}.items() if dtype}
    workload = from_text_keys(reading.op, {**reading.keys, **dtypes, "epilogue": "+".join(map(str, steps))})
    assert isinstance(workload, GemmWorkload)
    require_legal(workload)
    names = ("x", "w", *(str(step.operand.argument) for step in steps if step.operand))
    for name, tensor in zip((*names[2:], "out"), (*workload.inputs[2:], workload.output), strict=True):
        if name in layouts:
            _check_tensor(name, layouts[name], tensor.dtype, reading, workload)
    return Call(workload, reading, names)


def make_plan(call: Call, options: Options, framework: Framework, layouts: Mapping[str, Layout]) -> Plan:
    workload, reading = call.workload, call.reading
    device = None if options.device == "emulator" else open_device(layouts["x"].device[1])
    launch, workspace_bytes = None, 0
    if 0 not in reading.out_shape:
        kernel = build(str(workload), _gpu_of(device), log=options.log)
        launch = _load(device, kernel).launch if device else functools.partial(_emulate, kernel)
        workspace_bytes = kernel.workspace_bytes if device else 0
    axes = tuple(map(reading.out_order.index, range(len(reading.out_order))))
    sizes = (tensor.nbytes_at({}) for tensor in workload.inputs)
    return Plan(
        launch=launch,
        inputs=tuple(zip(call.names, map(list(layouts).index, call.names), sizes, strict=True)),
        allocate=framework.allocator(tuple(reading.out_shape[axis] for axis in reading.out_order), workload.out),
        out_axes=None if axes == tuple(sorted(axes)) else axes,
        out_bytes=workload.output.nbytes_at({}),
        workspace_bytes=workspace_bytes,
        device=device,
    )


def _check_devices(device: str, layouts: Mapping[str, Layout]) -> None:
    if device not in DEVICES:
        raise Refused(unknown("device", device, DEVICES))
    for name, layout in layouts.items():
        kind, number = layout.device
        on_cpu = kind in (dlpack.CPU, dlpack.CUDA_HOST)
        if not on_cpu and kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise Refused(f"{name} is on a device of DLPack's kind {kind}, which is not an NVIDIA GPU.")
        if on_cpu and device == "gpu":
            raise Refused(f'{name} is on the CPU. Move it to the GPU, or pass device="emulator" to run on the CPU.')
        if not on_cpu and device == "emulator":
            raise Refused(f"{name} is on GPU {number}, and the emulator takes tensors on the CPU.")
        if not on_cpu and number != layouts["x"].device[1]:
            raise Refused(f"x is on GPU {layouts['x'].device[1]} and {name} on GPU {number}. Move them to one.")


def _epilogue(text: str | None, layouts: Mapping[str, Layout]) -> tuple[Step, ...]:
    if not isinstance(text, str | None):
        raise Refused(f"epilogue is a string, such as 'bias+relu', not {text!r}.")
    steps = parse_epilogue(text or "")
    if BIAS.argument in layouts and not any(step.operand is BIAS for step in steps):
        steps = (Step("bias"), *steps)
    for step in steps:
        if step.operand and step.operand.argument is None:
            raise Refused(f"a call has no argument for the tensors of {step}. Use tcsched.build for it.")
    taken = [step.operand.argument for step in steps if step.operand]
    for name in _OPERANDS:
        if taken.count(name) > 1:
            raise Refused(f"epilogue={text!r} takes {name} twice, and a call has one. Use tcsched.build for it.")
        if name in taken and name not in layouts:
            raise Refused(f"epilogue={text!r} needs the tensor {name}=.")
        if name in layouts and name not in taken:
            raise Refused(f"{name}= was given, but no step takes it. Say where it goes, as in epilogue='{name}+relu'.")
    return steps


def _dtype_name(dtype: Any) -> str:
    """The name of a dtype of any framework: "float16", np.float16, torch.float16."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _check_tensor(name: str, layout: Layout, dtype: str, reading: Reading, workload: GemmWorkload) -> None:
    shape, order = reading.out_shape, reading.out_order
    if name in _OPERANDS and _OPERANDS[name].per_channel:
        # The workload counts axes in the order of memory, and may have merged the leading ones.
        shape, order = (shape[order[workload.channel_axis - len(workload.output_shape)]],), (0,)
    if (layout.dtype, layout.shape) != (dtype, shape):
        raise Refused(f"{name} is {layout.dtype}{list(layout.shape)}, and must be {dtype}{list(shape)} for {workload}.")
    wanted = "contiguous" if order == tuple(sorted(order)) else f"contiguous with its axes in the order {list(order)}"
    stored_order(name, layout, [order], wanted)


def _gpu_of(device: Device | None) -> Gpu:
    return describe_device(device.info.name, device.info.capability, device.info.sms) if device else _EMULATED_GPU


def _load(device: Device, kernel: Kernel) -> LoadedKernel:
    """Calls that differ only in their strides or options, and threads that race here, share the loaded code."""
    key = device, f"{kernel.workload} {kernel.cubin_hash}"
    with _loading:
        if key not in _loaded:
            _loaded[key] = LoadedKernel(device, kernel)
        return _loaded[key]


def _emulate(kernel: Kernel, addresses: Sequence[int], stream: None) -> None:
    *inputs, out = (
        np.ctypeslib.as_array((ctypes.c_uint8 * tensor.nbytes_at({})).from_address(address))
        .view(tensor.dtype)
        .reshape(tensor.shape_at({}))
        for tensor, address in zip((*kernel.workload.inputs, kernel.workload.output), addresses, strict=True)
    )
    out[...] = call_kernel(kernel, inputs, "emulator")
