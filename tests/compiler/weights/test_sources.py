"""Which tensors of each kind of source are weights, and that no pass has used their values."""

import copy

import numpy as np
import onnx
import pytest
import tvm
from onnx import numpy_helper
from onnxruntime import quantization
from safetensors.numpy import load_file, save_file

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.model.checkpoint import open_checkpoint
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.run import run_model
from tcsched._tools.targets import ModelOptions, workloads_of
from tests.compiler.frontend.nets import encoder, encoder_feeds, residual_network
from tests.compiler.frontend.support import Net, normal, run_onnxruntime
from tests.compiler.int8.support import quantize_statically, typed
from tests.compiler.packed.test_onnx import n_bits
from tests.compiler.passes.models import const, integers, model, op
from tests.compiler.weights.support import Decoder, exported, nn, relative_error, torch


def compiled(source, folder, **options):
    return tcsched.compile(source, "a100", folder / "model.so", weights=folder / "first.safetensors", **options)


def run_with(library, tensors, inputs):
    save_file(tensors, path := library.path.with_name("second.safetensors"))
    return next(iter(run_model(library.path, inputs, "emulator", path).outputs.values()))


def with_initializers(source, tensors):
    changed = copy.deepcopy(source)
    for each in changed.graph.initializer:
        if each.name in tensors:
            each.CopyFrom(numpy_helper.from_array(tensors[each.name], each.name))
    return changed


def sorted_into(source):
    """The names of the weights, and those of the tensors that are compiled in."""
    load_model(source, apart=(apart := SourceWeights()))
    entries = apart._entries.values()
    return [{each.names[0] for each in entries if (each.crc32 is None) == is_weight} for is_weight in (True, False)]


def test_onnx_initializers_are_sorted_by_their_use():
    net = Net()
    x, named = net.input("x", normal(1, 1, 4, 4)), net.weight
    x = net.op("Resize", x, None, net.op("Mul", named(np.float32([1, 1, 1, 1]), "scales"), named(np.float32(1), "one")))
    x = net.op("Add", x, named(np.triu(np.full((4, 4), -np.inf, "f"), 1), "mask"))
    x = net.op("Add", x, named(np.zeros((4, 4), "f"), "zeros"))
    x = net.op("PRelu", x, named(np.float32([0.25]), "slope"))
    x = net.op("MatMul", x, named(np.eye(4, dtype="f"), "identity"))
    x = net.op("Add", net.op("MatMul", x, named(normal(4, 1), "head")), named(np.float32([0]), "bias"))
    x = net.op("Reshape", net.op("Mul", x, named(np.float32([0.5]), "half")), named(np.int64([-1]), "shape"))
    weights, fixed = sorted_into(net.model(x))
    assert weights == {"zeros", "slope", "identity", "head", "bias"}
    assert fixed == {"scales", "one", "mask", "half", "shape"}


def test_equal_parameters_that_an_exporter_merged_may_differ_in_a_checkpoint(tmp_path):
    net, x = Net(), integers(4, 8, dtype="float32")
    net.nodes.append(onnx.helper.make_node("Identity", [net.weight(np.zeros(8, "f"), "first")], ["second"]))
    library = compiled(net.model(net.op("Mul", net.op("Add", net.input("x", x), "first"), "second")), tmp_path)
    assert list(load_file(library.weights)) == ["first"]
    np.testing.assert_array_equal(run_with(library, {"first": x[0]}, net.feeds), (x + x[0]) * x[0])
    np.testing.assert_array_equal(run_with(library, {"first": x[0], "second": x[1]}, net.feeds), (x + x[0]) * x[1])


def test_a_relax_modules_weights(tmp_path):
    x, first, second = (integers(4, 8, dtype="float32", seed=seed) for seed in range(3))
    unnamed = model(lambda x: (x + const(first)) * const(first) + const(1, "float32"), x)
    found = run_with(compiled(unnamed, tmp_path), {"constant_0": first, "constant_1": second}, {"x": x})
    np.testing.assert_array_equal(found, (x + first) * second + 1)

    named = model(lambda x, a, b: op.multiply(x + a, b), x, x, x, names="xab")
    named["main"] = named["main"].with_attrs({"num_input": 1, "params": [tvm.runtime.tensor(first)] * 2})
    found = run_with(compiled(named, tmp_path), {"a": first, "b": second}, {"x": x})
    np.testing.assert_array_equal(found, (x + first) * second)


