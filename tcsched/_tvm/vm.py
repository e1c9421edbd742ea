"""Running a library in TVM's virtual machine, on memory that the caller owns.

TVM's own pools are shared by all models and know no streams. They would hand a buffer to a second model while a
kernel, or a CUDA graph, of the first still uses it.
"""

import _ctypes
import ctypes
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tvm_ffi

from tcsched._tvm.aliases import RuntimeModule
from tcsched._tvm.runtime import runtime_function
from tcsched._tvm.tensors import OBJECT_HEADER_BYTES

_ALLOC_STORAGE = "vm.builtin.alloc_storage"
# These copy on the default stream, and wait for it alone.
TENSOR_TO_SHAPE = "vm.builtin.tensor_to_shape"
READING_BUILTINS = {TENSOR_TO_SHAPE, "vm.builtin.to_device", "vm.builtin.call_py_func"}
READ_CONDITION = "vm.builtin.read_if_cond"  # so does this, unless the condition is a number
LIST, LIST_GET, LIST_SET = _LISTS = "ffi.List", "ffi.ListGetItem", "ffi.ListSetItem"  # in which loops keep storage
WRITTEN_IN_PYTHON = "relax.run."  # as `print` is. Only `import tvm` registers these
_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
_AllocWorkspace = ctypes.CFUNCTYPE(_POINTER, _INT, _INT, ctypes.c_uint64, _INT, _INT)
_FreeWorkspace = ctypes.CFUNCTYPE(_INT, _INT, _INT, _POINTER)
_CPU, _CUDA = int(tvm_ffi.DLDeviceType.kDLCPU), int(tvm_ffi.DLDeviceType.kDLCUDA)
_BYTE = tvm_ffi.dtype("uint8")
_NAIVE_ALLOCATOR = 1  # it keeps no pool
_GPU_INDEX, _HOST_INDEX = 0, 1  # among a machine's devices

_registry_lock = threading.Lock()
_alloc_storage = runtime_function(_ALLOC_STORAGE)
read_condition = runtime_function(READ_CONDITION)
_create_view = runtime_function("runtime.TVMTensorCreateView")
_free = ctypes.CFUNCTYPE(None, _POINTER)(("free", ctypes.CDLL(None)))


class _StorageFields(ctypes.Structure):
    """`StorageObj`, from TVM's memory_manager.h. One with no allocator frees nothing."""

    _fields_ = (
        ("data", _POINTER),
        ("size", ctypes.c_size_t),
        ("device_type", _INT),
        ("device_id", _INT),
        ("allocator_type", _INT),
        ("allocator", _POINTER),
    )


def _fields_of(storage: Any) -> _StorageFields:
    return _StorageFields.from_address(storage.__chandle__() + OBJECT_HEADER_BYTES)


def storage_address(storage: Any) -> int:
    return _fields_of(storage).data or 0


@dataclass
class Allocator:
    """Makes storage on a running machine's GPU."""

    machine: Any
    device: Any
    scope: str

    def allocate(self, nbytes: int) -> Any:
        return _alloc_storage(self.machine, tvm_ffi.Shape([nbytes]), _GPU_INDEX, _BYTE, self.scope)

    def borrow(self, address: int, nbytes: int) -> Any:
        """Over memory that it does not own. TVM makes storage only by allocating, so this redirects a host byte's."""
        storage = _alloc_storage(self.machine, tvm_ffi.Shape([1]), _HOST_INDEX, _BYTE, self.scope)
        fields = _fields_of(storage)
        fields.allocator = None
        _free(fields.data)
        fields.data, fields.size, fields.device_type, fields.device_id = address, nbytes, _CUDA, self.device.index
        return storage


class Memory(Protocol):
    def is_in_use_here(self) -> bool:
        """Whether this thread is running the machine that the memory belongs to."""

    def storage(self, nbytes: int, allocator: Allocator) -> Any:
        """Storage for the machine's tensors."""

    def push_workspace(self, nbytes: int) -> int | None:
        """The address of a buffer that one function needs until it returns, or None if there is no room."""

    def pop_workspace(self) -> None: ...


