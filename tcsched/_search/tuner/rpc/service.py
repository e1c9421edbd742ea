"""The server's side of a session. It runs from an uploaded zip file, inside TVM's RPC server."""

import contextlib
import dataclasses
import functools
import json

from tcsched._base.errors import TcschedError
from tcsched._base.worker import Worker
from tcsched._cuda.driver import local_device
from tcsched._runtime.kernel import kernel_from_json
from tcsched._search.tuner.runners import START_SECONDS, Runner, gpu_runner

DESCRIBE, RUN = "tcsched.rpc.describe", "tcsched.rpc.run"


def register() -> None:
    import tvm_ffi

    tvm_ffi.register_global_func(DESCRIBE, _describe, override=True)
    tvm_ffi.register_global_func(RUN, _run, override=True)


def _describe() -> str:
    try:
        device = _runner().device
    except TcschedError as error:
        return json.dumps({"error": str(error)})
    assert device is not None
    return json.dumps({"device": dataclasses.asdict(device)})


def _run(kernel: str, final: bool) -> str:
    return json.dumps(_runner().run(kernel_from_json(json.loads(kernel)), bool(final)))


@functools.cache
def _runner() -> Runner:
    # The GPU is touched only in workers: TVM's server stops serving for good when a session's process dies.
    with contextlib.closing(Worker()) as worker:
        device = worker.call(local_device, timeout=START_SECONDS)
    return gpu_runner(device)
