"""`tcsched bench`: estimates without a GPU, measurements with one, its files, and --compare."""

import contextlib
import csv
import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest

import tcsched
from tcsched._cuda.driver import NoGpu
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.staged import StagedKernel
from tcsched._runtime.timing import Timing
from tcsched._runtime.vendor import VendorTiming
from tcsched._tools.bench import files, run
from tcsched._tools.bench.compare import compare
from tcsched._tools.bench.results import load_results
from tcsched._tools.bench.roofline import roofline_of
from tcsched._tools.cli.main import main
from tcsched._tools.inspect import kernels
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver
from tests.runtime.test_check import writing_nothing
from tests.tools.cli.test_verify_and_explain import SPEC

SAMPLE = Path(__file__).with_name("results_v1.json")
BENCH = ["bench", SPEC, "--gpu", "a100"]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "local_device", mock.Mock(side_effect=NoGpu("there is no GPU.")))
    monkeypatch.chdir(tmp_path)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_without_a_gpu_every_form_says_that_the_times_are_estimates(capsys):
    assert main([*BENCH, "-o", "r.json", "-o", "r.csv", "-o", "r.md", "-o", "r.html"]) == 0
    results = load_results(Path("r.json"))
    (row,) = results.ops
    assert (results.timing, row.passed, row.spread, row.wall_seconds, row.vendor) == (
        "estimated",
        True,
        None,
        None,
        None,
    )
    assert row.seconds == tcsched.estimate(SPEC, "a100", row.config)
    assert row.tflops == pytest.approx(2 * 40 * 24 * 64 / row.seconds / 1e12)
    assert row.roofline_share == pytest.approx(2 * (40 * 64 + 24 * 64 + 40 * 24) / 2039e9 / row.seconds)
    (record,) = csv.DictReader(io.StringIO(Path("r.csv").read_text()))
    assert (record["workload"], record["timing"], float(record["seconds"])) == (SPEC, "estimated", row.seconds)
    page = Page(Path("r.html").read_text())
    for text in (capsys.readouterr().out, Path("r.md").read_text(), page.text):
        assert SPEC in text
        assert "est. µs" in text
        assert "library" not in text
    assert [attrs["class"] for tag, attrs in page.tags if tag == "circle"] == ["estimated"]
    assert not [attrs for _, attrs in page.tags if "src" in attrs or attrs.get("href", "#")[0] != "#"]


def bench_on_the_mock_driver():
    """First as it is, and then with a made-up clock, since the mock driver gives no times."""

    def printed(*options):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            assert main([*BENCH, *options]) == 0
        return text.getvalue()

    plain = json.loads(printed("--json"))
    vendor = VendorTiming("cuBLAS", "2", Timing(6e-6, 0.02, 9, 1), Timing(5e-6, 0.02, 9, 1))
    real = replace(kernels.local_device(), name="NVIDIA A100")
    with (
        mock.patch.object(kernels, "local_device", return_value=real),
        mock.patch.object(StagedKernel, "time", return_value=Timing(4e-6, 0.01, 9, 1)),
        mock.patch.object(StagedKernel, "wall_time", return_value=Timing(9e-6, 0.05, 9, 1)),
        mock.patch.object(run, "time_vendor", return_value=vendor),
    ):
        return plain, printed("-o", "measured.html")


def test_on_a_gpu_it_shows_device_wall_and_library_times():
    plain, table = call_on_mock_driver("a100", bench_on_the_mock_driver)
    assert (plain["timing"], plain["device"]) == ("estimated", None)
    for expected in (
        "4.0 ±1.0%",
        "9.0 ±5.0%",
        "cuBLAS",
        "6.0 ±2.0%",
        "1.50× with fused epilogues, 1.25× bare",
        "Measured on the NVIDIA A100",
    ):
        assert expected in table
    assert "est." not in table
    marks = [attrs["class"] for tag, attrs in Page(Path("measured.html").read_text()).tags if tag in ("circle", "rect")]
    assert marks == ["vendor", "measured"]


