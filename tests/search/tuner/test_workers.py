import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tcsched._base.errors import Failed
from tcsched._search.tuner import runners
from tcsched._search.tuner.compiler import Compiler
from tcsched._search.tuner.runners import LocalRunner
from tcsched._search.tuner.session import TuningFailed
from tests.search.log.records import lines
from tests.search.tuner.fakes import (
    PRETEND_A100,
    TINY_SIZE,
    Runner,
    crashing_compiler,
    no_preparation,
    session,
    tiny_space,
    troubled_trial,
)

ROOT = Path(__file__).parents[3]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes(folder):
    file = folder / "processes"
    return list(map(int, file.read_text().split())) if file.exists() else []


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_death_a_hang_and_a_fault_are_logged_and_the_worker_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "_LEAST_TRIAL_SECONDS", 4)
    trial = functools.partial(troubled_trial, tmp_path, {3: "die", 5: "hang", 6: "fault"})
    runner = LocalRunner(trial, PRETEND_A100, prepare=no_preparation)
    report = session(tmp_path / "log", runner, trials=TINY_SIZE, spaces=tiny_space(tmp_path))
    records = lines(tmp_path / "log")[:TINY_SIZE]
    assert [one["status"] for one in records] == ["ok", "ok", "crash", "ok", "timeout", "fault", "ok", "ok"]
    assert "signal 6" in records[2]["detail"]
    pids = processes(tmp_path)[:TINY_SIZE]
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 3, 5, 6, 6]
    assert all(map(is_gone, pids))
    assert report["workloads"][0]["origin"] == "measured"


def test_a_device_that_does_not_open_is_not_held_against_a_candidate(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "_START_ATTEMPTS", 1)
    with pytest.raises(Failed, match="cannot open the GPU"):
        session(tmp_path / "log", LocalRunner(print, PRETEND_A100, prepare=os.abort), trials=1)
    assert lines(tmp_path / "log") == []


def test_a_compiler_that_crashes_costs_only_its_candidates(tmp_path):
    with pytest.raises(TuningFailed, match=r"2 build.*a bug in the compiler"):
        session(tmp_path / "log", Runner(), trials=2, make_builder=lambda gpu: Compiler(gpu, crashing_compiler))


TUNER = """
import functools, sys
from pathlib import Path
from tcsched._search.tuner.runners import LocalRunner
from tests.search.tuner.fakes import PRETEND_A100, session, tiny_space, troubled_trial
folder = Path(sys.argv[1])
runner = LocalRunner(functools.partial(troubled_trial, folder, {4: "hang"}), PRETEND_A100)
session(folder / "log", runner, trials=8, spaces=tiny_space(folder))
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_tuner_keeps_its_finished_records_leaves_no_worker_and_resumes(tmp_path, stop):
    def hear_interrupts():  # a shell's background job starts with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-c", TUNER, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL, preexec_fn=hear_interrupts) as tuner:
        try:
            wait_until(lambda: len(processes(tmp_path)) == 4)
            tuner.send_signal(stop)
            tuner.wait(60)
        finally:
            tuner.kill()
    wait_until(lambda: is_gone(processes(tmp_path)[-1]))
    assert [one["status"] for one in lines(tmp_path / "log")] == ["ok"] * 3
    session(tmp_path / "log", runner := Runner(), trials=8, spaces=tiny_space(tmp_path))
    assert sum(not final for *_, final in runner.calls) == 5
