"""Getting our own compiled code, and no other compiler's, into TVM's CUDA modules.

With a driver, TVM asks a callback for each module's code as it builds. Without one it keeps the source, and would
compile that on loading; `with_compiled_code` puts the code in on the way to a file instead.
"""

import contextlib
import io
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi

from tcsched._relax.codegen.host import device_stub
from tcsched._runtime.kernel import Kernel
from tcsched._toolchain.nvrtc import compile_cuda, fatbin

_callback_lock = threading.RLock()
_LENGTH = struct.Struct("<Q")


class DeviceCode:
    """The fatbin of each CUDA source in one model. A kernel's is exactly its cubin and PTX."""

    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._kernels: dict[str, Kernel] = {}

    def image(self, source: str) -> bytes:
        built = self._kernels.get(source) or compile_cuda(source, self._arch)
        return fatbin(built.ptx, built.cubin, self._arch)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return _callback("tvm_callback_cuda_compile", lambda source, *_: bytearray(self.image(source)))

    def module_of(self, kernel: Kernel, target: Any) -> Any:
        """TVM's code generator is the only maker of CUDA modules, so it is given stubs, and their text is replaced."""
        self._kernels[kernel.source] = kernel
        stubs = tvm.IRModule({launch.name: device_stub(launch) for launch in kernel.launches})
        with self.compiling(), _callback("tvm_callback_cuda_postproc", lambda *_: kernel.source):
            return tvm.get_global_func("target.build.cuda")(stubs, target)

    def with_compiled_code(self, root: Any) -> bytes:
        """The tree of modules as TVM serialises it into a library, with code in place of every CUDA source."""
        packed = io.BytesIO(tvm.get_global_func("runtime.ModulePackImportsToTensor")(root).numpy())
        _read_length(packed)
        # Two lists of numbers describe the tree. Then each module has its kind and, unless it is host code, its bytes.
        tree = [_read_field(packed, _LENGTH.size) for _ in range(2)]
        parts = [_LENGTH.pack(len(numbers) // _LENGTH.size) + numbers for numbers in tree]
        sources = {module.inspect_source() for module in root._collect_from_import_tree(lambda m: m.kind == "cuda")}
        for _ in range(len(tree[0]) // _LENGTH.size - 1):
            kind = _read_field(packed)
            parts.append(_field(kind))
            if kind != b"_lib":
                content = _read_field(packed)
                parts.append(_field(self._compiled(content, sources) if kind == b"cuda" else content))
        return _field(b"".join(parts))

    def _compiled(self, module: bytes, sources: set[str]) -> bytes:
        """A CUDA module is its format, its functions' signatures, and its code."""
        head = _field(b"cuda")
        if not module.startswith(head):
            return module
        source = next(source for source in sources if module.endswith(_field(source.encode())))
        signatures = module[len(head) : -len(_field(source.encode()))]
        return _field(b"cubin") + signatures + _field(self.image(source))


@contextlib.contextmanager
def _callback(name: str, function: Callable[..., Any]) -> Iterator[None]:
    with _callback_lock:
        before = tvm.get_global_func(name, allow_missing=True)
        tvm.register_global_func(name, function, override=True)
        try:
            yield
        finally:
            if before is None:
                tvm_ffi.remove_global_func(name)
            else:
                tvm.register_global_func(name, before, override=True)


def _field(content: bytes) -> bytes:
    return _LENGTH.pack(len(content)) + content


def _read_length(stream: io.BytesIO) -> int:
    return _LENGTH.unpack(stream.read(_LENGTH.size))[0]


def _read_field(stream: io.BytesIO, item_bytes: int = 1) -> bytes:
    return stream.read(_read_length(stream) * item_bytes)
