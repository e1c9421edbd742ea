import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

import tcsched
from tcsched._base.dtypes import canonical_dtype
from tcsched._base.errors import Refused
from tcsched._base.worker import Closed, Worker, WorkerDied, WorkerHung
from tests.search.tuner.test_workers import is_gone, wait_until


@pytest.fixture
def worker():
    with contextlib.closing(Worker()) as worker:
        yield worker


def test_it_passes_on_results_and_our_errors_and_dies_of_others(worker):
    first = worker.call(os.getpid, timeout=60)
    with pytest.raises(Refused, match="unknown dtype") as raised:
        worker.call(canonical_dtype, "abacus", timeout=60)
    assert "in canonical_dtype" in str(raised.value.__cause__)
    assert worker.call(os.getpid, timeout=60) == first != os.getpid()
    with pytest.raises(WorkerDied, match="exited with 1: ValueError"):
        worker.call(int, "x", timeout=60)
    second = worker.call(os.getpid, timeout=60)
    worker.close()
    assert second != first and is_gone(second)
    with pytest.raises(Closed):
        worker.call(os.getpid, timeout=60)


def test_it_keeps_what_the_last_call_printed(worker):
    for words in ("first", "second"):
        worker.call(print, words, timeout=60)
        assert worker.output() == f"{words}\n"


def test_a_hang_ends_the_process_and_what_it_started(worker):
    pid = worker.call(os.getpid, timeout=60)
    helper = worker.call(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "60", timeout=60)
    with pytest.raises(WorkerHung):
        worker.call(time.sleep, 60, timeout=0.05)
    wait_until(lambda: is_gone(pid) and is_gone(helper), 20)


def test_a_death_between_calls_is_not_held_against_the_next(worker):
    os.kill(pid := worker.call(os.getpid, timeout=60), signal.SIGKILL)
    wait_until(lambda: not worker.is_running, 20)
    assert worker.call(os.getpid, timeout=60) != pid


def test_another_thread_may_close_it_during_a_call(worker):
    worker.call(os.getpid, timeout=60)
    threading.Timer(0.05, worker.close).start()
    with pytest.raises(Closed):
        worker.call(time.sleep, 60, timeout=30)


def test_the_programs_default_socket_timeout_does_not_reach_it(worker):
    socket.setdefaulttimeout(0.01)
    try:
        assert worker.call(len, bytes(2**22), timeout=60) == 2**22
    finally:
        socket.setdefaulttimeout(None)


KILLED_DURING_A_CALL = """
import os, sys
sys.path.insert(0, sys.argv[1])
from tcsched._base.worker import Worker
worker = Worker(detached=sys.argv[2] == "True")
print(worker.call(os.getpid, timeout=60), flush=True)
worker.call(exec, f"import os, time; os.kill({os.getpid()}, 9); time.sleep(60)", timeout=60)
"""


@pytest.mark.parametrize("detached", [True, False])
def test_it_starts_from_a_zip_file_with_no_packages_and_ends_with_its_parent(tmp_path, detached):
    package = Path(tcsched.__file__).parent
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        for file in (package / "__init__.py", *package.glob("_base/*.py")):
            archive.write(file, file.relative_to(package.parent))
    command = [sys.executable, "-I", "-S", "-c", KILLED_DURING_A_CALL, tmp_path / "code.zip", str(detached)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
    assert parent.returncode == -signal.SIGKILL
    wait_until(lambda: is_gone(pid), 20)