@pytest.mark.slow
def test_tied_weights_go_by_either_name_and_a_mask_may_not_change(tmp_path):
    module = Decoder()
    library = compiled(exported(module, torch.zeros(2, 8, dtype=torch.int64)), tmp_path, cast="float16")
    state = {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}
    assert set(state) - set(load_file(library.weights)) == {"head.weight", "mask"}

    def names_read(tensors):
        save_file(tensors, path := tmp_path / "second.safetensors")
        with open_checkpoint(path, read_manifest(library.path)) as found:
            return {each.name for each in found}

    assert "embed.weight" in names_read(state)
    assert "head.weight" in names_read({name: state[name] for name in state if name != "embed.weight"})
    with pytest.raises(Refused, match=r"'embed\.weight' and 'head\.weight' differ"):
        names_read(state | {"head.weight": -state["head.weight"]})
    with pytest.raises(Refused, match="'mask' has other values"):
        names_read(state | {"mask": np.ones_like(state["mask"])})


@pytest.mark.slow
def test_tuning_sees_the_librarys_workloads(tmp_path):
    """With its weights compiled in, this fresh norm's scale is one number, and its shift needs no second bias."""
    module = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)).half()
    program = exported(module, torch.zeros(1, 8, 4, 4).half())
    built = [each["workload"] for each in compiled(program, tmp_path).report["ops"]]
    apart, whole = (
        [str(w) for w, _ in workloads_of(program, GPUS["a100"], ModelOptions(weights_apart=b))] for b in (True, False)
    )
    assert built == apart != whole


def packed(_):
    """Two merged layers of 2 bits, whose integers are repacked into 4."""
    net = Net()
    x = net.input("x", normal(4, 50, dtype="float16"))
    layers = (n_bits(net, x, 16, 50, bits=2, zeros="packed", seed=seed)[0] for seed in range(2))
    return net.model(net.op("Mul", *layers)), net.feeds, {}, 5e-3


def statically_quantized(folder):
    source, feeds = residual_network(batch=2, batch_norm=False)
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    return quantize_statically(source, feeds, folder, "QDQ", **options), feeds, {}, 2e-2


def dynamically_quantized(folder):
    onnx.save(typed(encoder()), folder / "float.onnx")
    quantization.quantize_dynamic(folder / "float.onnx", folder / "int8.onnx")
    return onnx.load(folder / "int8.onnx"), encoder_feeds(2, 8), {"shapes": {"ids": (2, 8), "mask": (2, 8)}}, 2e-2


def dynamic_encoder(_):
    shapes = dict.fromkeys(("ids", "mask"), "batch,length")
    return encoder(), encoder_feeds(3, 11), {"shapes": shapes, "cast": "float16"}, 2e-3


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(packed, marks=pytest.mark.slow),
        pytest.param(statically_quantized, marks=pytest.mark.slow),
        pytest.param(dynamically_quantized, marks=pytest.mark.full),
        pytest.param(dynamic_encoder, marks=pytest.mark.full),
    ],
)
def test_an_onnx_model_runs_with_other_initializers(make, tmp_path):
    source, feeds, options, tolerance = make(tmp_path)
    library, generator = compiled(source, tmp_path, **options), np.random.default_rng(0)
    first = load_file(library.weights)
    second = {name: generator.permutation(array.ravel()).reshape(array.shape) for name, array in first.items()}
    changed = with_initializers(source, second)
    (before,), (wanted,) = run_onnxruntime(source, feeds), run_onnxruntime(changed, feeds)
    assert relative_error(run_with(library, second, feeds), wanted) < tolerance < relative_error(before, wanted) / 10
    whole = tcsched.compile(changed, "a100", tmp_path / "whole.so", **options).report
    for key in ("launches", "tensor_core_share"):
        assert library.report[key] == whole[key]
