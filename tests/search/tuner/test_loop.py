import dataclasses
import itertools
import time
from collections import Counter

import pytest

from tcsched import strategy
from tcsched._base.errors import Failed, Refused
from tcsched._kernels.build import build_kernel
from tcsched._runtime.check import check_kernel
from tcsched._search.log.record import config_key
from tcsched._search.strategy.choice import choose
from tcsched._search.tuner.session import TuningFailed
from tcsched._search.tuner.trial import Outcome, emulator_trial
from tcsched._workloads.spec import as_workload
from tests.search.log.records import config, lines, record, write
from tests.search.tuner.fakes import (
    A100,
    DENSE,
    TINY_SIZE,
    Runner,
    device_of,
    empty_kernel,
    pretend_trial,
    session,
    tiny_space,
)

CONV = "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=3x3"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def tiny(tmp_path):
    return tiny_space(tmp_path)


def passing(kernel, final):
    return Outcome("ok")


def first_runs(runner):
    return [config_key(tile) for _, tile, final in runner.calls if not final]


def test_the_fastest_measured_config_is_what_a_build_then_takes(log):
    report = session(log, Runner(), trials=12)
    records = lines(log)
    fastest = min(records, key=lambda one: one["seconds"])
    choice = choose(as_workload(DENSE), A100, log)
    assert (choice.config, choice.origin) == (fastest["config"], "measured")
    assert report["workloads"][0]["config"] == fastest["config"]
    assert len({config_key(one["config"]) for one in records}) == 12
    assert records[0]["versions"]["device"] == "NVIDIA A100"


def test_without_a_gpu_the_best_estimates_are_logged_as_such(log):
    favourite = choose(as_workload(DENSE), A100)
    report = session(log, Runner(passing, device=None))
    assert [(one["origin"], one["status"]) for one in lines(log)] == [("estimated", "ok")] * 3
    assert report["workloads"][0]["seconds"] == pytest.approx(favourite.seconds)


def test_a_mock_driver_never_gives_a_measured_record(log):
    session(log, Runner(device=device_of("A100 (tcsched mock driver)", 80, 108)), trials=2)
    assert {one["origin"] for one in lines(log)} == {"estimated"}


def test_times_are_logged_under_the_gpu_that_gave_them(log):
    report = session(log, Runner(device=device_of("NVIDIA A30", 80, 56)), trials=2)
    assert {one["gpu"] for one in lines(log)} == {report["gpu"]} == {"a30"}
    assert "a30" in choose(as_workload(DENSE), A100, log).reason


def test_a_candidate_with_wrong_values_is_logged_and_never_chosen(log, tmp_path):
    """The cost model's favourite is given real code that leaves out the relu."""
    workload = as_workload("dense:m=32,n=32,k=32,epilogue=relu")
    favourite = choose(workload, A100).config

    def sabotaged(workload, gpu, tile):
        built_for = dataclasses.replace(workload, epilogue=()) if tile == favourite else workload
        return dataclasses.replace(build_kernel(built_for, gpu, tile), workload=workload)

    def fastest_if_wrong(kernel, final):
        checked = emulator_trial(kernel, final)
        return (
            checked._replace(seconds=1e-9 if kernel.config == favourite else 1e-5)
            if checked.status == "ok"
            else checked
        )

    report = session(log, Runner(fastest_if_wrong), str(workload), trials=2, make=sabotaged)
    assert [(one["status"], one["seconds"]) for one in lines(log) if one["config"] == favourite] == [("wrong", None)]
    choice = choose(workload, A100, log)
    assert (choice.origin, report["failures"]) == ("measured", {"wrong": 1})
    assert check_kernel(sabotaged(workload, A100, choice.config)).failure is None


def test_spilling_candidates_are_dropped_unrun_and_more_are_tried(log):
    count = itertools.count()
    runner = Runner(passing, device=None)
    report = session(log, runner, make=lambda *args: empty_kernel(*args, spill_bytes=8 * (next(count) < 4)))
    assert (report["failures"], report["trials"], len(runner.calls)) == ({"spill": 4}, 6, 2)


def test_a_huge_budget_stops_when_the_space_is_used_up(log, tiny):
    runner = Runner()
    row = session(log, runner, trials=10_000, spaces=tiny)["workloads"][0]
    assert (row["trials"], row["untried"]) == (TINY_SIZE, 0)
    assert len(first_runs(runner)) == len(set(first_runs(runner))) == TINY_SIZE


def failing_builder(workload, gpu, tile):
    if tile["stages"] == 2:
        raise Failed("no compiler")
    return empty_kernel(workload, gpu, tile, spill_bytes=4)


@pytest.mark.parametrize("runner", [Runner(), Runner(passing, device=None)])
def test_a_builder_that_always_fails_ends_with_the_failures_by_cause(log, tiny, runner):
    with pytest.raises(TuningFailed, match=r"4 build, 4 spill\. The space is used up") as caught:
        session(log, runner, trials=10_000, spaces=tiny, make=failing_builder)
    assert caught.value.report["failures"] == {"build": 4, "spill": 4}
    # Once the machine is fixed, what it broke is tried again, and what spilled is not.
    assert session(log, runner, trials=10_000, spaces=tiny)["workloads"][0]["config"]["stages"] == 2
    assert {tile["stages"] for _, tile, _ in runner.calls} == {2}


