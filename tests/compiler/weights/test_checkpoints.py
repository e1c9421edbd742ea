"""What loading takes and refuses, the memory that libraries share, and the files that compiling writes."""

import json
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import tcsched
from tcsched._base.errors import Failed, Refused
from tcsched._runtime.model.checkpoint import open_checkpoint
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.serve.emulated import _process_for, emulated_gpu
from tcsched._tools.cli.main import main
from tcsched.emulator._driver import driver_counts
from tests.compiler.frontend.support import Net
from tests.compiler.passes.models import integers
from tests.tools.bench.test_bench_model import child_measures

X = integers(8, 64, dtype="float32")


def weights_for(seed):
    return {"w": integers(64, 64, dtype="float32", seed=seed), "b": integers(64, dtype="float32", seed=seed)}


def layer(transposed=False, rows=8):
    net, weights = Net(), weights_for(0)
    names = [net.weight(array, name) for name, array in weights.items()]
    y = net.op("Gemm", net.input("x", X[:rows]), *names, transB=int(transposed))
    return net.model(net.op("Mul", y, net.weight(np.float32(2), "two")))


def assert_runs_with(model, weights):
    (found,) = model({"x": X}).values()
    np.testing.assert_array_equal(found, 2 * (X @ weights["w"].astype("f") + weights["b"].astype("f")))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return tcsched.compile(
        layer(), "h100", folder / "a.so", cast="float16", weights=folder / "a.safetensors", check=True
    )


@pytest.fixture
def saved(tmp_path):
    def saved(tensors, name="second.safetensors"):
        save_file(tensors, tmp_path / name)
        return tmp_path / name

    return saved


def on_the_gpu(compiled, counter="bytes_in_use"):
    return _process_for(emulated_gpu(read_manifest(compiled.path))).call(driver_counts)[counter]


def test_the_file_has_the_sources_own_tensors_and_the_result_of_compile_runs_with_it(compiled):
    np.testing.assert_equal(load_file(compiled.weights), weights_for(0))
    assert weights_for(0)["w"].astype("float16").T.tobytes() not in compiled.path.read_bytes()
    assert compiled.report["memory"]["weights"] == 64 * 64 * 2 + 64 * 4
    assert_runs_with(lambda inputs: pickle.loads(pickle.dumps(compiled))(inputs, device="emulator"), weights_for(0))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_second_checkpoint_may_be_narrower_and_hold_more(compiled, saved, dtype):
    second = {name: array.astype(dtype) for name, array in weights_for(1).items()}
    path = saved({**second, "steps": np.array(7), "two": np.array(2, dtype)})
    with tcsched.load(compiled.path, "emulator", weights=path) as model:
        assert_runs_with(model, second)


