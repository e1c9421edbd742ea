import json
import subprocess
import sysconfig
import time
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from tcsched._base.errors import Failed, Refused
from tcsched._cuda.gpus import describe_local, resolve_gpu
from tcsched._kernels.build import build_kernel
from tcsched._kernels.configs.space_files import load_spaces
from tcsched._runtime.check import check_kernel
from tcsched._search.log.read import read_log
from tcsched._search.log.record import config_key
from tcsched._search.pack import run as pack_run
from tcsched._search.pack.archive import PACK_FORMAT, Pack
from tcsched._search.pack.main import summary_text
from tcsched._search.pack.run import exit_status, run_pack
from tcsched._search.pack.vendor import read_vendor_times
from tcsched._search.pack.write import write_pack
from tcsched._search.strategy.choice import choose
from tcsched._search.tuner.progress import Progress
from tcsched._search.tuner.trial import Outcome
from tcsched._tools.cli.main import main
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import mock_driver_environment, run_on_mock_driver
from tests.release.support import FIRST_RELEASE
from tests.search.log.records import lines
from tests.search.tuner.fakes import A100, DENSE, Builder, Runner, device_of, empty_kernel, pretend_trial

H100 = resolve_gpu("h100")
SAMPLE = Path(__file__).parent / "data" / "pack-format-1.zip"
SMALL, HUGE = "dense:m=64,n=64,k=64,epilogue=relu", "dense:m=8192,n=8192,k=8192"


def pack_of(path, specs, gpu=A100, make=empty_kernel, **options):
    workloads = [(as_workload(spec), 1) for spec in specs]
    return write_pack(path, workloads, gpu, Builder(gpu, make), **options)


@pytest.fixture(autouse=True)
def no_vendor(monkeypatch):
    monkeypatch.setattr(pack_run, "time_vendors", lambda *args: [])


def test_a_pack_holds_only_code_that_loads_without_further_packages(tmp_path, bare_python):
    pack_of(tmp_path / "pack.pyz", [SMALL], candidates=1)
    with zipfile.ZipFile(tmp_path / "pack.pyz") as archive:
        files = [name for name in archive.namelist() if name.startswith("tcsched/")]
    modules = [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files]
    program = f"import sys; sys.path.insert(0, 'pack.pyz'); import {', '.join(modules)}"
    subprocess.run([bare_python, "-c", program], cwd=tmp_path, check=True)
    assert "tcsched._runtime.check" in modules
    assert not [name for name in modules if name.endswith((".codegen", ".manifest", ".search", ".nvrtc"))]


