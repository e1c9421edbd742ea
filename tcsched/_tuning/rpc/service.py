"""The server's side of a session. It runs from an uploaded zip file, inside TVM's RPC server."""

import contextlib
import functools
import json

from tcsched._errors import TcschedError
from tcsched._runtime.kernel import kernel_from_json
from tcsched._tuning.runners import START_SECONDS, Runner, gpu_runner
from tcsched._tuning.trial import device_facts
from tcsched._tuning.worker import Worker

DESCRIBE, RUN = "tcsched.rpc.describe", "tcsched.rpc.run"


def register() -> None:
    import tvm_ffi

    tvm_ffi.register_global_func(DESCRIBE, _describe, override=True)
    tvm_ffi.register_global_func(RUN, _run, override=True)


def _describe() -> str:
    try:
        return json.dumps({"device": _runner().device})
    except TcschedError as error:
        return json.dumps({"error": str(error)})


def _run(kernel: str, final: bool) -> str:
    return json.dumps(_runner().run(kernel_from_json(json.loads(kernel)), bool(final)))


@functools.cache
def _runner() -> Runner:
    # The GPU is touched only in workers: TVM's server stops serving for good when a session's process dies.
    with contextlib.closing(Worker()) as worker:
        device = worker.call(device_facts, timeout=START_SECONDS)
    return gpu_runner(device)
