"""`tcsched bench model.so`, and the launches and memory that `compile` reports."""

import contextlib
import csv
import dataclasses
import io
import json
import lzma
from pathlib import Path
from unittest import mock

import pytest

import tcsched
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._cuda.gpus import describe_device
from tcsched._runtime import timing
from tcsched._runtime.gpu import open_device
from tcsched._runtime.model.run import run_model
from tcsched._tools.bench import files
from tcsched._tools.bench.model import measure, run
from tcsched._tools.bench.results import load_results
from tcsched._tools.cli.main import main
from tcsched.emulator._driver import driver_counts
from tests.compiler.frontend.test_onnx_branches import ON_SIZES, one_or_two_kernels
from tests.compiler.frontend.test_recurrent import one_layer
from tests.compiler.passes.models import const, integers, model, named, nn, op
from tests.release.support import FIRST_RELEASE
from tests.runtime.on_mock import mock_gpu_fixture
from tests.runtime.serve.models import inputs_for
from tests.runtime.test_gpu_device import LaunchClock
from tests.tools.bench.test_bench import SAMPLE, Page

DEEP = integers(8192, 16, limit=1)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("tcsched._runtime.serve.model.local_device", mock.Mock(side_effect=NoGpu("there is no GPU.")))
    monkeypatch.chdir(tmp_path)


on_gpu = mock_gpu_fixture("h100", execute=False)


def bench(*args, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main(["bench", *map(str, args)]) == status
    return json.loads(text.getvalue()) if "--json" in args else text.getvalue()


def test_without_a_gpu_every_launch_has_an_estimate_that_is_called_one(static):
    text = bench(static.path, "-o", "r.json", "-o", "r.csv", "-o", "r.md", "-o", "r.html")
    results = load_results(Path("r.json"))
    assert (results.timing, results.gpu, results.model.p99_seconds) == ("estimated", "h100", None)
    first, second, fallback = sorted(results.ops, key=lambda row: (not row.config, row.position))
    assert [row.seconds for row in results.ops] == sorted((row.seconds for row in results.ops), reverse=True)
    assert (first.workload, fallback.workload) == ("dense:m=24,n=64,k=64,epilogue=relu", "row reduction: max")
    for row in (first, second):
        assert row.seconds == tcsched.estimate(row.workload, "h100", row.config)
    assert fallback.roofline_share == pytest.approx(2 * (24 * 64 + 24) / 3350e9 / fallback.seconds)
    assert 1e-6 < fallback.seconds < first.seconds
    overlap = first.seconds + second.seconds + fallback.seconds - results.model.seconds
    assert overlap == pytest.approx(2 * 0.47e-6, rel=0.01)  # what was published for each launch on an H100
    assert results.model.calls_per_second == pytest.approx(1 / results.model.seconds)
    whole, *launches = csv.DictReader(io.StringIO(Path("r.csv").read_text()))
    assert (float(whole["seconds"]), whole["timing"], len(launches)) == (results.model.seconds, "estimated", 3)
    for form in (text, Path("r.md").read_text(), Page(Path("r.html").read_text()).text):
        assert all(words in form for words in ("est. µs", "ms, estimated", "16.4 kB of weights", "row reduction: max"))


def test_each_launch_has_the_models_own_layer_names_as_text(tmp_path):
    from onnx import TensorProto, helper, numpy_helper

    hostile = "=<b>\x1b[2J|fc"
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"], hostile),
        helper.make_node("Relu", ["a"], ["b"], "act"),
        helper.make_node("Softmax", ["b"], ["y"], "head/softmax"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, (8, 16)) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(integers(16, 16), "w")])
    path = tcsched.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "a100", "m.bin").path
    text = bench(path, "--verbose", "-o", "r.json", "-o", "r.csv", "-o", "r.html") + bench(path)
    assert "\x1b" not in text
    assert "head/softmax" in text
    rows = sorted(load_results(Path("r.json")).ops, key=lambda row: row.position)
    assert [row.layers for row in rows] == [[hostile, "act"], ["head/softmax"]]
    assert r"'=<b>\x1b[2J|fc, act" in Path("r.csv").read_text()
    assert "b" not in dict(Page(Path("r.html").read_text()).tags)


