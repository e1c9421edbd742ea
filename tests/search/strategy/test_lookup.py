import pytest
from hypothesis import given
from hypothesis import strategies as st

import tcsched
from tcsched._base.errors import IllegalWorkload, Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._search.log.read import Log
from tcsched._search.strategy.choice import choose, count_hits
from tcsched._workloads.spec import as_workload
from tests.search.log.records import SPEC, config, record, write


def chosen(log=None, gpu="a100", spec=SPEC):
    return choose(as_workload(spec), resolve_gpu(gpu), log)


def reasons(choice):
    return dict(choice.passed_over)


def test_with_no_record_the_cost_models_best_serves():
    choice = chosen()
    rivals = [one for one in tcsched.space(SPEC, "a100") if one["template"] == "mma"][::25]
    assert (choice.implementation, choice.origin, choice.log) == ("mma", "estimated", None)
    assert choice.seconds == pytest.approx(tcsched.estimate(SPEC, "a100", choice.config))
    assert all(tcsched.estimate(SPEC, "a100", one) >= choice.seconds * 0.9999 for one in rivals)
    assert "priority" in reasons(choice)["wmma"]


def test_turing_takes_wmma():
    choice = chosen(gpu="t4")
    assert choice.implementation == "wmma"
    assert "sm_80" in reasons(choice)["mma"]


def test_on_hopper_the_estimate_decides_between_wgmma_and_mma():
    large = chosen(gpu="h100", spec="dense:m=4096,n=4096,k=4096")
    assert large.implementation == "wgmma"
    assert "is estimated at" in reasons(large)["mma"]
    small = chosen(gpu="h100", spec="dense:m=16,n=64,k=64")
    best = min(
        tcsched.estimate("dense:m=16,n=64,k=64", "h100", one)
        for one in tcsched.space("dense:m=16,n=64,k=64", "h100")
        if one["template"] != "wmma"
    )
    assert small.seconds == pytest.approx(best)


def test_an_illegal_workload_is_refused_whatever_the_log_says(tmp_path):
    spec = f"{SPEC},dtype=float32"
    with pytest.raises(IllegalWorkload, match="float32"):
        chosen(write(tmp_path / "log", record(workload=spec)), spec=spec)


def test_a_missing_log_is_an_error(tmp_path):
    with pytest.raises(Refused, match="no log at"):
        chosen(tmp_path / "typo.jsonl")


def test_the_order_of_lookup(tmp_path, shipped):
    """Each rung is slower on paper than those below it, and still wins."""
    rungs = [
        ("user", "a10", "measured"),
        ("shipped", "a10", "measured"),
        ("user", "rtx3090", "measured"),
        ("shipped", "rtx3090", "measured"),
        ("user", "a10", "estimated"),
        ("shipped", "a10", "estimated"),
    ]
    tiles = [config(block_m, stages=stages) for block_m in (32, 64) for stages in (2, 3, 4)]
    records = [record(tiles[i], 10.0**-i, gpu=gpu, origin=origin) for i, (_, gpu, origin) in enumerate(rungs)]
    for top, (where, gpu, origin) in enumerate(rungs):
        for name, path in (("user", tmp_path / "log"), ("shipped", shipped / "a10.jsonl")):
            write(path, *(one for one, rung in list(zip(records, rungs, strict=True))[top:] if rung[0] == name))
        choice = chosen(tmp_path / "log", "a10")
        assert (choice.config, choice.origin, choice.log) == (tiles[top], origin, where)
        assert ("rtx3090" in choice.reason) == (choice.seconds is None) == (gpu == "rtx3090")


def test_times_of_different_gpus_are_never_compared(tmp_path):
    log = write(
        tmp_path / "log",
        record(config(32), 9e-5, gpu="rtx4090"),
        record(config(64), 8e-5, gpu="rtx4090"),
        record(config(128), 1e-9, gpu="l4"),
    )
    assert chosen(log, "rtx4090").config == chosen(log, "sm_89").config == config(64)


def test_a_measurement_overrides_priority(tmp_path):
    log = write(tmp_path / "log", record(config(template="wmma"), 1e-5), record(config(), 2e-5))
    assert chosen(log).implementation == "wmma"


def test_a_tuned_estimate_serves_even_if_the_model_prefers_another(tmp_path):
    tile = config(32, template="wmma")
    log = write(tmp_path / "log", record(tile, 1.0, origin="estimated"))
    assert (chosen(log).config, chosen(log, "sm_80").config) == (tile, tile)


