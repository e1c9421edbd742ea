import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.driver import NoGpu
from tcsched._search.tuner import session
from tcsched._tools import tune as tune_module
from tcsched._tools.cli.main import main
from tests.search.log.records import lines
from tests.search.tuner.fakes import DENSE, TINY_SPACE, Builder
from tests.search.tuner.test_loop import failing_builder


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    def absent():
        raise NoGpu("no NVIDIA driver was found.")

    monkeypatch.setattr(session, "gpu_runner", absent)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.toml").write_text(TINY_SPACE)


def save_two_layers(path):
    """matmul + bias + relu, then a second matmul."""
    generator = np.random.default_rng(0)
    shapes = {"w": (64, 96), "b": (96,), "v": (96, 32)}
    weights = [numpy_helper.from_array(generator.normal(size=shapes[name]).astype("float16"), name) for name in shapes]
    steps = [("MatMul", ["x", "w"], "p"), ("Add", ["p", "b"], "q"), ("Relu", ["q"], "r"), ("MatMul", ["r", "v"], "y")]
    ends = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT16, [64, size]) for name, size in (("x", 64), ("y", 32))
    ]
    nodes = [helper.make_node(op, inputs, [output]) for op, inputs, output in steps]
    graph = helper.make_graph(nodes, "two_layers", ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.mark.slow
def test_a_tuned_models_config_is_in_the_kernel_that_a_new_process_builds(tmp_path):
    save_two_layers(tmp_path / "model.onnx")
    report = tcsched.tune("model.onnx", "a100", "all.jsonl", trials=1, space="tiny.toml")
    assert [(one["status"], one["origin"]) for one in lines(tmp_path / "all.jsonl")] == [("ok", "estimated")] * 2
    (fused,) = (one for one in lines(tmp_path / "all.jsonl") if "bias+relu" in one["workload"])
    assert fused["config"] in [row["config"] for row in report["workloads"]]
    (tmp_path / "one.jsonl").write_text(json.dumps(fused))

    command = [sys.executable, "-m", "tcsched", "compile", "model.onnx", "--gpu", "a100", "--log", "one.jsonl"]
    compiled = json.loads(
        subprocess.run([*command, "-o", "model.so", "--json"], capture_output=True, check=True).stdout
    )
    assert compiled["log"] == {"hits": 1, "shipped_hits": 0, "misses": 1}
    kernel = tcsched.build(fused["workload"], gpu="a100", log="one.jsonl")
    assert (kernel.config, kernel.origin, kernel.cubin_hash) == (fused["config"], "estimated", fused["cubin_sha256"])
    assert kernel.cubin in (tmp_path / "model.so").read_bytes()
    assert tcsched.build(fused["workload"], gpu="a100").config != fused["config"]


def test_a_run_in_which_everything_fails_exits_1_with_the_causes(monkeypatch, capsys):
    monkeypatch.setattr(tune_module, "Compiler", lambda gpu, cuda: Builder(gpu, failing_builder))
    args = ["tune", DENSE, "--gpu", "a100", "--log", "log", "--trials", "10000", "--space", "tiny.toml"]
    assert main([*args, "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["failures"] == {"build": 4, "spill": 4}
    assert "[8/8]" in printed.err
    assert main(args) == 1
    assert "4 build, 4 spill" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([DENSE, "--measure"], "cannot measure: no NVIDIA driver"),
        ([f"{DENSE},dtype=float32"], "float32 × float32"),
        ([DENSE, "dense:m=1"], "missing: n, k"),
        ([DENSE, "--trials", "0"], "--trials"),
        ([DENSE, "--time", "nan"], "above 0"),
        ([DENSE, "--key", "lab"], "go together"),
        ([DENSE, "--space", "absent.toml"], "absent.toml"),
        ([DENSE, "--space", "tiny.toml", "--gpu", "t4"], "no config that suits"),
        ([DENSE, "--cast", "float16"], "apply to models"),
        ([DENSE, "--log", "tiny.toml/log"], "cannot write the log"),
        (["absent.onnx"], "absent.onnx"),
    ],
)
def test_bad_input_is_refused_before_a_log_is_made(tmp_path, capsys, args, words):
    assert main(["tune", "--gpu", "a100", "--log", "log", *args]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("options", [{"trials": 2.5}, {"time": -1}, {"seed": -1}, {"log": None}, {"targets": []}])
def test_the_function_refuses_bad_arguments(options):
    with pytest.raises(Refused):
        tcsched.tune(**{"targets": DENSE, "gpu": "a100", "log": "log", **options})


@pytest.mark.parametrize("space", [123, {"block_m": [64]}, [{"template": "mma", "block_m": 64}]])
def test_a_space_that_is_no_path_is_refused(tmp_path, space):
    with pytest.raises(tcsched.TcschedError, match="path of its TOML file"):
        tcsched.tune("dense:m=64,n=64,k=64", "a100", tmp_path / "log", space=space)