def test_a_wrong_kernel_gets_no_time_and_exits_1(capsys, monkeypatch):
    build = kernels.build_kernels
    monkeypatch.setattr(kernels, "build_kernels", lambda *args: list(map(writing_nothing, build(*args))))
    assert main([*BENCH, "--json", "-o", "r.html"]) == 1
    (op,) = json.loads(capsys.readouterr().out)["ops"]
    assert (op["passed"], op["seconds"], op["tflops"]) == (False, None, None)
    assert "FAILED" in Page(Path("r.html").read_text()).text


def edited(change):
    assert main([*BENCH, "-o", "old.json"]) == 0
    data = json.loads(Path("old.json").read_text())
    change(data)
    Path("old.json").write_text(json.dumps(data), encoding="utf-16")  # as PowerShell's > saves it


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (0.98, 0), (0.9, 1), (2, 0)])
def test_compare_exits_1_only_on_a_regression(factor, status):
    edited(lambda data: data["ops"][0].update(seconds=data["ops"][0]["seconds"] * factor))
    assert main([*BENCH, "--compare", "old.json"]) == status


def test_the_noise_grows_with_the_spreads():
    old = load_results(SAMPLE)

    def verdict(spread):
        slower = replace(old.ops[0], seconds=old.ops[0].seconds * 1.1, spread=spread)
        return [change.verdict for change in compare(old, replace(old, ops=(slower,)))]

    assert (verdict(0.01), verdict(0.15)) == (["slower", "not run"], ["same", "not run"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format=2), "Upgrade tcsched"),
        (lambda data: data.pop("format"), "no format number"),
        (lambda data: data.update(gpu="t4"), "estimated for t4 and the new ones estimated for a100"),
        (lambda data: data.update(timing="measured"), "cannot be compared"),
        (lambda data: data.update(ops=[3]), "wrong kind"),
        (lambda data: data["ops"][0].update(seconds="fast"), "got `str` - at `$.ops[0].seconds`"),
        (lambda data: data["ops"][0].update(seconds=float("nan")), "at `$.ops[0].seconds`"),
        (lambda data: data["ops"][0].update(seconds=float("inf")), "at `$.ops[0].seconds`"),
        (lambda data: data["ops"][0].update(spread=-1), "at `$.ops[0].spread`"),
        (lambda data: data["ops"][0].update(workload="dense:m=1,n=1,k=1"), "none of these workloads"),
    ],
)
def test_results_that_cannot_be_compared_are_refused(capsys, change, message):
    edited(change)
    assert main([*BENCH, "--compare", "old.json"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("output", ["r.xlsx", "missing/r.json", "layers.csv"])
def test_a_bad_output_is_refused_before_the_run(output):
    Path("layers.csv").write_text(SPEC)
    assert main(["bench", "layers.csv", "--gpu", "a100", "-o", output]) == 2
    assert Path("layers.csv").read_text() == SPEC


def test_text_stays_text():
    name = '=HYPERLINK("x")|<script>*a*</script>'
    results = load_results(SAMPLE)
    results = replace(results, gpu=name, ops=(replace(results.ops[0], workload=name, implementation=name),))
    changes = compare(results, results)
    page = Page(files.as_html(results, changes))
    assert "script" not in dict(page.tags)
    assert name in page.text
    (record,) = csv.DictReader(io.StringIO(files.as_csv(results, changes)))
    assert record["implementation"] == record["gpu"] == f"'{name}"
    assert r'| =HYPERLINK("x")\|\<script\>\*a\*\</script\> |' in files.as_markdown(results, changes)


def test_the_roofline_by_hand():
    square = roofline_of(as_workload("dense:m=4096,n=4096,k=4096,dtype=int8"), GPUS["a100"])
    assert (square.bound, square.seconds) == ("compute", pytest.approx(2 * 4096**3 / 624e12))
    strided = roofline_of(as_workload("conv2d:n=1,h=56,w=56,ci=64,co=8,kernel=1,stride=2"), GPUS["a100"])
    assert (strided.bound, strided.moved_bytes) == ("memory", 2 * (28 * 28 * 64 + 64 * 8 + 28 * 28 * 8))
