"""TVM's own tracker and servers, all bound to 127.0.0.1. The servers have the mock driver."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

import tcsched
from tcsched._base.errors import Failed, Refused, TcschedWarning
from tcsched._cuda.gpus import resolve_gpu
from tcsched._search.log.record import config_key
from tcsched._search.tuner.progress import Progress
from tcsched._search.tuner.rpc.link import count_servers
from tcsched._search.tuner.rpc.runner import RemoteRunner, remote_runner
from tcsched.emulator._driver import mock_driver_environment
from tests.search.log.records import lines
from tests.search.tuner.fakes import A100, PRETEND_A100, device_of, real_builder, session, tiny_space
from tests.search.tuner.test_workers import wait_until

HOST, KEY = "127.0.0.1", "lab"
# What `python -m tvm.exec.rpc_tracker` and `rpc_server` start in a second process, which would import TVM again.
TRACKER = f"""
import sys
sys.modules["torch"] = None
from tvm.rpc.tracker import PopenTrackerServerState
tracker = PopenTrackerServerState("{HOST}", 29190, 29290, silent=True)
print(tracker.port, flush=True)
tracker.thread.join()
"""
SERVER = f"""
import multiprocessing, sys
sys.modules["torch"] = None
from tvm.rpc.server import PopenRPCServerState
multiprocessing.set_start_method("fork")
PopenRPCServerState("{HOST}", 29300, 29400, tracker_addr=("{HOST}", int(sys.argv[1])), key="{KEY}").thread.join()
"""


def kill(process):
    """The process and its sessions, which share the group that it was started to lead."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as started:

        def start(script, *args, env=os.environ):
            command = [sys.executable, "-c", script, *map(str, args)]
            options = {"env": {**env, "TMPDIR": str(tmp_path)}, "cwd": tmp_path, "start_new_session": True}
            process = started.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
            started.callback(kill, process)
            return process

        yield start


@pytest.mark.slow
def test_two_servers_share_the_trials_and_the_run_outlives_one(tmp_path, start):
    port = int(start(TRACKER).stdout.readline())
    one_gpu_each = (mock_driver_environment("a100", visible=gpu, exclusive_locks=tmp_path) for gpu in "01")
    servers = [start(SERVER, port, env=environment) for environment in one_gpu_each]
    wait_until(lambda: count_servers(HOST, port, KEY)[1] == 2)

    class Killer(Progress):
        def advance(self, record):
            if len(lines(tmp_path / "log")) == 2:
                kill(servers[0])

    runner, note = remote_runner(f"{HOST}:{port}", KEY, A100, must_measure=False)
    assert (runner.width, note) == (2, None)
    options = {"spaces": tiny_space(tmp_path), "progress": Killer(), "make_builder": real_builder}
    with pytest.warns(TcschedWarning, match="server was lost"):
        report = session(tmp_path / "log", runner, "dense:m=64,n=64,k=64", trials=5, **options)
    records = lines(tmp_path / "log")
    assert [(one["status"], one["origin"]) for one in records] == [("ok", "estimated")] * 5
    assert len({config_key(one["config"]) for one in records}) == 5
    assert "mock driver" in report["device"]
    wait_until(lambda: count_servers(HOST, port, KEY)[:2] == (1, 1))  # the survivor is free again


@pytest.mark.full
def test_a_wrong_key_a_wrong_gpu_and_the_loss_of_every_server(tmp_path, start):
    port = int(start(TRACKER).stdout.readline())
    server = start(SERVER, port, env=mock_driver_environment("a100"))

    def connect(key=KEY, gpu=A100, must_measure=False):
        wait_until(lambda: count_servers(HOST, port, KEY)[1] == 1)
        return remote_runner(f"{HOST}:{port}", key, gpu, must_measure=must_measure)[0]

    with pytest.raises(Refused, match=r"no server with the key 'lap'\. Its keys: lab"):
        connect(key="lap")
    with pytest.raises(Refused, match="it has the A100"):
        connect(gpu=resolve_gpu("h100"))
    with pytest.raises(Refused, match="gives no times"):
        connect(must_measure=True)
    runner = connect()
    kill(server)
    with pytest.warns(TcschedWarning), pytest.raises(Failed, match="every server"):
        session(tmp_path / "log", runner, trials=2)
    assert lines(tmp_path / "log") == []


@pytest.mark.slow
def test_the_servers_driver_chooses_the_cuda(tmp_path, start):
    port = int(start(TRACKER).stdout.readline())
    start(SERVER, port, env=mock_driver_environment("a100", driver_version=12020))
    wait_until(lambda: count_servers(HOST, port, KEY)[1] == 1)
    report = tcsched.tune("dense:m=64,n=64,k=64", "a100", tmp_path / "log", trials=1, rpc=f"{HOST}:{port}", key=KEY)
    (record,) = lines(tmp_path / "log")
    assert (report["cuda"], record["status"], record["versions"]["nvrtc"][:3]) == (12, "ok", "12.")


@pytest.mark.parametrize(("cuda", "width", "driver_version"), [(None, 2, 12020), (12, 2, 12020), (13, 1, 13000)])
def test_kernels_suit_the_oldest_driver_or_its_server_is_left_out(monkeypatch, cuda, width, driver_version):
    devices = [device_of("NVIDIA A100", 80, 108, 12020), PRETEND_A100]
    monkeypatch.setattr(RemoteRunner, "_free_servers", lambda *_: 2)
    monkeypatch.setattr(RemoteRunner, "_open", lambda *_: devices.pop())
    runner, note = remote_runner(f"{HOST}:29190", KEY, A100, must_measure=True, cuda=cuda)
    runner.close()
    assert (runner.width, runner.device.driver_version) == (width, driver_version)
    assert ("supports CUDA 12.2" in (note or "")) == (width == 1)


def test_a_bad_address_or_a_tracker_that_is_down_is_refused_at_once():
    with pytest.raises(Refused, match="host:port"):
        remote_runner(HOST, KEY, A100, must_measure=False)
    with socket.socket() as unlistening:
        unlistening.bind((HOST, 0))
        with pytest.raises(Refused, match="cannot reach the tracker"):
            remote_runner(f"{HOST}:{unlistening.getsockname()[1]}", KEY, A100, must_measure=False)


def test_a_server_with_a_gpu_that_is_too_old_is_left_out(monkeypatch):
    devices = [PRETEND_A100, device_of("Tesla V100", 70, 80)]
    monkeypatch.setattr(RemoteRunner, "_free_servers", lambda *_: 2)
    monkeypatch.setattr(RemoteRunner, "_open", lambda *_: devices.pop())
    runner, note = remote_runner(f"{HOST}:29190", KEY, A100, must_measure=True)
    runner.close()
    assert (runner.width, runner.device, "V100" in note) == (1, PRETEND_A100, True)
