"""What DLPack leaves to each framework: its current stream, and how to allocate, copy and permute its tensors."""

import functools
import importlib
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tcsched._base.errors import Refused
from tcsched._cuda.tensors import dlpack
from tcsched._cuda.tensors.layout import REMEMBERED_LAYOUTS, Layout, Shape
from tcsched._cuda.tvm_runtime import load_tvm_runtime
from tcsched._tvm.faults import abandon_gpu_tensors_at_exit
from tcsched._tvm.runtime import cuda_device, load_runtime
from tcsched._tvm.tensors import allocator_like, copy_tensor, dltensor_address, synchronize, uploaded

Allocator = Callable[[Any], Any]  # from a tensor to a new one on its device


class Framework:
    """Any DLPack producer. Its stream is unknown, so a call runs on the default one and waits for the result."""

    name = "DLPack"
    has_streams = False
    is_immutable = False
    can_permute = True
    aborts_if_a_free_fails = False
    advice_on_dtypes = ""

    def __init__(self) -> None:
        self.layouts: dict[Hashable, Layout] = {}  # by the keys that `inspect` gives
        self.allocator = functools.lru_cache(REMEMBERED_LAYOUTS)(self._allocator)

    def inspect(self, tensor: Any) -> tuple[int, Any, Any]:
        """What every call needs: the address, a key that fixes the layout, and any capsule that owns the memory."""
        capsule = self._export(tensor)
        return *dlpack.read_capsule(capsule), capsule

    def remember_layout(self, key: Hashable, tensor: Any) -> Layout:
        if len(self.layouts) >= REMEMBERED_LAYOUTS:
            self.layouts.clear()
        layout = self.layouts[key] = self._layout(key, tensor)
        return layout

    def address(self, fresh: Any) -> int:
        return self.inspect(fresh)[0]

    def stream(self, gpu: int) -> int:
        """The stream to launch on."""
        return dlpack.LEGACY_DEFAULT_STREAM

    def zeros(self, like: Any, shape: Shape, dtype: str) -> Any:
        return self._make("zeros", like, shape, dtype)

    def workspace(self, like: Any, nbytes: int, stream: int | None) -> Any:
        """Memory that may be dropped as soon as the launch is enqueued."""
        return self.allocator((nbytes,), "int8")(like)

    def permuted(self, tensor: Any, axes: Shape) -> Any:
        return self._namespace(tensor).permute_dims(tensor, axes)

    def contiguous_copy(self, tensor: Any, shape: Shape, dtype: str) -> Any:
        copy = self.allocator(shape, dtype)(tensor)
        self.assign(copy, tensor)
        return copy

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def _export(self, tensor: Any) -> Any:
        """A capsule. By the protocol, the producer makes the stream that it is given wait until the tensor is ready."""
        stream = dlpack.LEGACY_DEFAULT_STREAM if tensor.__dlpack_device__()[0] in dlpack.ON_GPU else None
        return dlpack.export(tensor, stream)

    def _layout(self, key: Any, tensor: Any) -> Layout:
        return dlpack.layout_of(key)

    def _allocator(self, shape: Shape, dtype: str) -> Allocator:
        return functools.partial(self._make, "empty", shape=shape, dtype=dtype)

    def _make(self, function: str, like: Any, shape: Shape, dtype: str) -> Any:
        """A framework may give another dtype or order than was asked for, and the tensor is written by its address."""
        namespace = self._namespace(like)
        if not hasattr(namespace, dtype):
            raise Refused(f"a {type(like).__name__} cannot hold {dtype}.")
        tensor = getattr(namespace, function)(shape, dtype=getattr(namespace, dtype), device=like.device)
        made = self._layout(self.inspect(tensor)[1], tensor)
        if (made.dtype, made.shape) != (dtype, shape):
            raise Refused(
                f"a new {type(like).__name__} of {dtype}{list(shape)} was asked for, and its framework gave "
                f"{made}.{self.advice_on_dtypes}"
            )
        if made.read_only or not made.is_contiguous:
            raise Refused(f"a new {type(like).__name__} is read-only, or is not stored row by row.")
        return tensor

    def _namespace(self, tensor: Any) -> Any:
        if not hasattr(tensor, "__array_namespace__"):
            raise Refused(
                f"this call needs a new tensor, and a {type(tensor).__name__} has no __array_namespace__ to make "
                "one with. Pass out=, and tensors that need no copy."
            )
        return tensor.__array_namespace__()


