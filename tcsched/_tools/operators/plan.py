"""All that is decided once for a kind of call: the workload, its legality, the kernel, and where each tensor goes."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tcsched._base.errors import Refused, unknown
from tcsched._base.locks import ForkSafeLock
from tcsched._cuda.gpus import GPUS, Gpu, describe_local
from tcsched._cuda.tensors.frameworks import Allocator, Framework
from tcsched._cuda.tensors.layout import Layout, Shape
from tcsched._cuda.tensors.view import View, require_host_memory, require_one_stream
from tcsched._runtime.call import DEVICES
from tcsched._runtime.gpu import Device, open_device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.launcher import LoadedKernel
from tcsched._tools.operators.kernels import kernel_for
from tcsched._tools.operators.shapes import Order
from tcsched._workloads.records import Workload

_EMULATED_GPU = GPUS["a100"]

Launcher = Callable[[Sequence[int], Any, Sequence[int]], None]  # takes the addresses, the stream and the extents

_loading = ForkSafeLock()
# Code is never unloaded, since a caller's CUDA graph may hold it. This grows with the layers, not with their lengths.
_loaded: dict[tuple[Device, str], LoadedKernel] = {}


@dataclass(frozen=True, eq=False)
class Family:
    """Operators that take the same tensors."""

    tensors: tuple[str, ...]  # in the order in which a call lists them, with `out` last
    required: int  # how many of them, from the first
    # Refuses what no copy could fix, and raises NeedsCopy for a tensor whose strides no kernel reads.
    check: Callable[["Options", Mapping[str, Layout], Framework], "LegalCall"]


class Options(NamedTuple):
    family: Family
    arguments: tuple[Any, ...]  # the family's own
    out_dtype: Any
    log: str | os.PathLike[str] | None
    device: str


@dataclass(frozen=True)
class LegalCall:
    """A legal call, not yet compiled."""

    workload: Workload
    names: tuple[str, ...]  # the argument that each of the kernel's inputs comes from
    out_shape: Shape  # as the caller sees it
    out_order: Order  # of its axes in memory
    # If a sum has no terms: the shapes of zeros that give the same result, or None for a tensor to leave out.
    zeros: Mapping[str, Shape | None] = field(default_factory=dict)
    # The bytes that each input reaches, if not all of the workload's tensor: a view ends before its last pitch does.
    spans: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Plan:
    launch: Launcher | None  # None if the output is empty
    extents: tuple[int, ...]  # those that the kernel reads at run time
    inputs: tuple[tuple[str, int, int], ...]  # of each: its argument, that one's index among those given, and its bytes
    allocate: Allocator  # gives the output as it lies in memory
    out_axes: tuple[int, ...] | None  # the permutation that gives the caller's view, if one is needed
    out_bytes: int
    workspace_bytes: int
    device: Device | None  # None in the emulator


def out_dtype_of(options: Options, layouts: Mapping[str, Layout]) -> str | None:
    dtype = layouts["out"].dtype if options.out_dtype is None and "out" in layouts else options.out_dtype
    return dtype_name(dtype) if dtype else None


def make_plan(call: LegalCall, options: Options, framework: Framework, layouts: Mapping[str, Layout]) -> Plan:
    workload, first = call.workload, next(iter(layouts.values()))
    sizes = call.spans or tuple(tensor.nbytes_at({}) for tensor in workload.inputs)
    device = None if first.gpu is None else open_device(first.gpu)
    launch, extents, workspace_bytes = None, {}, 0
    if 0 not in call.out_shape:
        kernel = kernel_for(workload, _gpu_of(device), options.log)
        extents = replace(workload, dynamic=kernel.workload.dynamic).extents
        launch = _load(device, kernel).launch if device else functools.partial(_emulate, kernel, sizes)
        workspace_bytes = kernel.workspace.nbytes_at(extents) if device else 0
    axes = tuple(map(call.out_order.index, range(len(call.out_order))))
    return Plan(
        launch=launch,
        extents=tuple(extents.values()),
        inputs=tuple(zip(call.names, map(list(layouts).index, call.names), sizes, strict=True)),
        allocate=framework.allocator(tuple(call.out_shape[axis] for axis in call.out_order), workload.out),
        out_axes=None if axes == tuple(sorted(axes)) else axes,
        out_bytes=workload.output.nbytes_at({}),
        workspace_bytes=workspace_bytes,
        device=device,
    )


def check_devices(device: str, views: Mapping[str, View]) -> None:
    if device not in DEVICES:
        raise Refused(unknown("device", device, DEVICES))
    first = next(iter(views))
    for name, view in views.items():
        if device == "emulator":
            require_host_memory(name, view)
        elif view.layout.gpu is None:
            raise Refused(f'{name} is on the CPU. Move it to the GPU, or pass device="emulator" to run on the CPU.')
        require_one_stream(first, views[first], name, view)


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of any framework: "float16", np.float16, torch.float16."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _gpu_of(device: Device | None) -> Gpu:
    return describe_local(device.info) if device else _EMULATED_GPU


def _load(device: Device, kernel: Kernel) -> LoadedKernel:
    """Calls that differ only in their strides or options, and threads that race here, share the loaded code."""
    key = device, f"{kernel.workload} {kernel.cubin_hash}"
    with _loading:
        if key not in _loaded:
            _loaded[key] = LoadedKernel(device, kernel)
        return _loaded[key]


def _emulate(
    kernel: Kernel, sizes: Sequence[int], addresses: Sequence[int], stream: None, values: Sequence[int]
) -> None:
    from tcsched._runtime.emulated import emulate

    extents = dict(zip(kernel.workload.dynamic, values, strict=True))
    tensors, arrays = (*kernel.workload.inputs, kernel.workload.output), []
    for tensor, address, size in zip(tensors, addresses, (*sizes, tensors[-1].nbytes_at(extents)), strict=True):
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        whole = np.pad(memory, (0, missing)) if (missing := tensor.nbytes_at(extents) - size) else memory
        arrays.append(whole.view(tensor.dtype).reshape(tensor.shape_at(extents)))
    arrays[-1][...] = emulate(kernel, arrays[:-1], extents=extents).output