def test_dense_then_conv_into_one_log_with_the_first_batches_failing(log):
    for spec in (DENSE, CONV):
        count = itertools.count()

        def trial(kernel, final, count=count):
            return Outcome("crash", "planted") if next(count) < 12 else pretend_trial(kernel, final)

        report = session(log, Runner(trial), spec, trials=16)
        assert (report["failures"], report["workloads"][0]["origin"]) == ({"crash": 12}, "measured")


def test_a_run_resumes_without_measuring_anything_twice(log):
    runners = [Runner() for _ in range(3)]
    for runner, trials in zip(runners, (5, 9, 9), strict=True):
        session(log, runner, trials=trials)
    assert [len(first_runs(runner)) for runner in runners] == [5, 4, 0]
    assert not set(first_runs(runners[0])) & set(first_runs(runners[1]))
    assert runners[2].calls == []


def test_estimates_and_older_measurements_are_measured_afresh(log):
    session(log, Runner(passing, device=None), trials=2)
    with log.open("a") as file:
        print(record(config(128), 1e-3, workload=DENSE, template_version=0).to_line(), file=file)
    session(log, runner := Runner(), trials=2)
    assert (len(first_runs(runner)), runner.calls[0][1]) == (2, config(128))


def test_finalists_are_timed_again_so_luck_does_not_win(log, tiny):
    lucky = config(32, block_n=32)

    def trial(kernel, final):
        true_seconds = 9e-5 if kernel.config == lucky else 1e-5 * kernel.config["stages"]
        return Outcome("ok", None, 1e-6 if kernel.config == lucky and not final else true_seconds, 0.0, 10 + 20 * final)

    row = session(log, runner := Runner(trial), trials=TINY_SIZE, spaces=tiny)["workloads"][0]
    assert row["seconds"] == 2e-5
    assert (DENSE, row["config"], True) in runner.calls


def test_a_models_trials_follow_its_workloads_shares_of_time(log):
    specs = [DENSE, f"{DENSE},epilogue=relu", f"{DENSE},epilogue=bias"]
    runner = Runner(lambda kernel, final: Outcome("ok", None, 1e-5, 0.0, 10))
    report = session(log, runner, dict(zip(specs, (30, 10, 1), strict=True)), CONV, trials=16)
    heavy, middle, light, alone = (row["trials"] for row in report["workloads"])
    assert (heavy + middle + light, alone) == (48, 16)
    assert heavy > 1.5 * middle > 1.5 * light >= 1.5 * 4


def test_time_ends_a_search_that_has_no_limit_on_trials(log, monkeypatch):
    clock = Counter()
    monkeypatch.setattr(time, "monotonic", lambda: clock["now"])

    def one_second_each(kernel, final):
        clock["now"] += 1
        return pretend_trial(kernel, final)

    session(log, runner := Runner(one_second_each), seconds=50)
    assert len(first_runs(runner)) == 45
    assert 45 < len(runner.calls) <= 50


def test_the_seed_fixes_the_search(tmp_path):
    runs = [Runner() for _ in range(3)]
    for index, (runner, seed) in enumerate(zip(runs, (1, 1, 2), strict=True)):
        session(tmp_path / f"{index}.jsonl", runner, trials=12, seed=seed)
    assert set(first_runs(runs[0])) == set(first_runs(runs[1])) != set(first_runs(runs[2]))


def test_the_tuner_follows_the_registry(log):
    with strategy.register("dense", "mine", config(32, stages=7)), strategy.bar("dense", "mma"):
        session(log, runner := Runner(), trials=3)
    assert [tile["template"] for _, tile, final in runner.calls if not final] == ["mma", "wmma", "wmma"]
    assert runner.calls[0][1] == config(32, stages=7)


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    with pytest.raises(Refused, match="not a tuning log"):
        session(write(tmp_path / "workloads.txt", DENSE), Runner())
    assert (tmp_path / "workloads.txt").read_text() == DENSE + "\n"


def test_a_log_that_fills_its_disk_stops_the_run(log, monkeypatch):
    def fill_up(kernel, final):
        if len(runner.calls) == 3:
            monkeypatch.setattr("os.fsync", no_space)
        return pretend_trial(kernel, final)

    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    with pytest.raises(Failed, match=r'(?s)No space left.*"status":"ok"'):
        session(log, runner := Runner(fill_up), trials=32)
    assert len(lines(log)) == 2
    assert len(runner.calls) <= 4


def test_a_barred_template_is_not_run_for_having_been_the_best_before(tmp_path):
    log, runner = write(tmp_path / "log", record(config(template="wmma"), workload=DENSE, template_version=0)), Runner()
    with strategy.bar("dense", "wmma"):
        session(log, runner, trials=1)
    assert {tile["template"] for _, tile, _ in runner.calls} == {"mma"}
