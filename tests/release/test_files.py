"""Spaces, packs, benchmark results and compiled models that the releases wrote work with today's commands."""

import csv
import lzma
import platform
import shutil

import numpy as np
import pytest

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import variant_of
from tcsched.emulator._driver import run_on_mock_driver
from tests.release.command_surface import json_keys
from tests.release.models import MODELS, whole_numbers
from tests.release.support import (
    PACKS,
    PARTIAL_SPACE_WORKLOADS,
    RELEASES,
    SPACE_TARGETS,
    measure,
    narrowed,
    read_json,
    read_records,
    report_of,
    short_name,
    space_sizes,
    tcsched_command,
)
from tests.release.surface import breaks_of

each_release = pytest.mark.parametrize("release", RELEASES, ids=short_name)
on_x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the releases compiled these for an x86-64 host")
SPACES = [path for release in RELEASES for path in sorted(release.glob("spaces/*.toml")) if path.stem in SPACE_TARGETS]
LIBRARIES = [path for release in RELEASES for path in sorted(release.glob("models/*.xz"))]


def unpacked(path, target):
    target.write_bytes(lzma.decompress(path.read_bytes()))
    return target


@pytest.mark.parametrize("space", SPACES, ids=short_name)
def test_a_copy_of_a_shipped_space_has_lost_no_config(tmp_path, space):
    # A knob that was added since takes its shipped values, so the space may have grown.
    sizes = space_sizes(space, tmp_path / "unused.jsonl")
    released = read_json(space.parent / "read-as.json")["sizes"][space.stem]
    assert all(today >= then > 0 for today, then in zip(sizes, released, strict=True)), sizes


@pytest.mark.slow
@each_release
def test_a_users_partial_space_gives_the_same_trials(tmp_path, release):
    space, log = release / "spaces" / "partial.toml", tmp_path / "tuned.jsonl"
    report = report_of("tune", *PARTIAL_SPACE_WORKLOADS, "--gpu", "a100", "--space", space, "--log", log)
    wanted, records = dict(read_json(space.parent / "read-as.json")["partial"]), read_records(log)
    assert {record["workload"] for record in records} == set(wanted)
    for record in records:
        config = wanted[record["workload"]]
        assert (narrowed(record["config"], config), record["status"]) == (config, "ok")
    assert breaks_of("tune", json_keys("tune", report)) == []


@each_release
@pytest.mark.parametrize("gpu", PACKS)
def test_every_kernel_of_a_pack_passes_on_the_mock_driver(tmp_path, release, gpu):
    summary = measure(run_on_mock_driver, release / "packs" / f"{gpu}.zip", gpu, tmp_path)
    keys = ("workload", "gpu", "arch", "config", "template_version", "cubin_sha256", "origin", "status", "seconds")
    then, today = (
        sorted(read_records(folder / "records.jsonl"), key=lambda record: record["cubin_sha256"])
        for folder in (release / "packs" / f"{gpu}-results", tmp_path)
    )
    wanted = [{key: record[key] for key in keys} for record in then]
    assert narrowed(today, wanted) == wanted
    assert [record["status"] for record in today] == ["ok"] * 4
    assert breaks_of("measure", json_keys("measure", summary)) == []


@each_release
@pytest.mark.parametrize("gpu", PACKS)
def test_a_packs_results_are_merged_and_resumed(tmp_path, release, gpu):
    results = shutil.copytree(release / "packs" / f"{gpu}-results", tmp_path / "results")
    assert report_of("log", "merge", results, "-o", tmp_path / "home.jsonl")["added"] == 4
    assert report_of("log", "check", tmp_path / "home.jsonl")["problems"] == []
    summary = measure(run_on_mock_driver, release / "packs" / f"{gpu}.zip", gpu, results)
    assert (summary["trials"], [row["untried"] for row in summary["workloads"]]) == (0, [0, 0])


