"""A tuning log that a release wrote opens whole, and gives the same configs."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import tcsched
from tests.release.models import whole_numbers
from tests.release.support import RELEASES, narrowed, read_json, read_records, report_of, short_name


@pytest.fixture(params=RELEASES, ids=short_name)
def log(request):
    path = request.param / "tuned.jsonl"
    return SimpleNamespace(
        path=path, records=read_records(path), best=read_json(request.param / "tuned-best.json")["best"]
    )


def contents(records):
    """A migration may raise a record's format, and must keep the rest."""
    return [{key: value for key, value in record.items() if key != "format"} for record in records]


def best_of(folder, *records):
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    (row,) = report_of("log", "best", path)["best"]
    return row


def test_every_field_of_every_record_is_read_and_none_is_a_problem(log):
    assert narrowed(report_of("log", "show", log.path)["records"], contents(log.records)) == contents(log.records)
    checked = report_of("log", "check", log.path)
    assert (checked["records"], checked["problems"]) == (len(log.records), [])


def test_the_lookup_picks_what_the_release_picked(log):
    wanted = [{key: row[key] for key in ("workload", "gpu", "records", "config", "origin")} for row in log.best]
    found = report_of("log", "best", log.path)["best"]
    assert narrowed(found, wanted) == wanted
    measured = [
        (row["seconds"], old["seconds"])
        for row, old in zip(found, log.best, strict=True)
        if old["origin"] == "measured"
    ]
    assert measured and all(today == then for today, then in measured)


def test_each_pass_is_picked_when_it_is_alone(tmp_path, log):
    passes = [record for record in log.records if record["status"] == "ok"]
    assert {record["config"]["template"] for record in passes} == set(
        read_json(log.path.parent / "spaces" / "read-as.json")["sizes"]
    )
    for record in passes:
        wanted = {key: record[key] for key in ("workload", "gpu", "config", "origin")}
        assert narrowed(best_of(tmp_path, record), wanted) == wanted


@pytest.mark.parametrize("status", ["wrong", "spill", "fault"])
def test_a_defect_still_shuts_its_config_out(tmp_path, log, status):
    (failure,) = (record for record in log.records if record["status"] == status)
    passed = {**failure, "status": "ok", "origin": "measured", "seconds": 1e-6}
    assert narrowed(best_of(tmp_path, passed)["config"], failure["config"]) == failure["config"]
    assert best_of(tmp_path, passed, failure)["config"] is None


def test_a_merge_loses_nothing_and_knows_its_own_copies(tmp_path, log):
    merged = tmp_path / "merged.jsonl"
    assert report_of("log", "merge", log.path, "-o", merged)["added"] == len(log.records)
    assert narrowed(read_records(merged), contents(log.records)) == contents(log.records)
    assert report_of("log", "merge", log.path, "-o", merged)["added"] == 0


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
def test_a_build_uses_the_logged_split_k_config_and_is_right(log, gpu):
    spec = "dense:m=72,n=48,k=1024,epilogue=bias+relu"
    (logged,) = (row["config"] for row in log.best if (row["workload"], row["gpu"]) == (spec, gpu))
    kernel = tcsched.build(spec, gpu, log=log.path)
    assert (narrowed(kernel.config, logged), kernel.origin) == (logged, "measured")
    assert "split reduction" in kernel.notes
    x, w, bias = whole_numbers((72, 1024)), whole_numbers((48, 1024), seed=1), whole_numbers(48, seed=2)
    expected = np.maximum(x.astype(np.float64) @ w.T + bias, 0)
    np.testing.assert_array_equal(kernel(x, w, bias, device="emulator"), expected)
