"""A workload with run-time extents also takes the records of the static one, and never the reverse."""

import pytest

from tcsched._cuda.gpus import GPUS
from tcsched._search.strategy.choice import choose
from tcsched._workloads.spec import as_workload
from tests.search.log.records import SPEC, config, record, write

DYNAMIC = f"{SPEC},dynamic=m"


def chosen(spec, folder, *records):
    choice = choose(as_workload(spec), GPUS["a100"], write(folder / f"{len(list(folder.iterdir()))}.jsonl", *records))
    return choice.config if choice.log else None


def test_a_static_record_serves_the_dynamic_workload_of_its_size_alone(tmp_path):
    assert chosen(DYNAMIC, tmp_path, record(config(32))) == config(32)
    assert chosen(DYNAMIC.replace("m=256", "m=255"), tmp_path, record(config(32))) is None


@pytest.mark.parametrize(
    ("own", "logged", "is_used"),
    [
        ("seq_q=1,causal=bottom_right", "seq_q=1", True),
        ("seq_q=2,causal=bottom_right", "seq_q=2", False),
        ("seq_q=1,causal=top_left", "seq_q=1", False),
        ("seq_q=40,causal=bottom_right,window=40", "seq_q=40,causal=top_left,empty_rows=nan", True),
        ("seq_q=40,causal=bottom_right,window=39", "seq_q=40,causal=top_left", False),
    ],
)
def test_a_static_record_may_lack_a_diagonal_or_a_window_that_hides_no_key(own, logged, is_used, tmp_path):
    own, logged = (f"attention:b=1,heads=2,seq_kv=40,head_dim=8,{keys}" for keys in (own, logged))
    best = choose(as_workload(logged), GPUS["a100"]).config
    assert chosen(f"{own},dynamic=seq_q+seq_kv", tmp_path, record(best, workload=logged)) == (best if is_used else None)


def test_a_dynamic_record_serves_its_own_workload_and_no_static_one(tmp_path):
    assert chosen(DYNAMIC, tmp_path, record(config(32), workload=DYNAMIC)) == config(32)
    assert chosen(SPEC, tmp_path, record(config(32), workload=DYNAMIC)) is None


def test_the_fastest_of_both_kinds_wins(tmp_path):
    own = record(config(32), 2e-5, workload=DYNAMIC)
    assert chosen(DYNAMIC, tmp_path, own, record(config(64), 1e-5)) == config(64)
    assert chosen(DYNAMIC, tmp_path, own, record(config(64), 3e-5)) == config(32)


def test_a_static_pass_does_not_clear_a_failure_of_the_dynamic_kernel(tmp_path):
    failure = record(config(64), status="timeout", workload=DYNAMIC)
    assert chosen(DYNAMIC, tmp_path, failure, record(config(64), 1e-5), record(config(32), 2e-5)) == config(32)
