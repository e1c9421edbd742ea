import numpy as np
import pytest

import tcsched
from tcsched import strategy
from tcsched._base.errors import IllegalWorkload, Refused
from tests.search.log.records import SPEC, config, record, write
from tests.search.strategy.test_lookup import chosen, reasons


def test_a_registered_implementation_serves_where_its_condition_holds_until_undone():
    def skinny(workload, gpu):
        return {"template": "mma", "block_m": 16, "block_n": workload.n // 4}

    handle = strategy.register("dense", "skinny", skinny, condition=lambda workload, gpu: workload.m <= 16)
    with handle:
        kernel = tcsched.build("dense:m=8,n=128,k=32", gpu="a100")
        assert reasons(chosen())["skinny"] == "its condition does not hold."
        assert "skinny" not in strategy.implementations("conv2d")
    assert (kernel.config["block_m"], kernel.config["block_n"], kernel.origin) == (16, 32, "given")
    x, w = (np.arange(rows * 32).reshape(rows, 32) % 5 for rows in (8, 128))
    np.testing.assert_array_equal(kernel(x.astype("float16"), w.astype("float16"), device="emulator"), x @ w.T)
    assert chosen(spec="dense:m=8,n=128,k=32").implementation == "mma"
    handle.undo()  # a second time does nothing
    assert strategy.implementations("dense") == {"tcgen05": 20, "wgmma": 20, "mma": 20, "mma_packed": 20, "wmma": 10}


def test_the_highest_priority_serves_and_then_the_latest():
    with strategy.register("*", "low", config(32), priority=15):
        assert chosen().implementation == "mma"
        with strategy.bar("dense", "mma"):
            assert chosen().implementation == "low"
        with strategy.register("dense", "first", config(64)), strategy.register("dense", "second", config(128)):
            assert chosen().config == config(128)


def test_a_measurement_overrides_a_registered_priority_and_an_estimate_does_not(tmp_path):
    with strategy.register("dense", "mine", config(32)):
        assert chosen(write(tmp_path / "estimated", record(config(64), origin="estimated"))).config == config(32)
        assert chosen(write(tmp_path / "measured", record(config(64)))).config == config(64)


def test_a_registered_config_cannot_get_round_the_rules_or_the_log(tmp_path):
    with strategy.register("dense", "odd", config(block_k=24)), strategy.register("dense", "broken", config(32)):
        choice = chosen(write(tmp_path / "log", record(config(32), status="wrong")))
        with pytest.raises(IllegalWorkload, match="float32"):
            chosen(spec=f"{SPEC},dtype=float32")
    assert choice.implementation == "mma"
    assert "block_k=24" in reasons(choice)["odd"]
    assert "wrong" in reasons(choice)["broken"]


def test_a_pin_beats_the_log_but_takes_its_own_best_record(tmp_path):
    log = write(tmp_path / "log", record(config(), 1e-6), record(config(32, "wmma"), 1e-3))
    with strategy.pin("dense", "wmma"):
        assert chosen(log).config == config(32, "wmma")
        assert reasons(chosen())["mma"] == "wmma is pinned."
    assert chosen(log).config == config()


def test_a_pin_that_cannot_serve_gives_way_and_says_so():
    with strategy.pin("*", "mma"):
        choice = chosen(gpu="t4")
    assert choice.implementation == "wmma"
    assert reasons(choice)["mma"].startswith("it is pinned, but")


def test_a_bar_shuts_out_logged_configs_too(tmp_path):
    log = write(tmp_path / "log", record())
    with strategy.bar("dense", "mma"):
        assert chosen(log).implementation == "wmma"
        with strategy.bar("*", "wmma"), pytest.raises(IllegalWorkload, match="wmma: it is barred"):
            chosen(log)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: strategy.register("dens", "x", {}), "Did you mean 'dense'"),
        (lambda: strategy.register("dense", "mma", {}), "already has"),
        (lambda: strategy.register("dense", "", {}), "needs a name"),
        (lambda: strategy.register("dense", "x", 7), "config is a dict"),
        (lambda: strategy.register("dense", "x", {}, condition=True), "condition is a function"),
        (lambda: strategy.register("dense", "x", {}, priority="high"), "whole number"),
        (lambda: strategy.pin("dense", "wmm"), "Did you mean 'wmma'"),
        (lambda: strategy.bar("dense", None), "unknown dense implementation"),
    ],
)
def test_a_bad_change_is_refused_and_leaves_no_trace(call, words):
    before = strategy.implementations("dense")
    with pytest.raises(Refused, match=words):
        call()
    assert strategy.implementations("dense") == before