def test_logged_estimates_are_ranked_by_the_current_model(tmp_path):
    good, poor = chosen().config, config(256, block_n=128, warps_m=4)
    log = write(tmp_path / "log", record(poor, 1e-9, origin="estimated"), record(good, 1.0, origin="estimated"))
    assert (chosen(log).config, chosen(log).seconds) == (good, pytest.approx(chosen().seconds))


def test_records_are_checked_again_and_passed_over_with_a_reason(tmp_path):
    log = write(
        tmp_path / "log",
        record(config(32), 1e-9, gpu="h100"),
        record(config(block_k=24), 1e-9),
        record(config(256, block_n=256, block_k=128, stages=5), 1e-9),
        record(config(128), status="timeout"),
        record(config(64), 1e-3),
    )
    choice = chosen(log)
    assert choice.config == config(64)
    for line, words in enumerate(["sm_90a", "block_k=24", "shared memory", "timeout"], 1):
        assert words in reasons(choice)[f"log:{line}"]


def test_an_older_templates_measurement_serves_and_is_marked(tmp_path):
    choice = chosen(write(tmp_path / "log", record({"template": "mma", "block_m": 32}, template_version=0)))
    assert (choice.origin, choice.config["block_m"], set(choice.config)) == (
        "measured",
        32,
        {"template", *TEMPLATES["mma"].keys},
    )
    assert "older template" in choice.reason


def test_a_second_timing_replaces_a_lucky_first(tmp_path):
    records = [record(config(32), 1e-5, samples=10), record(config(64), 2e-5, samples=10)]
    assert chosen(write(tmp_path / "log", record(config(32), 3e-5, samples=30), *records)).config == config(64)


@pytest.mark.parametrize("status", ["wrong", "spill", "fault", "build", "crash", "timeout"])
def test_the_model_does_not_pick_a_config_that_failed(tmp_path, status):
    favourite = chosen().config
    assert chosen(write(tmp_path / "log", record(favourite, status=status, origin="estimated"))).config != favourite


def test_a_failure_on_an_older_template_is_cleared_by_a_pass_on_a_newer(tmp_path):
    assert chosen(write(tmp_path / "log", record(status="wrong", template_version=0), record())).config == config()


RECORDS = st.builds(
    record,
    st.sampled_from([config(32), config(64), config(128)]),
    st.floats(1e-7, 1e-3),
    gpu=st.sampled_from(["a10", "rtx3090", "a100"]),
    origin=st.sampled_from(["measured", "estimated"]),
    status=st.sampled_from(["ok", "ok", "ok", "wrong", "spill"]),
)


@given(st.lists(RECORDS, max_size=8))
def test_a_defective_config_or_another_archs_record_never_serves(tmp_path, records):
    choice = chosen(Log(tmp_path / "log", records, []), "a10")
    same_arch = [one for one in records if one.arch == "sm_86"]
    defective = [one.config for one in same_arch if one.status != "ok"]
    sound = [one for one in same_arch if one.config not in defective]
    assert choice.config not in defective
    assert (choice.log == "user") == bool(sound)
    assert (choice.origin == "measured") == any(one.origin == "measured" for one in sound)


def test_hits_and_misses_are_counted(tmp_path, shipped):
    specs = [SPEC, f"{SPEC},epilogue=relu", f"{SPEC},epilogue=bias", f"{SPEC},transpose_b=0"]
    write(shipped / "a100.jsonl", record(workload=specs[1]))
    log = write(tmp_path / "log", record())
    assert count_hits(chosen(log, spec=spec) for spec in specs) == {"hits": 1, "shipped_hits": 1, "misses": 2}


@pytest.mark.parametrize("status", ["timeout", "crash"])
def test_only_a_pass_on_a_gpu_clears_a_failure_on_one(tmp_path, shipped, status):
    emulated, failed = record(origin="estimated"), record(status=status)
    assert chosen(write(tmp_path / "cleared", emulated, failed, record())).config == config()
    assert chosen(write(tmp_path / "both", emulated, failed)).config != config()
    write(shipped / "a100.jsonl", emulated)
    assert chosen().config == config()
    assert chosen(write(tmp_path / "own", failed)).config != config()


@pytest.mark.parametrize("status", ["timeout", "crash", "build"])
def test_a_pass_on_an_older_template_does_not_clear_a_failure_on_a_newer(tmp_path, status):
    log = write(tmp_path / "log", record(template_version=0), record(status=status), record(config(32), 1.0))
    assert chosen(log).config == config(32)
