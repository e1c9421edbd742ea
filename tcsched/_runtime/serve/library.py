"""A library in TVM's virtual machine on one GPU. It enqueues work, and leaves all ordering to its caller."""

import errno
import functools
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from tcsched._base.errors import CheckFailed, Failed, Refused, first_line
from tcsched._cuda.fatbin import fatbin
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._cuda.tensors.layout import Layout, contiguous
from tcsched._cuda.tensors.view import View, view_of_array
from tcsched._runtime.gpu import open_device
from tcsched._runtime.model.checksum import UNSET
from tcsched._runtime.model.hosts import linker_for
from tcsched._runtime.model.manifest import FUNCTION, Manifest
from tcsched._runtime.serve.decisions import Decisions
from tcsched._runtime.serve.flags import ErrorFlags
from tcsched._runtime.serve.loaded_weights import load_weights
from tcsched._runtime.serve.memory import ModelMemory
from tcsched._runtime.serve.session import weight_views
from tcsched._tvm import vm
from tcsched._tvm.arrays import tensor_at
from tcsched._tvm.callbacks import compiling_with
from tcsched._tvm.faults import clear_last_error
from tcsched._tvm.runtime import cuda_device, has_cuda
from tcsched._tvm.tensors import flattened

_ALIGNMENT = 64  # what TVM's functions assume of a tensor
_REMEMBERED_WEIGHTS = 128  # sets of them
_REMEMBERED_INPUTS = 1024


def address_in_place(view: View) -> int | None:
    """Its address, if kernels can use it there."""
    return None if view.layout.gpu is None or not view.layout.nbytes or view.address % _ALIGNMENT else view.address


