"""The device memory of one loaded model. Each call makes its requests in the same order, and gets the same buffers."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tcsched._cuda.driver import CudaError
from tcsched._cuda.tensors.view import View
from tcsched._tvm.tensors import empty
from tcsched._tvm.vm import Allocator, storage_address


class Buffers:
    """Numbered buffers that only grow."""

    def __init__(self, before_free: Callable[[], None]) -> None:
        self._before_free = before_free
        self._held: dict[int, tuple[int, Any]] = {}

    def get(self, index: int, nbytes: int, make: Callable[[int], Any]) -> Any:
        size, buffer = self._held.get(index, (0, None))
        if buffer is None or size < nbytes:
            if buffer is not None:
                self._before_free()
            # A sequence that grows by a token a call must not reallocate each time.
            size = max(nbytes, size + size // 2)
            self._held[index] = size, (buffer := make(size))
        return buffer

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in self._held.values())

    def clear(self) -> None:
        self._held.clear()


class ModelMemory:
    """Intermediate tensors, workspaces, and copies of the inputs that cannot be used in place."""

    def __init__(self, device: Any, before_free: Callable[[], None]) -> None:
        self._device = device
        self._storages, self._workspaces, self._staged = (Buffers(before_free) for _ in range(3))
        self._given: list[tuple[int, int]] = []  # the address and the size of each storage of the last run
        self._in_place: Mapping[int, int] = {}
        self._workspace_depth = 0
        self._thread: int | None = None

    @contextlib.contextmanager
    def in_use(self, in_place: Mapping[int, int]) -> Iterator[None]:
        """For one run of the model. `in_place` gives some storages, by number, an address in the caller's memory."""
        self._given, self._in_place, self._workspace_depth = [], in_place, 0
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None

    def is_in_use_here(self) -> bool:
        return self._thread == threading.get_ident()

    def storage(self, nbytes: int, allocator: Allocator) -> Any:
        if address := self._in_place.get(number := len(self._given)):
            storage = allocator.borrow(address, nbytes)
        else:
            storage = self._storages.get(number, nbytes, allocator.allocate)
        self._given.append((storage_address(storage), nbytes))
        return storage

    def storages_of(self, results: Sequence[View]) -> list[int | None]:
        """The number of the storage that each result of the last run fills. An input or a slice fills none."""
        numbers = {span: number for number, span in enumerate(self._given)}
        return [numbers.get((result.address, result.layout.nbytes)) for result in results]

    def push_workspace(self, nbytes: int) -> int | None:
        self._workspace_depth += 1
        try:
            return self._workspaces.get(self._workspace_depth, max(nbytes, 1), self._allocate).data_ptr()
        except (RuntimeError, CudaError):  # it cannot pass through C, and the caller raises its own
            return None

    def pop_workspace(self) -> None:
        self._workspace_depth -= 1

    def staging(self, index: int, nbytes: int) -> Any:
        return self._staged.get(index, nbytes, self._allocate)

    def _allocate(self, nbytes: int) -> Any:
        return empty((nbytes,), "uint8", self._device)

    @property
    def workspace_bytes(self) -> int:
        return self._storages.nbytes + self._workspaces.nbytes

    def clear(self) -> None:
        for buffers in (self._storages, self._workspaces, self._staged):
            buffers.clear()
