"""Host code as an object file. LLVM ends the whole process if a write fails, so it writes only to memory."""

import errno
import os
import resource
import signal
import warnings

from tcsched._base.errors import Failed
from tcsched._tvm.aliases import RuntimeModule


def object_code(module: RuntimeModule, suffix: str) -> bytes:
    with os.fdopen(os.memfd_create("tcsched-object"), "rb") as memory:
        path = f"/proc/self/fd/{memory.fileno()}"
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY:
            module.write_to_file(path, suffix)
        else:  # the limit holds for a file in memory too
            _write_in_child(module, path, suffix)
        return memory.read()


def _write_in_child(module: RuntimeModule, path: str, suffix: str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of other threads, whose locks the child does not need
        child = os.fork()
    if not child:
        status = 1
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            module.write_to_file(path, suffix)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGXFSZ:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if status:
        raise Failed(f"LLVM could not write the model's host code, and ended with status {status}.")
