"""A tensor of any framework as an address and a layout. Operators and loaded models read their arguments through it."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._base.errors import Refused, TcschedError, first_line
from tcsched._cuda.tensors.frameworks import ANY_PRODUCER, FRAMEWORK_OF_TYPE, Framework, framework_of
from tcsched._cuda.tensors.layout import Layout, Shape, contiguous

# What frameworks raise for a tensor that they cannot export, such as a sparse, sharded or deleted one.
EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)


@dataclass(slots=True)
class View:
    address: int
    layout: Layout
    tensor: Any = None  # it keeps the memory alive, unless the caller answers for that
    framework: Framework = ANY_PRODUCER
    capsule: Any = None  # a producer may have exported a copy, which this owns

    def contiguous_copy(self, shape: Shape | None = None) -> Any:
        """A tensor of the same framework. With `shape`, it is broadcast to that."""
        return self.framework.contiguous_copy(self.tensor, shape or self.layout.shape, self.layout.dtype)

    def new_tensor(self, layout: Layout) -> "View":
        """An empty one with the dtype and shape of `layout`, of this one's framework and on its device."""
        framework, layout = self.framework, contiguous(layout.dtype, layout.shape, self.layout.gpu)
        tensor = framework.allocator(layout.shape, layout.dtype)(self.tensor)
        return View(framework.address(tensor), layout, tensor, framework)

    def overlaps(self, other: "View") -> bool:
        """Both are contiguous. The host and the GPUs share one address space."""
        end = min(self.address + self.layout.nbytes, other.address + other.layout.nbytes)
        return max(self.address, other.address) < end

    def to_array(self) -> np.ndarray:
        """A copy of a contiguous tensor in host memory."""
        array = np.empty(self.layout.shape, self.layout.dtype)
        ctypes.memmove(array.ctypes.data, self.address, array.nbytes)
        return array


def read_view(name: str, tensor: Any) -> View:
    """`name` is what messages call the tensor."""
    framework = FRAMEWORK_OF_TYPE.get(type(tensor)) or framework_of(name, tensor)
    try:
        address, key, capsule = framework.inspect(tensor)
        layout = framework.layouts.get(key) or framework.remember_layout(key, tensor)
    except TcschedError as error:
        raise Refused(f"cannot use {name}: {error}") from None
    except EXPORT_ERRORS as error:
        raise Refused(f"{name} cannot be read through DLPack: {first_line(error)}") from None
    if not address and layout.nbytes:
        raise Refused(f"{name} has no memory behind it.")
    return View(address, layout, tensor, framework, capsule)


def view_of_array(array: np.ndarray) -> View:
    return read_view("an array", array)


def require_writable(name: str, view: View) -> None:
    if view.layout.read_only or view.framework.is_immutable:
        raise Refused(f"{name} is read-only. Leave it out, and a new tensor is returned.")


def require_one_stream(first_name: str, first: View, name: str, view: View) -> None:
    """A call runs on the current stream of its first tensor, which must be that of the others too."""
    if view.framework is not first.framework:
        raise Refused(
            f"{first_name} is a {first.framework.name} tensor and {name} a {view.framework.name} one, and their "
            "streams may differ. Convert one with its framework's from_dlpack."
        )
    if view.layout.gpu != first.layout.gpu:
        raise Refused(
            f"{first_name} is on GPU {first.layout.gpu} and {name} on GPU {view.layout.gpu}. Move them to one."
        )


def require_host_memory(name: str, view: View) -> None:
    if view.layout.gpu is not None:
        raise Refused(
            f"{name} is on GPU {view.layout.gpu}, and the emulator takes tensors on the CPU. "
            'Copy it, or use device="gpu".'
        )