def open_library(path: Path, memory: Memory) -> tuple[RuntimeModule, list[Any]]:
    """The library, and callbacks that must outlive it. Unlike `tvm.runtime.load_module`'s, it can be unloaded."""
    library = tvm_ffi.load_module(str(path), keep_module_alive=False)
    handle = ctypes.CDLL(str(path))
    try:
        return library, _redirect_workspaces(handle, memory) if hasattr(handle, "__TVMBackendAllocWorkspace") else []
    finally:
        _ctypes.dlclose(handle._handle)


def _redirect_workspaces(handle: ctypes.CDLL, memory: Memory) -> list[Any]:
    """A library reaches TVM's workspace pool through two function pointers, which TVM fills in on loading."""
    pointers = [_POINTER.in_dll(handle, f"__TVMBackend{verb}Workspace") for verb in ("Alloc", "Free")]
    own_allocate, own_free = _AllocWorkspace(pointers[0].value or 0), _FreeWorkspace(pointers[1].value or 0)

    def allocate(kind: int, ordinal: int, nbytes: int, *dtype: int) -> int | None:
        return memory.push_workspace(nbytes) if kind == _CUDA else own_allocate(kind, ordinal, nbytes, *dtype)

    def free(kind: int, ordinal: int, address: int) -> int:
        if kind != _CUDA:
            return own_free(kind, ordinal, address)
        memory.pop_workspace()
        return 0

    callbacks = [_AllocWorkspace(allocate), _FreeWorkspace(free)]
    for pointer, callback in zip(pointers, callbacks, strict=True):
        pointer.value = ctypes.cast(callback, _POINTER).value
    return callbacks


def virtual_machine(
    library: RuntimeModule, device: Any, memory: Memory, decide: Callable[[Any], bool] | None = None
) -> Any:
    """`decide` is given the condition of each branch, if that is a tensor.

    A machine looks its builtins up once, when it is made, so they are replaced only for that long.
    """

    def allocate(machine: Any, shape: Any, device_index: int, dtype: Any, scope: str) -> Any:
        # Another thread may have made a machine of its own in the meantime.
        if device_index != _GPU_INDEX or not memory.is_in_use_here():
            return _alloc_storage(machine, shape, device_index, dtype, scope)
        nbytes = math.prod(shape) * tvm_ffi.dtype(dtype).itemsize  # an instrumented machine passes its name
        return memory.storage(nbytes, Allocator(machine, device, scope))

    def read(condition: Any) -> bool:
        if decide and isinstance(condition, tvm_ffi.Tensor) and memory.is_in_use_here():
            return decide(condition)
        return read_condition(condition)

    if any(name.startswith(WRITTEN_IN_PYTHON) for name in _functions_of(library)):
        import tvm.relax  # noqa: F401

    machine = library["vm_load_executable"]()
    with _registry_lock:
        tvm_ffi.register_global_func(_ALLOC_STORAGE, allocate, override=True)
        tvm_ffi.register_global_func(READ_CONDITION, read if decide else read_condition, override=True)
        try:
            machine["vm_initialization"](_CUDA, device.index, _NAIVE_ALLOCATOR, _CPU, 0, _NAIVE_ALLOCATOR)
            return machine
        finally:
            tvm_ffi.register_global_func(_ALLOC_STORAGE, _alloc_storage, override=True)
            tvm_ffi.register_global_func(READ_CONDITION, read_condition, override=True)


def reads_tensors_on_host(library: RuntimeModule, reads_conditions: bool) -> bool:
    """Whether the host looks at values as the model runs, as it must for a shape that depends on them."""
    return any(
        name in READING_BUILTINS or (reads_conditions and name == READ_CONDITION)
        if name.startswith("vm.builtin.")
        else not library.implements_function(name, True) and tvm_ffi.get_global_func(name, allow_missing=True)
        for name in _functions_of(library)
        if name not in _LISTS
    )


def _functions_of(library: RuntimeModule) -> list[str]:
    """Those that its bytecode defines or calls."""
    return library["stats"]().rpartition("Globals (#")[2].partition("[")[2].rpartition("]")[0].split(", ")


def view_as(tensor: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """The start of a contiguous tensor's memory, as a compact tensor of this shape and dtype."""
    return _create_view(tensor, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), 0)