def test_a_sharded_checkpoint(compiled, saved, tmp_path):
    second, index = weights_for(2), tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {name: saved({name: second[name]}, name).name for name in second}}))
    with tcsched.load(compiled.path, "emulator", weights=index) as model:
        assert_runs_with(model, second)
    index.write_text(json.dumps({"weight_map": {"w": f"../{tmp_path.name}/w", "b": "b"}}))
    with pytest.raises(Refused, match="not an index of safetensors files that lie beside it"):
        tcsched.load(compiled.path, "emulator", weights=index)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": None}, "lacks the weight 'b'"),
        ({"w": None, "model.w": X}, "lacks the weight 'w'. It has 'model.w'"),
        ({"w": X}, r"'w' is float32\[8, 64\] in .* needs float32\[64, 64\]"),
        ({"b": np.zeros(64)}, r"'b' is float64\[64\] in .* needs float32\[64\]. Convert"),
        ({"two": np.array(3, "float32")}, "'two' has other values"),
        ({"w": np.eye(64, dtype="float32") * 65520}, "cannot load 'w' from .* would overflow float16"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(compiled, saved, changes, message):
    tensors = {name: array for name, array in (weights_for(1) | changes).items() if array is not None}
    before = on_the_gpu(compiled)
    with pytest.raises(Refused, match=message):
        tcsched.load(compiled.path, "emulator", weights=saved(tensors))
    assert on_the_gpu(compiled) == before


def test_an_infinity_is_no_overflow(compiled, saved):
    second = {**weights_for(1), "w": np.full((64, 64), np.inf, "float32")}
    with tcsched.load(compiled.path, "emulator", weights=saved(second)) as model:
        assert all(np.isposinf(y).all() for y in model({"x": np.ones_like(X)}).values())


def test_a_file_that_is_cut_short_or_has_a_damaged_header_is_refused(compiled, tmp_path):
    content, manifest, path = compiled.weights.read_bytes(), read_manifest(compiled.path), tmp_path / "damaged"
    header_end = content.rindex(b"]}}")
    flipped = (content[:at] + b"\xff" + content[at + 1 :] for at in range(header_end))
    for damaged in (*(content[:length] for length in (0, 7, 20, len(content) - 1)), *flipped):
        path.write_bytes(damaged)
        with pytest.raises(Refused, match="damaged"), open_checkpoint(path, manifest):
            pass


def test_a_library_takes_weights_only_if_they_are_apart(compiled, tmp_path):
    with pytest.raises(Refused, match=r"holds no weights.*'a\.safetensors'"):
        tcsched.load(compiled.path, "emulator")
    for path, message in ((tmp_path / "absent", "No such file"), (tmp_path, "not a plain file"), ({}, "not dict")):
        with pytest.raises(Refused, match=message):
            tcsched.load(compiled.path, "emulator", weights=path)
    whole = tcsched.compile(layer(), "h100", tmp_path / "whole.so", cast="float16")
    with pytest.raises(Refused, match="has its weights compiled in"):
        tcsched.load(whole.path, "emulator", weights=compiled.weights)


def test_libraries_share_the_weights_whose_layouts_agree_until_the_last_is_closed(compiled, saved, tmp_path):
    one_row, transposed = (
        tcsched.compile(source, "h100", tmp_path / name, cast="float16", weights=tmp_path / "own.safetensors")
        for name, source in (("one_row.so", layer(rows=1)), ("transposed.so", layer(transposed=True)))
    )
    path, start = saved(weights_for(1)), on_the_gpu(compiled)

    def load(library):
        before = on_the_gpu(compiled)
        return tcsched.load(library.path, "emulator", weights=path), on_the_gpu(compiled) - before

    models, growths = zip(load(one_row), load(compiled), load(transposed), strict=True)
    assert growths == (64 * 64 * 2 + 64 * 4, 0, 64 * 64 * 2)
    with path.open("r+b") as file:  # the same file, at the same size
        file.write(saved(weights_for(2), "third.safetensors").read_bytes())
    later, growth = load(compiled)
    assert growth == growths[0]
    models[0].close()
    assert_runs_with(models[1], weights_for(1))
    assert_runs_with(later, weights_for(2))
    for model in (*models, later):
        model.close()
    assert on_the_gpu(compiled) == start


def test_a_restarted_emulator_does_not_take_up_a_changed_checkpoint(compiled, saved):
    with tcsched.load(compiled.path, "emulator", weights=saved(weights_for(1))) as model:
        saved(weights_for(2))
        _process_for(emulated_gpu(model._manifest)).stop()
        with pytest.raises(Failed, match=r"second\.safetensors' has changed"):
            model({"x": X})


def test_compiling_overwrites_no_input_and_no_checkpoint(saved, tmp_path):
    source, library = tmp_path / "layer.onnx", tmp_path / "layer.so"
    onnx.save(layer(), source, save_as_external_data=True, location="layer.data")
    refusals = {
        source: "would overwrite an input",
        tmp_path / "layer.data": "would overwrite an input",
        library: "cannot both be",
        saved(weights_for(1)): "would overwrite the checkpoint",
    }
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for weights, message in refusals.items():
        with pytest.raises(Refused, match=message):
            tcsched.compile(source, "h100", library, weights=weights)
    with pytest.raises(Refused, match="unknown model input"):
        tcsched.compile(source, "h100", library, weights=tmp_path / "new.safetensors", shapes={"z": (1,)})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_the_commands(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "layer.onnx")
    np.savez("in.npz", x=X)
    second, options = saved(weights_for(1)).name, "layer.onnx --gpu h100 --cast float16"

    def run(command, status=0):
        assert main(command.split()) == status
        return "".join(capsys.readouterr())

    for _ in range(2):  # it may overwrite the file that it wrote itself
        text = run(f"compile {options} --weights w.safetensors")
    assert "--weights-apart" in text and "bench model.so --weights=w.safetensors" in text
    run(f"run model.so --weights {second} --inputs in.npz --outputs out.npz --device emulator")
    assert_runs_with(lambda _: dict(np.load("out.npz")), weights_for(1))
    assert "overwrite an input" in run(f"run model.so --weights {second} --inputs in.npz --outputs {second}", 2)
    process = _process_for(emulated_gpu(read_manifest(tmp_path / "model.so")))
    text, _ = process.call(child_measures, tmp_path / "model.so", "--weights", tmp_path / second)
    assert "median" in text
