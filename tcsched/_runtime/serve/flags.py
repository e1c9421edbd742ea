"""The flags by which a model's kernels report an error that depends on values, such as an index out of range."""

import atexit
import ctypes
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcsched._base.errors import CheckFailed, TcschedWarning
from tcsched._cuda.driver import checked
from tcsched._tvm.arrays import tensor_over

_UNFREED: set["ErrorFlags"] = set()


class ErrorFlags:
    """A byte for each message, in page-locked host memory, which kernels write to directly.

    So a call copies and clears nothing, and the host can look without waiting for the GPU.
    """

    def __init__(self, cuda: Any, messages: Sequence[str]) -> None:
        self._cuda, self._messages, self._process = cuda, messages, os.getpid()
        self._address = int(checked(cuda.cuMemAllocHost(len(messages) + 1), "loading"))
        self._bytes = (ctypes.c_uint8 * (len(messages) + 1)).from_address(self._address)
        self._clear()
        self.tensor = tensor_over(np.ctypeslib.as_array(self._bytes))
        if messages:
            _UNFREED.add(self)

    def are_set(self) -> bool:
        return 1 in bytes(self._bytes)

    def take_error(self, when: str = "") -> CheckFailed | None:
        """The first in the model's order, since it may have caused the others. No kernel may be running."""
        if (first := bytes(self._bytes).find(1)) < 0:
            return None
        self._clear()
        return CheckFailed(when + self._messages[first])

    def free(self) -> None:
        _UNFREED.discard(self)
        self._cuda.cuMemFreeHost(self._address)

    def _clear(self) -> None:
        ctypes.memset(self._address, 0, len(self._bytes))


@atexit.register
def _warn_of_unraised_errors() -> None:
    """A program may end after a call that did not wait. A forked child does not have the memory."""
    for flags in list(_UNFREED):
        if flags._process == os.getpid() and (error := flags.take_error("in a model's last calls, ")):
            warnings.warn(str(error), TcschedWarning, stacklevel=1)
