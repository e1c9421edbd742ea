"""The package as users get it: in a new environment outside the checkout, it tunes, compiles and runs a model."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def built_wheel(folder):
    """Built from the source distribution, so that one is shown to be whole too."""
    run("git", "clone", "--quiet", CHECKOUT, "source", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel.as_uri()


def git_url(folder):
    # An older pip takes a URL with no host for a path.
    return f"git+{CHECKOUT.as_uri()}".replace("///", "//localhost/", 1)


def save_layer(path, weight):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT16, [24, weight.shape[0]])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, [24, weight.shape[1]])
    graph = helper.make_graph(nodes, "layer", [x], [y], [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_does_the_whole_job(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    programs = tmp_path / "environment" / "bin"
    run(programs / "pip", "install", "--quiet", f"tcsched[onnx] @ {source(tmp_path)}", cwd=tmp_path)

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
    shipped = (
        "import pathlib, tcsched; print(*(p.name for p in pathlib.Path(tcsched.__file__).parent.glob('_shipped/*/*')))"
    )
    names = run(programs / "python", "-c", shipped, cwd=tmp_path).split()
    assert set(names) >= {
        path.name for path in [*CHECKOUT.glob("schedules/*.toml"), *CHECKOUT.glob("tuning_logs/*.jsonl")]
    }
