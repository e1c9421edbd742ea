"""`tcsched compile` and `tcsched run`."""

import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.codegen import calls
from tcsched._kernels.build import build_kernels
from tcsched._runtime.model.agreement import compare
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.run import checked_inputs
from tcsched._tools.cli import steps
from tcsched._tools.cli.main import main
from tests.compiler.passes.models import integers

X, W, BIAS = integers(24, 64), integers(64, 40, seed=1), integers(40)
SPEC = "dense:m=24,n=40,k=64,epilogue=bias+relu"
SAMPLE = Path(__file__).with_name("manifest_v1.txt")


def save_layer(path, weight=W):
    nodes = [
        helper.make_node("MatMul", ["in/put:0", "w"], ["matmul"]),
        helper.make_node("Add", ["matmul", "bias"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["file"]),
    ]
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info("in/put:0", TensorProto.FLOAT16, X.shape)],
        [helper.make_tensor_value_info("file", TensorProto.FLOAT16, None)],
        [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(BIAS, "bias")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_layer("layer.onnx")
    np.savez("in.npz", **{"in/put:0": X})


@pytest.fixture
def command(capsys):
    def run(line):
        status = main(line.split())
        captured = capsys.readouterr()
        return status, json.loads(captured.out) if "--json" in line else captured.out, captured.err

    return run


def test_a_model_is_compiled_checked_and_run_by_its_own_names(command):
    status, text, _ = command("compile layer.onnx --gpu a100 --check")
    assert status == 0
    assert all(
        words in text for words in (SPEC, "100%", "1 kernel is untuned", "agrees with onnxruntime", "Wrote model.so")
    )
    assert "`tcsched tune layer.onnx --gpu a100 --log tuned.jsonl`" in text
    status, report, _ = command("run model.so --inputs in.npz --outputs out.npz --device emulator --json")
    assert (status, report["outputs"]) == (0, [{"name": "file", "dtype": "float16", "shape": [24, 40]}])
    np.testing.assert_array_equal(np.load("out.npz")["file"], np.maximum(X.astype(float) @ W + BIAS, 0))


def test_a_pytorch_program_is_checked_against_pytorch():
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Linear):
        def forward(self, x, factor, *, extra):
            return {"y": super().forward(x) * factor, "z": extra + 1}

    program = torch.export.export(Layer(64, 40).half(), (torch.from_numpy(X), 2), {"extra": torch.ones(3)})
    check = tcsched.compile(program, "a100", check=True).report["check"]
    assert (check["reference"], [output["ok"] for output in check["outputs"]]) == ("PyTorch", [True, True])


def test_a_tuned_config_is_in_the_kernel_that_a_new_process_builds():
    tcsched.tune("layer.onnx", "a100", "tuned.jsonl", trials=1)
    (record,) = map(json.loads, Path("tuned.jsonl").read_text().splitlines())
    # A config that no estimate would pick for so small a matmul.
    kernel = tcsched.build(SPEC, "a100", {"template": "wmma", "block_m": 128, "block_n": 128, "block_k": 32})
    record.update(config=kernel.config, origin="measured", seconds=1e-6, cubin_sha256=kernel.cubin_hash)
    with Path("tuned.jsonl").open("a") as log:
        print(json.dumps(record), file=log)
    line = "-m tcsched compile layer.onnx --gpu a100 --log tuned.jsonl --json"
    report = json.loads(subprocess.run([sys.executable, *line.split()], capture_output=True, check=True).stdout)
    (op,) = report["ops"]
    assert (op["workload"], op["implementation"], op["origin"], op["config"]) == (
        SPEC,
        "wmma",
        "measured",
        kernel.config,
    )
    assert (report["tensor_core_share"], report["log"]["hits"], report["log"]["misses"]) == (1, 1, 0)
    assert kernel.cubin in Path("model.so").read_bytes()


