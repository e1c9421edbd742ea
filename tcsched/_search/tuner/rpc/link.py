"""One session with one server. These functions run in a worker, since TVM's RPC calls cannot be given up on."""

import io
import json
import tarfile
import zipfile
from typing import Any

from tcsched._base.errors import Failed
from tcsched._cuda.driver import LocalDevice
from tcsched._cuda.tvm_runtime import prepare_tvm
from tcsched._runtime.kernel import Kernel, kernel_to_json
from tcsched._search.tuner.portable import add_code
from tcsched._search.tuner.rpc.service import DESCRIBE, RUN
from tcsched._search.tuner.trial import Outcome
from tcsched._tvm.without_pytorch import hide_pytorch

_CODE, _LOADER = "tcsched-runner.zip", "tcsched-loader.tar"
# A stock server loads native modules only. This one, which the server compiles as it does TVM's own uploads, has the
# server's Python import the uploaded code. A session's working folder is where its uploads go.
_LOADER_SOURCE = f"""\
extern "C" {{
int PyGILState_Ensure(void);
void PyGILState_Release(int);
int PyRun_SimpleStringFlags(const char*, void*);

int __tvm_ffi_start(void*, void*, int, void*) {{
  int state = PyGILState_Ensure();
  PyRun_SimpleStringFlags(
      "import os, sys\\n"
      "sys.path.insert(0, os.path.abspath('{_CODE}'))\\n"
      "for name in [name for name in sys.modules if name.split('.')[0] == 'tcsched']: del sys.modules[name]\\n"
      "from tcsched._search.tuner.rpc.service import register\\n"
      "register()\\n",
      nullptr);
  PyGILState_Release(state);
  return 0;
}}
}}
"""

_held: dict[str, Any] = {}  # this worker's session, which ends with the process


class LinkFailed(Failed):
    """The tracker or the server did not do its part."""


def count_servers(host: str, port: int, key: str) -> tuple[int, int, list[str]]:
    """How many servers have the key, how many of those are free, and every key that the tracker knows."""
    try:
        summary = _tracker(host, port).summary()
    except (OSError, RuntimeError, ValueError) as error:
        raise LinkFailed(_last_line(error)) from None
    keys = [server["key"].removeprefix("server:") for server in summary["server_info"]]
    return keys.count(key), summary["queue_info"].get(key, {}).get("free", 0), sorted(set(keys))


def open_session(host: str, port: int, key: str) -> LocalDevice:
    """Waits for a free server."""
    try:
        session = _tracker(host, port).request(key)
        session.upload(bytearray(_code()), _CODE)
        session.upload(bytearray(_loader()), _LOADER)
        session.load_module(_LOADER)["start"]()
        answer = json.loads(session.get_function(DESCRIBE)())
        _held.update(session=session, run=session.get_function(RUN))
    except AttributeError:
        raise LinkFailed("it could not import tcsched's runner; its own output says why.") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise LinkFailed(_last_line(error)) from None
    if "error" in answer:
        raise LinkFailed(answer["error"])
    return LocalDevice(**answer["device"])


def run_in_session(kernel: Kernel, final: bool) -> Outcome:
    if "run" not in _held:
        raise LinkFailed("the session is lost.")
    try:
        return Outcome(*json.loads(_held["run"](json.dumps(kernel_to_json(kernel)), final)))
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        raise LinkFailed(_last_line(error)) from None


def _tracker(host: str, port: int) -> Any:
    hide_pytorch()
    prepare_tvm()
    from tvm import rpc

    return rpc.connect_tracker(host, port)


def _code() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        add_code(archive)
    return buffer.getvalue()


def _loader() -> bytes:
    buffer, source = io.BytesIO(), _LOADER_SOURCE.encode()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("loader.cc")
        member.size = len(source)
        archive.addfile(member, io.BytesIO(source))
    return buffer.getvalue()


def _last_line(error: Exception) -> str:
    return "".join(str(error).strip().splitlines()[-1:]) or type(error).__name__