def test_a_pack_checks_its_kernels_without_tvm_and_survives_a_fault(tmp_path, bare_python):
    built = []

    def sabotaged(workload, gpu, tile):
        """The first kernel traps and the second leaves out the relu. The huge workload is never run."""
        if str(workload) == HUGE:
            return empty_kernel(workload, gpu, tile)
        built.append(tile)
        if len(built) == 2:
            return replace(build_kernel(replace(workload, epilogue=()), gpu, tile), workload=workload)
        kernel = build_kernel(workload, gpu, tile)
        return replace(kernel, ptx=kernel.ptx.replace("ret;", "trap;")) if len(built) == 1 else kernel

    pack_of(tmp_path / "pack.pyz", [SMALL, HUGE], H100, sabotaged, candidates=4)
    for absent in ("tvm", "tcsched", "click"):
        assert subprocess.run([bare_python, "-c", f"import {absent}"], cwd=tmp_path, capture_output=True).returncode
    command = [bare_python, "pack.pyz", "--time", "480", "--out", "results", "--json"]
    done = run_on_mock_driver(command, "h100", cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    records = lines(tmp_path / "results" / "records.jsonl")
    status_of = {config_key(one["config"]): one["status"] for one in records}
    assert [status_of[config_key(tile)] for tile in built] == ["fault", "wrong", "ok", "ok"]
    assert {one["origin"] for one in records} == {"estimated"}
    assert {tile["template"] for tile in built} == {"mma", "wgmma"}
    summary = json.loads(done.stdout)
    assert summary == json.loads((tmp_path / "results" / "summary.json").read_text())
    assert [row["untried"] for row in summary["workloads"]] == [0, 4]

    assert main(["log", "merge", str(tmp_path / "results"), "-o", str(tmp_path / "home.jsonl")]) == 0
    assert choose(as_workload(SMALL), H100, tmp_path / "home.jsonl").config in built[2:]

    wrong_gpu = run_on_mock_driver(command, "a100", cwd=tmp_path, capture_output=True, text=True)
    assert (wrong_gpu.returncode, "--gpu sm_80" in wrong_gpu.stderr) == (2, True)


def test_a_pack_of_the_first_format_still_runs(tmp_path):
    command = [Path(sysconfig.get_path("scripts"), "python"), "-m", "tcsched", "measure", SAMPLE, "--out", tmp_path]
    done = subprocess.run(command, env=mock_driver_environment("a100"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "gives no times" in done.stdout
    assert [(one["status"], one["origin"]) for one in lines(tmp_path / "records.jsonl")] == [("ok", "estimated")]


def test_a_timed_run_gives_every_workload_a_start_shares_the_time_and_resumes(tmp_path, monkeypatch):
    clock = Counter()
    monkeypatch.setattr(time, "monotonic", lambda: clock["now"])

    def slow_if_huge(kernel, final):
        clock["now"] += 10 if str(kernel.workload) == HUGE else 1
        return pretend_trial(kernel, final)

    pack_of(tmp_path / "pack.pyz", [HUGE, DENSE], candidates=12)
    first, second = Runner(slow_if_huge), Runner(slow_if_huge)
    summary = run_pack(tmp_path / "pack.pyz", tmp_path, 60, Progress(), lambda: first)
    assert [spec for spec, *_ in first.calls[:4]] == [DENSE, DENSE, HUGE, HUGE]
    assert [(row["trials"], row["untried"]) for row in summary["workloads"]] == [(5, 7), (12, 0)]
    summary = run_pack(tmp_path / "pack.pyz", tmp_path, None, Progress(), lambda: second)
    runs = Counter((spec, config_key(tile), final) for spec, tile, final in first.calls + second.calls)
    assert (set(runs.values()), sum(not final for *_, final in runs)) == ({1}, 24)
    for row in summary["workloads"]:
        assert (row["workload"], config_key(row["config"]), True) in runs
        assert choose(as_workload(row["workload"]), A100, tmp_path / "records.jsonl").config == row["config"]
    assert (exit_status(summary), summary["origin"]) == (0, "measured")


def test_a_driver_that_is_too_old_is_refused_and_not_logged_as_the_kernels_failure(tmp_path):
    old_driver = Runner(device=device_of("NVIDIA A100", 80, 108, 12020))
    with pytest.raises(Refused, match=r"supports CUDA 12\.2, .* --cuda 12"):
        run_pack(SAMPLE, tmp_path, None, Progress(), lambda: old_driver)
    assert (old_driver.calls, list(tmp_path.iterdir())) == ([], [])


def test_a_template_that_keeps_hanging_waits_until_the_others_are_done(tmp_path):
    def wgmma_hangs(kernel, final):
        return Outcome("timeout", "planted") if kernel.config["template"] == "wgmma" else pretend_trial(kernel, final)

    pack_of(tmp_path / "pack.pyz", [HUGE, f"{HUGE},epilogue=relu"], H100, candidates=8)
    runner = Runner(wgmma_hangs, device_of("NVIDIA H100", 90, 132))
    run_pack(tmp_path / "pack.pyz", tmp_path, None, Progress(), lambda: runner)
    templates = [tile["template"] for _, tile, final in runner.calls if not final]
    assert 0 < templates.count("mma") < 14
    assert templates[: 2 + templates.count("mma")].count("wgmma") == 2
    assert len(templates) == 16


def test_a_pack_runs_on_a_sister_gpu_under_that_gpus_name_beside_the_vendors_times(tmp_path):
    pack_of(tmp_path / "pack.pyz", [DENSE], H100, candidates=2)
    row = {"format": 1, "workload": DENSE, "gpu": "h200", "library": "cuBLAS", "seconds": 1.25e-3}
    (tmp_path / "vendor.jsonl").write_text(f'{json.dumps(row)}\n{json.dumps({**row, "gpu": "h100"})}\n{{"form')
    h200 = Runner(device=device_of("NVIDIA H200", 90, 132))
    summary = run_pack(tmp_path / "pack.pyz", tmp_path, None, Progress(), lambda: h200)
    assert {one["gpu"] for one in lines(tmp_path / "records.jsonl")} == {"h200"}
    assert read_vendor_times(tmp_path / "vendor.jsonl", "h200") == {DENSE: row}
    assert "1,250.0 µs" in summary_text(summary)


def test_a_second_pack_leaves_out_what_was_measured(tmp_path):
    pack_of(tmp_path / "first.pyz", [DENSE], candidates=4)
    run_pack(tmp_path / "first.pyz", tmp_path, None, Progress(), Runner)
    pack_of(tmp_path / "second.pyz", [DENSE], candidates=4, log=read_log(tmp_path / "records.jsonl"))
    trials = [
        trial for name in ("first", "second") for trial in Pack(tmp_path / f"{name}.pyz").trials[as_workload(DENSE)]
    ]
    assert len({config_key(trial.config) for trial in trials}) == 8


def test_spilling_candidates_are_replaced_and_a_failed_pack_leaves_the_old_one(tmp_path):
    seen = []

    def first_two_spill(*args):
        seen.append(args)
        return empty_kernel(*args, spill_bytes=4 * (len(seen) <= 2))

    report = pack_of(tmp_path / "pack.pyz", [DENSE], make=first_two_spill, candidates=3)
    assert (report["candidates"], report["dropped"]) == (3, {"spill": 2})
    before = (tmp_path / "pack.pyz").read_bytes()
    with pytest.raises(Failed, match="spill"):
        pack_of(tmp_path / "pack.pyz", [DENSE], make=lambda *args: empty_kernel(*args, spill_bytes=4), candidates=1)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_newer_or_damaged_pack_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer.pyz", "w") as archive:
        archive.writestr("pack.json", json.dumps({"format": PACK_FORMAT + 1}))
    (tmp_path / "cut.pyz").write_bytes(SAMPLE.read_bytes()[:-100])
    (tmp_path / "holed.pyz").write_bytes(SAMPLE.read_bytes()[:500] + bytes(8) + SAMPLE.read_bytes()[508:])
    for name, words in (
        ("newer", f"has format {PACK_FORMAT + 1}"),
        ("cut", "damaged"),
        ("holed", "damaged"),
        ("missing", "No such file"),
    ):
        with pytest.raises(Refused, match=words):
            Pack(tmp_path / f"{name}.pyz")


def test_a_persistent_kernel_is_timed_on_the_grid_of_the_gpu_that_runs_it(tmp_path):
    (tmp_path / "one.toml").write_text(
        'template = "wgmma"\n[space]\nblock_m = [64]\nblock_n = [16]\nwarps_m = [4]\nstages = [2]\nsplit_k = [1]\n'
    )
    spec, spaces, timed = "dense:m=768,n=176,k=64", load_spaces(tmp_path / "one.toml"), []  # 132 tiles
    pack_of(tmp_path / "pack.pyz", [spec], H100, build_kernel, candidates=1, spaces=spaces)
    pcie = device_of("NVIDIA H100 PCIe", 90, 114)
    runner = Runner(lambda kernel, final: timed.append(kernel) or pretend_trial(kernel, final), pcie)
    run_pack(tmp_path / "pack.pyz", tmp_path, None, Progress(), lambda: runner)
    built_there = build_kernel(as_workload(spec), describe_local(pcie), timed[0].config)
    assert timed[0].program.launches_at({}, pcie.sms)[0].grid == built_there.launches[0].grid == (66, 1, 1)
    assert check_kernel(timed[0]).failure is None


def test_a_released_packs_persistent_kernels_also_get_the_grid_of_the_gpu_that_runs_them():
    pack = Pack(FIRST_RELEASE / "packs" / "h100.zip")
    trials = pack.trials[workload := as_workload("dense:m=380,n=528,k=512,out=float32")]

    def grids(sms):
        programs = {trial.config["split_k"]: pack.build(workload, trial.config).program for trial in trials}
        return {split: program.launches_at({}, sms)[0].grid[0] for split, program in programs.items()}

    assert grids(132) == {1: 66, 2: 132}
    assert grids(114) == {1: 66, 2: 66}  # two even waves


def test_a_folder_is_refused_as_a_packs_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refused, match="is a folder"):
        pack_of(Path(), [DENSE], candidates=1)
