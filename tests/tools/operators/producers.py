"""DLPack producers on device memory that behave as PyTorch, CuPy and JAX do on a GPU. Use them on the mock driver.

Each keeps the rules that its model has: who owns the stream, which capsule it gives, and what it refuses.
"""

import ctypes
import math
import sys
import types
from unittest import mock

import numpy as np

from tcsched._cuda.tensors.frameworks import framework_of
from tcsched._runtime.gpu import open_device


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Managed(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAMES = {Managed: b"dltensor", Versioned: b"dltensor_versioned"}


class Strided:
    """A view of device memory. A NumPy twin of the allocation does the arithmetic of views."""

    flags, ordinal = 0, 0

    def __init__(self, values, view=None, address=None):
        self._twin = np.array(values, order="C") if view is None else values
        self._view = self._twin if view is None else view
        self._address = address or open_device(self.ordinal).allocate(max(self._twin.nbytes, 16))
        self._exported = []
        self.streams_asked = []
        if view is None and self._twin.size:
            open_device(self.ordinal).upload(self._address, self._twin)

    def viewed(self, take):
        return type(self)(self._twin, take(self._view), self._address)

    def host(self):
        if self._twin.size:
            self._twin[...] = open_device(self.ordinal).download(self._address, self._twin.shape, self._twin.dtype)
        return self._view.copy()

    def __setitem__(self, index, source):
        self.host()
        self._view[index] = source.host()
        open_device(self.ordinal).upload(self._address, self._twin)

    @property
    def _offset(self):
        return self._view.ctypes.data - self._twin.ctypes.data

    def _capsule(self, kind, *, gives_strides=True):
        view, longs = self._view, ctypes.c_int64 * self._view.ndim
        strides = longs(*(stride // view.itemsize for stride in view.strides)) if gives_strides else None
        code, bits = "iuf".index(view.dtype.kind), 8 * view.itemsize
        tensor = DLTensor(
            self._address, (2, self.ordinal), view.ndim, code, bits, 1, longs(*view.shape), strides, self._offset
        )
        self._exported.append(Managed(tensor) if kind is Managed else Versioned((1, 1), None, None, self.flags, tensor))
        return _new_capsule(ctypes.addressof(self._exported[-1]), _NAMES[kind], None)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0, "DLPack forbids the stream 0"
        self.streams_asked.append(stream)
        return self._capsule(Versioned if max_version else Managed)


class OldProducer(Strided):
    """From before DLPack 1.0: it takes no `max_version`, and gives no strides for a compact tensor."""

    def __dlpack__(self, stream=None):
        return self._capsule(Managed, gives_strides=not self._view.flags.c_contiguous)


def _makers(kind):
    return {
        "empty": lambda shape, dtype, device=None: kind(np.full(shape, 77, dtype)),
        "zeros": lambda shape, dtype, device=None: kind(np.zeros(shape, dtype)),
        **{name: name for name in ("float16", "float32", "int8", "int32")},
    }


def _install(name, kind, ordinal, **members):
    """The imitation is importable only while tcsched meets it, since TVM looks for the real PyTorch."""
    kind.__module__, kind.library = name, types.SimpleNamespace(**_makers(kind), **members)
    kind.ordinal = ordinal
    sample = kind(np.zeros(1))
    with mock.patch.dict(sys.modules, {name: kind.library}):
        framework_of("x", sample)
    return kind


def torch_like(stream, ordinal=0):
    class Tensor(Strided):
        is_cuda, requires_grad, device = True, False, f"cuda:{ordinal}"
        dtype = property(lambda self: self._view.dtype)
        shape = property(lambda self: self._view.shape)

        def get_device(self):
            return ordinal

        def is_neg(self):
            return False

        def detach(self):
            return self

        def data_ptr(self):
            return self._address + self._offset if math.prod(self.shape) else 0

        def stride(self):
            return self._view.strides

        def permute(self, axes):
            return self.viewed(lambda view: view.transpose(axes))

        def new_empty(self, shape, dtype):
            return self.library.empty(shape, dtype)

        def new_zeros(self, shape, dtype):
            return self.library.zeros(shape, dtype)

    native = types.SimpleNamespace(_cuda_getCurrentRawStream={ordinal: stream}.__getitem__)
    return _install("torch", Tensor, ordinal, _C=native, to_dlpack=lambda tensor: tensor._capsule(Managed))


def cupy_like(stream, ordinal=0):
    entered = []

    class Device:
        def __enter__(self):
            entered.append(ordinal)

        def __exit__(self, *_):
            entered.pop()

    class ndarray(Strided):
        data, device = types.SimpleNamespace(device_id=ordinal), Device()

        def __setitem__(self, index, source):
            assert entered or ordinal == 0, "CuPy launches on its current device, wherever the array is"
            super().__setitem__(index, source)

        def __dlpack__(self, *, stream=None, max_version=None):
            if stream is None:  # the legacy default stream is to wait for the array
                device = open_device(ordinal)
                with device.current():
                    _, event = device.cuda.cuEventCreate(0)
                    device.cuda.cuEventRecord(event, cuda.get_current_stream().ptr)
                    device.cuda.cuStreamWaitEvent(1, event, 0)
            return super().__dlpack__(stream=stream, max_version=max_version)

        def transpose(self, axes):
            return self.viewed(lambda view: view.transpose(axes))

    cuda = types.SimpleNamespace(get_current_stream=lambda device_id=-1: types.SimpleNamespace(ptr=stream))
    return _install("cupy", ndarray, ordinal, cuda=cuda)


def jax_like(ordinal=0):
    class Array(Strided):
        """Immutable, though its capsule, which has no version, cannot say so."""

        device = f"cuda:{ordinal}"

        def __array_namespace__(self):
            return self.library

        def __dlpack__(self, *, stream=None, max_version=None):
            return super().__dlpack__(stream=stream)

        def __setitem__(self, index, source):
            raise TypeError("JAX arrays are immutable")

        def copy(self):
            return Array(self.host())

    return _install("jax", Array, ordinal, permute_dims=lambda array, axes: Array(array.host().transpose(axes)))