class Library:
    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        ordinal: int,
        before_reallocation: Callable[[], None] = lambda: None,
        checkpoint: Path | None = None,
    ) -> None:
        """`before_reallocation` is told when one of the model's buffers is about to move."""
        if not has_cuda():
            raise Refused("TVM could not load its CUDA runtime. `tcsched doctor` checks the driver and the packages.")
        self.device, self._ordinal = cuda_device(ordinal), ordinal
        self._manifest, self.weights_at = manifest, functools.lru_cache(_REMEMBERED_WEIGHTS)(self._weights_at)
        self._tensor_at = functools.lru_cache(_REMEMBERED_INPUTS)(functools.partial(tensor_at, device=self.device))

        def before_free() -> None:
            open_device(ordinal).check_frees()
            before_reallocation()

        self.memory = ModelMemory(self.device, before_free)
        self._decisions = Decisions(ordinal)

        def compile_source(source: str) -> bytes:
            binary = compile_cuda(source, manifest.arch)
            return fatbin(binary.ptx, binary.cubin, manifest.arch)

        recalls = manifest.reads_conditions and manifest.condition_inputs is not None
        try:
            # In formats 1 and 2, what plain `tvm.compile` exported without a driver is source.
            with tempfile.TemporaryDirectory(prefix="tcsched-") as folder, compiling_with(compile_source):
                self.module, self._callbacks = vm.open_library(_own_copy(path, manifest, Path(folder)), self.memory)
            self.machine = vm.virtual_machine(
                self.module, self.device, self.memory, self._decisions.next if recalls else None
            )
            self._main = self.machine[manifest.body or "main"]
        except (RuntimeError, AttributeError, OSError, tarfile.TarError) as error:
            clear_last_error()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                place = f"in {tempfile.gettempdir()!r}: {error.strerror}. TMPDIR names another folder."
                raise Failed(f"loading {str(path)!r} needs a copy of it {place}") from None
            raise Refused(f"cannot load {str(path)!r}: {first_line(error)}") from None
        # The manifest was read first, and a compile to the same path may have ended since.
        if manifest.checksum != UNSET and f'"checksum": "{manifest.checksum}"' not in self.machine[FUNCTION]():
            raise Refused(f"{str(path)!r} was overwritten while it was being loaded. Load it again.")
        self._weights = load_weights(checkpoint, manifest, self.machine, ordinal) if checkpoint else []
        self._last_arguments = [tvm_ffi.Array([each.tensor for each in self._weights])] if self._weights else []
        self.flags = ErrorFlags(open_device(ordinal).cuda, manifest.errors)
        if manifest.body:
            self._main = functools.partial(self._main, self.flags.tensor)
        self.reads_on_host = vm.reads_tensors_on_host(self.module, manifest.reads_conditions and not recalls)

    def run(
        self,
        arguments: Sequence[Any],
        stream: int,
        storages: Mapping[int, int] | None = None,
        decisions: list[bool] | None = None,
    ) -> list[View]:
        """The results lie in the model's own memory until the next run, but for the `storages` that get an address.

        `decisions` has the conditions of an earlier run with the same shapes and `condition_inputs`, or is given them.
        """
        self._decisions.begin(stream, [] if decisions is None else decisions)
        try:
            with self.memory.in_use(storages or {}), tvm_ffi.use_raw_stream(self.device, stream):
                return list(map(self._view_of, flattened(self._main(*arguments, *self._last_arguments))))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            clear_last_error()
            # The machine keeps its last results. If this run has outgrown their storage, the next would free that,
            # and the next may be a capture.
            self.machine[FUNCTION]()
            if isinstance(error, AssertionError):  # of what a subgraph needs of the sizes
                raise CheckFailed(first_line(error)) from None
            is_mismatch = "match_cast error" in str(error)
            cause = "two tensors have different lengths where it needs equal ones. " * is_mismatch + first_line(error)
            raise Failed(f"the model failed as it ran: {cause}") from None

    def staging(self, index: int, like: Layout) -> View:
        """One of the model's own buffers, with the dtype and shape of `like`. It is valid until that buffer grows.

        The machine keeps its last result, which may be this. If it owned the memory, it could free it during a capture.
        """
        try:
            address = self.memory.staging(index, max(like.nbytes, 1)).data_ptr()
        except RuntimeError as error:
            clear_last_error()
            raise Failed(f"cannot allocate {like.nbytes:,} bytes on the GPU: {first_line(error)}") from None
        layout = contiguous(like.dtype, like.shape, self._ordinal)
        return View(address, layout, self._tensor_at(address, like.shape, like.dtype))

    def borrowed(self, view: View) -> Any | None:
        """A caller's memory as a tensor of TVM's, if kernels can read it in place."""
        return self._tensor_at(view.address, view.layout.shape, view.layout.dtype) if address_in_place(view) else None

    def _weights_at(self, addresses: tuple[int, ...]) -> list[View]:
        """Those that kernels can read in place have a tensor."""
        views = weight_views(self._manifest, addresses, self._ordinal)
        return [View(view.address, view.layout, self.borrowed(view)) for view in views]

    def unload(self) -> None:
        del self.weights_at
        del self._main, self.machine, self._last_arguments, self._weights
        self.memory.clear()
        self.flags.free()
        del self.module

    def _view_of(self, tensor: Any) -> View:
        if not isinstance(tensor, tvm_ffi.Tensor):
            return view_of_array(np.array(tensor))
        gpu = self._ordinal if tensor.device == self.device else None
        return View(tensor.data_ptr(), contiguous(str(tensor.dtype), tuple(tensor.shape), gpu), tensor)


def _own_copy(path: Path, manifest: Manifest, folder: Path) -> Path:
    """A process that loads one path twice keeps the first file's code, and crashes if that file is overwritten."""
    copy = folder / "model.so"
    if path.suffix != ".tar":
        return shutil.copyfile(path, copy)
    objects = []
    with tarfile.open(path) as archive:
        for index, member in enumerate(archive):
            if content := archive.extractfile(member):
                objects.append(folder / f"part{index}{Path(member.name).suffix}")
                with objects[-1].open("wb") as file:
                    shutil.copyfileobj(content, file)
    linker_for(manifest.machine, copy)(str(copy), list(map(str, objects)))
    return copy
