"""A tuning log that the release wrote opens whole, and gives the same configs."""

import json

import numpy as np
import pytest

import tcsched
from tests.release.models import whole_numbers
from tests.release.support import FIXTURES, narrowed, read_json, read_records, report_of

LOG = FIXTURES / "tuned.jsonl"
RECORDS = read_records(LOG)
BEST = read_json(FIXTURES / "tuned-best.json")["best"]
PASSES = [record for record in RECORDS if record["status"] == "ok"]
FAILURES = [record for record in RECORDS if record["status"] != "ok"]


def contents(records):
    """A migration may raise a record's format, and must keep the rest."""
    return [{key: value for key, value in record.items() if key != "format"} for record in records]


def best_of(folder, *records):
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    (row,) = report_of("log", "best", path)["best"]
    return row


def test_every_field_of_every_record_is_read_and_none_is_a_problem():
    assert narrowed(report_of("log", "show", LOG)["records"], contents(RECORDS)) == contents(RECORDS)
    checked = report_of("log", "check", LOG)
    assert (checked["records"], checked["problems"]) == (len(RECORDS), [])


def test_the_lookup_picks_what_the_release_picked():
    wanted = [{key: row[key] for key in ("workload", "gpu", "records", "config", "origin")} for row in BEST]
    found = report_of("log", "best", LOG)["best"]
    assert narrowed(found, wanted) == wanted
    measured = [
        (row["seconds"], old["seconds"]) for row, old in zip(found, BEST, strict=True) if old["origin"] == "measured"
    ]
    assert measured and all(today == then for today, then in measured)


def test_each_pass_is_picked_when_it_is_alone(tmp_path):
    assert {record["config"]["template"] for record in PASSES} == {"wmma", "mma", "wgmma"}
    for record in PASSES:
        wanted = {key: record[key] for key in ("workload", "gpu", "config", "origin")}
        assert narrowed(best_of(tmp_path, record), wanted) == wanted


@pytest.mark.parametrize("status", ["wrong", "spill", "fault"])
def test_a_defect_still_shuts_its_config_out(tmp_path, status):
    (failure,) = (record for record in FAILURES if record["status"] == status)
    passed = {**failure, "status": "ok", "origin": "measured", "seconds": 1e-6}
    assert narrowed(best_of(tmp_path, passed)["config"], failure["config"]) == failure["config"]
    assert best_of(tmp_path, passed, failure)["config"] is None


def test_a_merge_loses_nothing_and_knows_its_own_copies(tmp_path):
    merged = tmp_path / "merged.jsonl"
    assert report_of("log", "merge", LOG, "-o", merged)["added"] == len(RECORDS)
    assert narrowed(read_records(merged), contents(RECORDS)) == contents(RECORDS)
    assert report_of("log", "merge", LOG, "-o", merged)["added"] == 0


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
def test_a_build_uses_the_logged_split_k_config_and_is_right(gpu):
    spec = "dense:m=72,n=48,k=1024,epilogue=bias+relu"
    (logged,) = (row["config"] for row in BEST if (row["workload"], row["gpu"]) == (spec, gpu))
    kernel = tcsched.build(spec, gpu, log=LOG)
    assert (narrowed(kernel.config, logged), kernel.origin, len(kernel.launches)) == (logged, "measured", 2)
    x, w, bias = whole_numbers((72, 1024)), whole_numbers((48, 1024), seed=1), whole_numbers(48, seed=2)
    expected = np.maximum(x.astype(np.float64) @ w.T + bias, 0)
    np.testing.assert_array_equal(kernel(x, w, bias, device="emulator"), expected)