class _NumPy(Framework):
    """It is asked directly, since it exports no bfloat16 array through DLPack, and before 2.1 no read-only one."""

    name = "NumPy"

    def inspect(self, tensor: Any) -> tuple[int, Any, Any]:
        address, read_only = tensor.__array_interface__["data"]
        return address, (tensor.dtype, tensor.shape, tensor.strides, read_only), None

    def permuted(self, tensor: Any, axes: Shape) -> Any:
        return tensor.transpose(axes)

    def _layout(self, key: Any, tensor: Any) -> Layout:
        dtype, shape, stride_bytes, read_only = key
        itemsize = dtype.itemsize or 1
        if any(stride % itemsize and extent > 1 for stride, extent in zip(stride_bytes, shape, strict=True)):
            raise Refused("its strides are not multiples of its element's size. Pass a copy.")
        return Layout(str(dtype), itemsize, shape, tuple(each // itemsize for each in stride_bytes), None, read_only)

    def _make(self, function: str, like: Any, shape: Shape, dtype: str) -> Any:
        return getattr(np, function)(shape, dtype)


class _CuPy(Framework):
    name = "CuPy"
    has_streams = True

    def __init__(self) -> None:
        super().__init__()
        self._cupy = importlib.import_module("cupy")

    def stream(self, gpu: int) -> int:
        return self._cupy.cuda.get_current_stream(gpu).ptr

    def permuted(self, tensor: Any, axes: Shape) -> Any:
        return tensor.transpose(axes)

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            super().assign(target, source)

    def _export(self, tensor: Any) -> Any:
        return dlpack.export(tensor, dlpack.NO_SYNCHRONISATION)

    def _make(self, function: str, like: Any, shape: Shape, dtype: str) -> Any:
        with like.device:
            return getattr(self._cupy, function)(shape, dtype)


class _Jax(Framework):
    """JAX shows no stream. The output is a new array, which no one else holds until it has been written."""

    name = "JAX"
    is_immutable = True
    advice_on_dtypes = ' JAX has 64-bit dtypes only after jax.config.update("jax_enable_x64", True).'

    def contiguous_copy(self, tensor: Any, shape: Shape, dtype: str) -> Any:
        return tensor.copy()


class _Torch(Framework):
    """A repeat call asks the tensor itself, which is several times faster than a capsule."""

    name = "PyTorch"
    has_streams = True

    def __init__(self) -> None:
        super().__init__()
        self._torch = torch = importlib.import_module("torch")
        # The public call builds a Stream object, which takes microseconds.
        self._raw_stream = getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
        )

    def inspect(self, tensor: Any) -> tuple[int, Any, Any]:
        if tensor.requires_grad and self._torch.is_grad_enabled():
            raise Refused("it requires a gradient, and tcsched computes none. Call it under torch.no_grad().")
        if tensor.is_neg():
            raise Refused("its memory holds its values negated. Pass tensor.resolve_neg().")
        return tensor.data_ptr(), (tensor.dtype, tensor.shape, tensor.stride(), tensor.device), None

    def address(self, fresh: Any) -> int:
        return fresh.data_ptr()

    def stream(self, gpu: int) -> int:
        return self._raw_stream(gpu)

    def zeros(self, like: Any, shape: Shape, dtype: str) -> Any:
        return like.new_zeros(shape, dtype=getattr(self._torch, dtype))

    def permuted(self, tensor: Any, axes: Shape) -> Any:
        return tensor.permute(axes)

    def _layout(self, key: Any, tensor: Any) -> Layout:
        capsule = self._torch.to_dlpack(tensor.detach())
        return dlpack.layout_of(dlpack.read_capsule(capsule)[1])

    def _allocator(self, shape: Shape, dtype: str) -> Allocator:
        return operator.methodcaller("new_empty", shape, dtype=getattr(self._torch, dtype))


class _Tvm(Framework):
    name = "TVM"
    has_streams = True
    can_permute = False
    aborts_if_a_free_fails = True

    def __init__(self) -> None:
        super().__init__()
        load_tvm_runtime()
        self._ffi = load_runtime()
        self._device = functools.cache(cuda_device)
        self._workspaces: dict[Hashable, list[Any]] = {}
        abandon_gpu_tensors_at_exit()

    def inspect(self, tensor: Any) -> tuple[int, Any, Any]:
        address, fields = dlpack.read_tensor(dltensor_address(tensor))
        return address, fields, None

    def address(self, fresh: Any) -> int:
        return fresh.data_ptr()

    def stream(self, gpu: int) -> int:
        return self._ffi.get_raw_stream(self._device(gpu))

    def zeros(self, like: Any, shape: Shape, dtype: str) -> Any:
        return uploaded(np.zeros(shape, dtype), like.device)

    def workspace(self, like: Any, nbytes: int, stream: int | None) -> Any:
        """TVM has no pool, and a free waits for the GPU, so each thread's workspaces for each stream are all kept."""
        kept = self._workspaces.setdefault((threading.get_ident(), like.__dlpack_device__(), stream), [])
        if not kept or kept[-1].shape[0] < nbytes:
            kept.append(super().workspace(like, max(nbytes, 2 * kept[-1].shape[0] if kept else 0), stream))
        return kept[-1]

    def assign(self, target: Any, source: Any) -> None:
        if not (target.is_contiguous() and source.is_contiguous()):
            raise Refused("TVM cannot copy a strided tensor. Make it contiguous in the framework that it came from.")
        device = source.device
        synchronize(device, self._ffi.get_raw_stream(device))
        copy_tensor(target, source)
        synchronize(device)

    def _allocator(self, shape: Shape, dtype: str) -> Allocator:
        return allocator_like(shape, dtype)


ANY_PRODUCER = Framework()
_BY_PACKAGE: dict[str, type[Framework]] = {
    "torch": _Torch,
    "cupy": _CuPy,
    "jax": _Jax,
    "jaxlib": _Jax,
    "tvm_ffi": _Tvm,
    "numpy": _NumPy,
}
_INSTANCES: dict[type[Framework], Framework] = {Framework: ANY_PRODUCER}
FRAMEWORK_OF_TYPE: dict[type, Framework] = {}


def framework_of(name: str, tensor: Any) -> Framework:
    """The framework of the argument `name`, found from the packages of its class and bases. Nothing new is imported."""
    kind = type(tensor)
    if kind not in FRAMEWORK_OF_TYPE:
        if not (hasattr(tensor, "__dlpack__") and hasattr(tensor, "__dlpack_device__")):
            hint = " Call it outside jax.jit." if "Tracer" in kind.__name__ else ""
            raise Refused(f"{name} must be a tensor with __dlpack__, not {kind.__name__}.{hint}")
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        chosen = next((_BY_PACKAGE[package] for package in packages if package in _BY_PACKAGE), Framework)
        FRAMEWORK_OF_TYPE[kind] = _INSTANCES.get(chosen) or _INSTANCES.setdefault(chosen, chosen())
    return FRAMEWORK_OF_TYPE[kind]