@each_release
def test_a_benchmark_result_is_compared_in_every_form(tmp_path, release):
    old = {row["workload"]: row for row in read_json(release / "bench.json")["ops"]}
    outputs = [f"--output={tmp_path / 'new'}.{suffix}" for suffix in ("json", "csv", "md", "html")]
    options = "--gpu", "a100", "--log", release / "tuned.jsonl", "--compare", release / "bench.json"
    status, printed = tcsched_command("bench", *old, *options, *outputs)

    new = read_json(tmp_path / "new.json")
    for then, row, change in zip(old.values(), new["ops"], new["comparison"], strict=True):
        assert (narrowed(row["config"], then["config"]), row["passed"]) == (then["config"], True)
        assert change["change"] == pytest.approx(row["seconds"] / then["seconds"] - 1)
    # The times are estimates, which move with the cost model.
    assert status == any(change["verdict"] == "slower" for change in new["comparison"])
    with (tmp_path / "new.csv").open(encoding="utf-8") as file:
        assert [float(row["old_seconds"]) for row in csv.DictReader(file)] == [row["seconds"] for row in old.values()]
    for text in (printed, *((tmp_path / name).read_text(encoding="utf-8") for name in ("new.md", "new.html"))):
        assert all(f"{row['seconds'] * 1e6:.1f}" in text for row in old.values())


@on_x86_64
def test_a_models_benchmark_result_is_compared(tmp_path):
    library = unpacked(RELEASES[1] / "models" / "h100-attention.xz", tmp_path / "model.so")
    old, new = RELEASES[1] / "model-bench.json", tmp_path / "new.json"
    tcsched_command("bench", library, "--shape", "x=1x2x70x32", "--compare", old, "-o", new)
    assert read_json(new)["comparison"][0]["old_seconds"] == read_json(old)["model"]["seconds"]


@on_x86_64
def test_an_archive_of_objects_keeps_its_conditions_on_axes(tmp_path):
    archive = unpacked(RELEASES[1] / "related-axes.tar.xz", tmp_path / "model.tar")
    x, y = np.arange(4, dtype="float32"), np.arange(5, dtype="float32")
    with tcsched.load(archive, device="emulator") as model:
        np.testing.assert_array_equal(model({"x": x, "y": y})["output"], x + y[1:])
        for refused, cause in (({"x": x, "y": x}, "needs 5"), ({"x": x[:3], "y": y[:4]}, "% 2 == 0")):
            with pytest.raises(tcsched.TcschedError, match=cause):
                model(refused)


def test_a_stored_manifest_chooses_its_variant_by_the_product_of_the_extents(tmp_path):
    (stored,) = (path for path in LIBRARIES if path.match("2f6508d/models/h100-attention.xz"))
    manifest = read_manifest(unpacked(stored, tmp_path / "model.so"))
    (call,) = (call for call in manifest.calls if not call.schedule)
    for length, typical in ((32, 16), (33, 64), (181, 64), (182, 512)):  # it switches at 1,024 and 32,768
        assert f"seq_q={typical}," in variant_of(manifest, call, {"n": length})["workload"]


@on_x86_64
@pytest.mark.parametrize("stored", LIBRARIES, ids=short_name)
def test_a_compiled_model_runs_and_matches_numpy(tmp_path, stored):
    model, library = MODELS[stored.stem], unpacked(stored, tmp_path / "model.so")
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    reports = []
    for shape in model.shapes:
        np.savez(tmp_path / "in.npz", x=(x := whole_numbers(shape, model.dtype)))
        reports.append(report_of("run", library, *files, "--device", "emulator"))
        with np.load(tmp_path / "out.npz") as found:
            expected = model.expected(x)
            assert {name: found[name].shape for name in found} == {name: each.shape for name, each in expected.items()}
            for name, values in expected.items():
                np.testing.assert_allclose(found[name], values, rtol=0, atol=model.tolerance)
    then = read_json(stored.parent / "runs.json")[stored.stem]
    assert narrowed(reports[0], then) == then
    assert breaks_of("run", json_keys("run", reports[0])) == []
    if model.dynamic_shape:
        too_long = [513 if ".." in axis else int(axis) for axis in model.dynamic_shape.split("x")]
        np.savez(tmp_path / "in.npz", x=whole_numbers(too_long))
        assert "512" in report_of("run", library, *files, "--device", "emulator", status=2)["error"]
