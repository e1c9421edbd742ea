"""The Python host, which launches a kernel on raw addresses. Its devices are a GPU's driver and the emulator."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tcsched._base.errors import Refused
from tcsched._base.sizes import bind
from tcsched._runtime.arguments import ALIGNMENT
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import COUNTER_BYTES, Launch

# It takes the tensors' addresses, followed by that of the counters if there are any, and the stream.
Enqueue: TypeAlias = Callable[[Sequence[int], int], None]

_REMEMBERED_CALLS = 1024  # pairs of a thread and its extents


class Host(ABC):
    """One kernel on one device, which has `sms` SMs. Threads may share it."""

    def __init__(self, kernel: Kernel, sms: int) -> None:
        self.kernel, self._sms = kernel, sms
        self._tensor_names = [tensor.name for tensor in kernel.tensors]
        self._prepared = functools.lru_cache(_REMEMBERED_CALLS)(self._prepare_call)

    def launch(
        self, addresses: Sequence[int], stream: int = 0, extents: Sequence[int] = (), *, again: bool = False
    ) -> None:
        """Enqueue the kernel. `addresses` follows `kernel.tensors`, and `extents` follows `workload.dynamic`.

        With `again`, the workspace is as the same call left it, so its counters need no clearing, as in a model.
        """
        for address in addresses:
            if address % ALIGNMENT or not address:
                name = self._tensor_names[addresses.index(address)]
                raise Refused(f"{name} is at {address:#x}; a kernel needs an address aligned to {ALIGNMENT} bytes.")
        enqueues, counters_start = self._prepared(threading.get_ident(), *extents)
        if counters_start is not None:
            addresses = [*addresses, addresses[-1] + counters_start]
            if not again:
                self._clear_counters(addresses[-1], stream)
        for enqueue in enqueues:
            enqueue(addresses, stream)

    def _prepare_call(self, _thread: int, *extents: int) -> tuple[list[Enqueue], int | None]:
        """The launches, and where the counters start in the workspace if they use them."""
        workload, program = self.kernel.workload, self.kernel.program.alone()
        by_key = dict(zip(workload.dynamic, extents, strict=True))
        launches = program.launches_at(by_key, self._sms)
        for value, greatest in (limit for launch in launches for limit in launch.limits):
            if value > greatest:
                raise Refused(f"at these extents, the kernel for {workload} counts to {value:,}, above {greatest:,}.")
        counters_start = bind(program.workspace_bytes, by_key) - program.counters * COUNTER_BYTES
        uses_counters = any(launch.uses_counters for launch in launches)
        return list(map(self._prepare, launches)), counters_start if uses_counters else None

    @abstractmethod
    def _clear_counters(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def _prepare(self, launch: Launch[int]) -> Enqueue:
        """What the device does for a launch whose sizes are numbers. Only this thread will call the result."""