def test_a_wrong_kernel_fails_the_check_and_the_old_library_stays(command, monkeypatch):
    def build_without_relu(requests):
        return [
            dataclasses.replace(tcsched.build(SPEC.removesuffix("+relu"), gpu), workload=workload)
            for workload, gpu, *_ in requests
        ]

    monkeypatch.setattr(calls, "build_kernels", build_without_relu)
    Path("model.so").write_text("old")
    status, report, error = command("compile layer.onnx --gpu a100 --check --inputs in.npz --json")
    assert (status, report["check"]["ok"], report["output"]) == (1, False, None)
    assert "'file' disagrees with onnxruntime" in error
    assert Path("model.so").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["in.npz", "layer.onnx", "model.so"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile absent.onnx --gpu a100", "absent.onnx"),
        ("compile in.npz --gpu a100", "in.npz"),
        ("compile layer.onnx --gpu a1000", "unknown GPU"),
        ("compile layer.onnx --gpu a100 --log absent.jsonl", "absent.jsonl"),
        ("compile layer.onnx --gpu a100 --host sparc", "unknown host"),
        ("compile layer.onnx --gpu a100 --inputs in.npz", "--check"),
        ("compile layer.onnx --gpu a100 -o layer.onnx", "would overwrite an input"),
        ("compile layer.onnx --gpu a100 -o absent/model.so", "cannot write"),
        ("compile layer.onnx --gpu a100 -o .", "it is a folder"),
        ("run absent.so --inputs in.npz --outputs out.npz", "cannot read the compiled model"),
        ("run layer.onnx --inputs in.npz --outputs out.npz", "not a compiled model"),
        ("run layer.onnx --inputs layer.onnx --outputs out.npz", "not an .npz file"),
        ("run layer.onnx --inputs in.npz --outputs in.npz", "would overwrite an input"),
    ],
)
def test_bad_input_is_refused_by_name_and_nothing_is_written(command, line, words):
    status, _, error = command(line)
    assert status == 2
    assert words in error
    assert sorted(path.name for path in Path().iterdir()) == ["in.npz", "layer.onnx"]


def test_the_summary_fits_a_terminal_and_gives_a_reason_once(command):
    widths = range(8, 16)
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in widths]
    weights = [numpy_helper.from_array(np.ones((n, n + 1), "float32"), f"w{n}") for n in widths]
    x, *outputs = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (2, n)) for n in range(8, 17))
    graph = helper.make_graph(nodes, "deep", [x], outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "deep.onnx")
    (_, short, _), (_, long, _) = (command(f"compile deep.onnx --gpu a100{more}") for more in ("", " --verbose"))
    assert len(short.splitlines()) <= 16
    assert max(map(len, short.splitlines())) <= 120
    assert short.count("float32 × float32") == long.count("float32 × float32") == 1
    for words in ("x8: float32[2, 8]", "5 more", "Launches      8,", "kB of weights", "0% of", "8 dense: ", "bench"):
        assert words in short
    assert all(f"k={n}," in long for n in widths)
    assert "x16: float32[2, 16]" in long


def test_a_long_compile_says_what_it_is_doing(command, monkeypatch):
    monkeypatch.setattr(steps, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(steps, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(calls, "build_kernels", lambda requests: [build_kernels(requests), time.sleep(0.3)][0])
    status, report, progress = command("compile layer.onnx --gpu a100 --json")
    assert (status, report["launches"]) == (0, 1)
    assert "building tensor-core kernels, 1 of 1" in progress


IDS, SCALE = np.zeros((2, 9), "int64"), np.zeros((2, 3), "float16")


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"ids": IDS}, r"missing input: 'scale' \(float16\[batch, 3\]\)"),
        ({"idz": IDS, "scale": SCALE}, "Did you mean 'ids'"),
        ({"ids": IDS, "scale": SCALE.astype("float32")}, r"is float32\[2, 3\], and the model takes float16"),
        ({"ids": IDS, "scale": SCALE[:1]}, "with batch = 2"),
        ({"ids": IDS[0], "scale": SCALE}, r"is int64\[9\]"),
        ({"ids": np.zeros((2, 513), "int64"), "scale": SCALE}, "length has size 513.*1 to 512"),
        ({"ids": IDS[:0], "scale": SCALE[:0]}, "batch has size 0"),
    ],
)
def test_inputs_are_checked_against_a_version_1_manifest(inputs, words):
    manifest = read_manifest(SAMPLE)
    assert [array.shape for array in checked_inputs(manifest, {"scale": SCALE, "ids": IDS})] == [(2, 9), (2, 3)]
    with pytest.raises(Refused, match=words):
        checked_inputs(manifest, inputs)


def test_a_newer_format_is_named():
    Path("newer.so").write_text(SAMPLE.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(Refused, match=r"has format 99.*Upgrade"):
        read_manifest(Path("newer.so"))


@pytest.mark.parametrize(
    ("change", "ok"),
    [
        (lambda a: a * 1.001, True),
        (lambda a: a * 1.02, False),
        (lambda a: np.where(np.arange(a.size) == 7, 1.1, a), False),
        (lambda a: np.where(np.arange(a.size) == 7, np.nan, a), False),
        (lambda a: a[None], False),
    ],
)
def test_the_check_notices_a_drift_one_wrong_element_a_nan_and_a_shape(change, ok):
    right = np.ones(10_000)
    assert compare("y", change(right), right, 1e-2).ok is ok