def test_merged_narrowed_and_fused_layers_keep_their_names():
    import onnx.parser
    from onnx import numpy_helper

    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        block (float[2, 16, 32] x) => (float[2, 16, 32] y) {
            [query] q = MatMul(x, w0)  [key] k = MatMul(x, w1)  [value] v = MatMul(x, w2)
            [turn] t = Transpose<perm = [0, 2, 1]>(k)  [scores] s = MatMul(q, t)  [softmax] p = Softmax(s)
            [mix] a = MatMul(p, v)
            [up] u = MatMul(a, w3)  [relu] r = Relu(u)  [down] d = MatMul(r, w4)  [residual] y = Add(d, x)
        }
    """)
    weights = (integers(32, 32, dtype="float32", seed=seed) for seed in range(5))
    source.graph.initializer.extend(numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights))
    ops = bench(tcsched.compile(source, "a100", cast="fp16").path, "--json")["ops"]
    assert [op["layers"] for op in sorted(ops, key=lambda op: op["position"]) if op["config"]] == [
        ["query", "key", "value"],
        ["turn", "scores", "softmax", "mix"],
        ["up", "relu"],
        ["down", "residual"],
    ]


def child_holds(path, inputs):
    before = driver_counts()["bytes_in_use"]
    with tcsched.load(path, cuda_graph=False) as loaded:
        weights = driver_counts()["bytes_in_use"] - before
        loaded(inputs)
        staged = sum(array.nbytes for array in inputs.values())
        return {"weights": weights, "workspace": driver_counts()["bytes_in_use"] - before - weights - staged}


def test_compile_reports_what_a_run_launches_and_allocates(static, dynamic, on_gpu):
    def deep(x):
        product = named(op.matmul(x, const(DEEP)))
        return op.sort(product), nn.softmax(product), op.cumsum(x, 1)

    x = integers(16, 8192)
    split = tcsched.compile(model(deep, x), "h100", "split.so")
    assert split.report["ops"][0]["config"]["split_k"] > 1
    assert dynamic.report["typical_sizes"] == {"past": 64, "new": 8}
    for compiled, inputs in ((static, inputs_for(0)), (dynamic, inputs_for(0, 64, 8)), (split, {"x": x})):
        assert compiled.report["launches"] == sum(run_model(compiled.path, inputs, "emulator").launches.values())
        assert compiled.report["memory"] == on_gpu(child_holds, compiled.path, inputs)
        whole = bench(compiled.path, "--json")["model"]
        assert (whole["launches"], whole["memory"]) == (compiled.report["launches"], compiled.report["memory"])


def test_a_dynamic_model_is_estimated_at_the_shape_given(dynamic, on_gpu):
    report = bench(dynamic.path, "--shape", "x=100000x64", "--shape", "y=3x64", "--json")
    assert report["model"]["inputs"] == ["x: float16[100000, 64]", "y: float16[3, 64]"]
    concat, dense = report["ops"]
    assert dense["workload"] == "dense:m=3,n=64,k=64,dynamic=m"
    assert concat["roofline_share"] * concat["seconds"] * 3350e9 == pytest.approx(2 * 100003 * 128, rel=1e-3)
    assert report["model"]["memory"] == on_gpu(child_holds, dynamic.path, inputs_for(0, 100000, 3))


def child_measures(*args):
    """With a clock that each kernel advances by a millisecond, since the mock driver gives no times."""
    device = open_device()
    clock, small = LaunchClock(device.cuda), (device.allocate(1024), 1024)
    clock.seconds_per_launch = 1e-3
    with (
        mock.patch.object(run, "local_device", return_value=dataclasses.replace(local_device(), name="NVIDIA H100")),
        mock.patch.object(device, "cuda", clock),
        mock.patch.multiple(timing, _require_clock=lambda _: None, _flush_buffer=lambda _: small),
        mock.patch.object(timing, "_elapsed_time", clock.elapsed_time_function),
        mock.patch.multiple(measure, WARM_UP_SECONDS=0, BUDGET_SECONDS=0),
    ):
        before = driver_counts()
        return bench(*args), driver_counts() - before


def test_on_a_gpu_whole_calls_and_each_launch_are_measured(static, on_gpu, tmp_path):
    assert on_gpu(bench, static.path, "--json")["timing"] == "estimated", "the mock driver as it is"
    text, counts = on_gpu(child_measures, static.path, "-o", tmp_path / "r.json")
    results = load_results(Path("r.json"))
    whole = results.model
    assert (whole.seconds, whole.p99_seconds, whole.calls_per_second) == pytest.approx((3e-3, 3e-3, 1 / 3e-3))
    assert (whole.samples, whole.cuda_graph, whole.memory) == (100, True, static.report["memory"])
    assert counts["graph_launches"] > 100
    assert counts["bytes_to_host"] == 0
    assert [(row.seconds, bool(row.layers)) for row in results.ops] == [(pytest.approx(1e-3), True)] * 3
    assert "median 3.000 ms, 99th percentile 3.000 ms" in text
    assert "est." not in text


@pytest.mark.slow
def test_only_the_branch_that_is_taken_is_estimated_and_measured(on_gpu, tmp_path):
    path = tcsched.compile(one_or_two_kernels("", ON_SIZES), "a100", tmp_path / "m.so", shapes={"x": "n,4"}).path
    for rows, layers in ((3, ["negate"]), (2, ["again", "along"])):
        on_gpu(child_measures, path, f"--shape=x={rows}x4", "-o", tmp_path / f"measured{rows}.json")
        bench(path, f"--shape=x={rows}x4", "-o", tmp_path / f"estimated{rows}.json")
        for name in ("measured", "estimated"):
            assert sorted(row.layers[-1] for row in load_results(tmp_path / f"{name}{rows}.json").ops) == layers


@pytest.mark.slow
def test_a_launch_in_a_loop_is_one_row_that_counts_every_step(on_gpu, tmp_path):
    path = tcsched.compile(one_layer(width=16), "h100", tmp_path / "m.so", shapes={"x": "n,2,8"}).path
    on_gpu(child_measures, path, "--shape=x=7x2x8", "-o", tmp_path / "measured.json")
    measured = load_results(tmp_path / "measured.json")
    assert sorted((row.launches, round(row.seconds * 1e3)) for row in measured.ops) == [(1, 1), (7, 7), (7, 7)]
    assert (measured.model.launches, measured.model.seconds) == (15, pytest.approx(15e-3))
    short, long = (bench(path, f"--shape=x={length}x2x8", "--json")["ops"][0] for length in (7, 700))
    assert (long["launches"], long["seconds"]) == (700, pytest.approx(100 * short["seconds"]))


def child_repeats_a_short_launch():
    import tvm

    device, seen = open_device(), []
    clock, small = LaunchClock(device.cuda), (device.allocate(1024), 1024)
    shared = tvm.runtime.tensor(integers(4, 8), tvm.cuda())
    with (
        device.current(),
        mock.patch.object(device, "cuda", clock),
        mock.patch.multiple(timing, _require_clock=lambda _: None, _flush_buffer=lambda _: small),
        mock.patch.object(timing, "_seconds_between", return_value=50e-6),
    ):
        measure.time_alone(device, lambda *args: seen.append(args), [shared, 7, shared])
    device.synchronize()
    return [(q.data_ptr(), extent, k.data_ptr(), q.numpy().tolist()) for q, extent, k in seen[-4:]]


def test_each_repeat_of_a_short_launch_has_tensors_of_its_own(on_gpu):
    calls = on_gpu(child_repeats_a_short_launch)
    assert len({address for address, *_ in calls}) == 4
    assert all((extent, k, values) == (7, q, integers(4, 8).tolist()) for q, extent, k, values in calls)


def test_the_percentiles_are_those_of_the_samples():
    samples = [1e-3] * 96 + [2e-3, 3e-3, 4e-3, 5e-3, 90e-3]
    figures = measure.latency_figures(samples)
    assert (figures["seconds"], figures["p99_seconds"]) == pytest.approx((1e-3, 5e-3))


def test_a_library_of_the_release_can_be_measured_but_not_estimated(on_gpu, tmp_path, capsys):
    (path := tmp_path / "old.so").write_bytes(
        lzma.decompress((FIRST_RELEASE / "models" / "h100-split-k.xz").read_bytes())
    )
    bench(path, status=2)
    assert "Compile it again" in capsys.readouterr().err
    if run.read_manifest(path).machine == run.platform.machine():
        report, _ = on_gpu(child_measures, path, "--json", "-o", tmp_path / "r.html", "-o", tmp_path / "r.csv")
        assert sum(op["seconds"] for op in report["ops"]) == pytest.approx(report["model"]["seconds"])


@pytest.mark.parametrize(("whole", "launch", "status"), [(1, 1, 0), (0.9, 1, 1), (2, 1, 0), (1, 0.5, 0)])
def test_compare_exits_1_only_if_the_whole_model_is_slower(static, whole, launch, status):
    old = bench(static.path, "--json")
    old["model"]["seconds"] *= whole
    old["ops"][0]["seconds"] *= launch
    Path("old.json").write_text(json.dumps(old))
    text = bench(static.path, "--compare", "old.json", "-o", "r.csv", "-o", "r.md", "-o", "r.html", status=status)
    assert ("slower" in text) == (min(whole, launch) < 1)


def test_a_model_that_launches_nothing_has_every_form():
    path = tcsched.compile(model(lambda x: x, ((4,), "float16")), "a100").path
    bench(path, "-o", "old.json")
    assert "Launches: 0." in bench(path, "--compare", "old.json", "-o", "r.csv", "-o", "r.md", "-o", "r.html")


def test_bad_input_is_refused(static, dynamic, capsys):
    bench(dynamic.path, "-o", "other.json")
    results = load_results(Path("other.json"))
    files.write(
        Path("bad.json"), dataclasses.replace(results, model=dataclasses.replace(results.model, seconds="x")), []
    )
    for args, words in (
        (["absent.so"], "cannot read the compiled model"),
        ([static.path, "bert"], "alone"),
        ([static.path, "--cast", "fp16"], "already is"),
        ([static.path, "--gpu", "a100"], "compiled for sm_90a"),
        ([static.path, "--shape", "x=1x64"], "fixes axis 0"),
        ([dynamic.path, "--shape", "y=9x64"], "1 to 8"),
        ([dynamic.path, "--shape", "y=1..4x64"], "one size"),
        ([dynamic.path, "--shape", "z=1"], "unknown model input"),
        ([static.path, "--compare", "other.json"], "are for the input 'x: float16[64, 64]'"),
        ([static.path, "--compare", "bad.json"], "$.model.seconds"),
        ([static.path, "--compare", SAMPLE], "single workloads"),
        (["dense:m=16,n=16,k=16"], "Missing option '--gpu'"),
    ):
        bench(*args, status=2)
        assert words in capsys.readouterr().err


def test_a_model_for_an_unlisted_gpu_goes_by_that_gpus_names_and_has_no_roofline():
    a10g = describe_device("NVIDIA A10G", 86, 80)
    tcsched.compile(model(lambda x: op.matmul(x, const(integers(64, 64))), integers(24, 64)), a10g, "model.so")
    for options in ([], ["--gpu", "a10g-80sm"], ["--gpu", "NVIDIA A10G"]):
        report = bench("model.so", "--json", *options)
        assert (report["gpu"], [row["roofline_share"] for row in report["ops"]]) == ("a10g-80sm", [None])
