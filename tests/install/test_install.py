"""The package as users get it: in a new environment outside the checkout, it tunes, compiles and runs a model."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.install.support import CHECKOUT, new_environment, run

pytestmark = pytest.mark.install

# An older pip takes a URL with no host for a path.
GIT_URL = f"git+{CHECKOUT.as_uri()}".replace("///", "//localhost/", 1)


def save_layer(path, weight):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT16, [24, weight.shape[0]])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, [24, weight.shape[1]])
    graph = helper.make_graph(nodes, "layer", [x], [y], [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_does_the_whole_job(source, tmp_path, request):
    url = GIT_URL if source == "git" else request.getfixturevalue("wheel")
    programs = new_environment(tmp_path, f"tcsched[onnx] @ {url}")

    def tcsched(*arguments):
        return json.loads(run(programs / "tcsched", *arguments, "--json", cwd=tmp_path))

    generator = np.random.default_rng(0)
    x, weight = (generator.integers(-3, 4, shape).astype(np.float16) for shape in ((24, 64), (64, 48)))
    save_layer(tmp_path / "layer.onnx", weight)
    np.savez(tmp_path / "in.npz", x=x)
    tcsched("tune", "layer.onnx", "--gpu", "a100", "--log", "tuning.jsonl")
    report = tcsched("compile", "layer.onnx", "--gpu", "a100", "--log", "tuning.jsonl", "-o", "layer.so", "--check")
    assert report["tensor_core_share"] == 1
    assert report["ops"][0]["log"] == "user"
    tcsched("run", "layer.so", "--inputs", "in.npz", "--outputs", "out.npz", "--device", "emulator")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], np.maximum(x @ weight, 0), strict=True)

    tcsched("export", "dense:m=24,n=48,k=64", "--gpu", "h100", "-o", "exported")
    header = Path(tcsched("cpp")["header"])
    assert sorted(path.name for path in header.parent.rglob("*.hpp")) == sorted(
        path.name for path in CHECKOUT.glob("tcsched/include/**/*.hpp")
    )
    shipped = (
        "import pathlib, tcsched; print(*(p.name for p in pathlib.Path(tcsched.__file__).parent.glob('_shipped/*/*')))"
    )
    names = run(programs / "python", "-c", shipped, cwd=tmp_path).split()
    assert set(names) >= {
        path.name for path in [*CHECKOUT.glob("schedules/*.toml"), *CHECKOUT.glob("tuning_logs/*.jsonl")]
    }
