"""LSTM, GRU and RNN, from ONNX and from PyTorch, at any length."""

import random

import numpy as np
import onnx
import pytest

import tcsched
from tcsched._base.errors import CheckFailed, Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.safetensors import write_safetensors
from tests.compiler.frontend.loop_support import Library
from tests.compiler.frontend.onnx_support import legacy_export
from tests.compiler.frontend.support import Net, assert_all_close, normal, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ANY_LENGTH = {"x": ["length:0..100000", "batch", 8]}


def layer(net, kind, x, *, features=8, width=8, dtype="float32", lengths=None, initial=(), peepholes=False, **options):
    directions, rows = 1 + (options.get("direction") == "bidirectional"), GATES[kind] * width
    shapes = [(directions, rows, features), (directions, rows, width), (directions, 2 * rows)]
    weights = [normal(*shape, seed=at, scale=0.3, dtype=dtype) for at, shape in enumerate(shapes)]
    rest = [lengths, *initial]
    if peepholes:
        rest = [*[*rest, None, None][:3], normal(directions, 3 * width, dtype=dtype)]
    return net.op(kind, x, *weights, *rest, hidden_size=width, outputs=2 + (kind == "LSTM"), **options)


def one_layer(kind="LSTM", dtype="float32", **options):
    net = Net()
    x = net.input("x", normal(1, 1, 8, dtype=dtype), ["length", "batch", 8])
    return net.model(*layer(net, kind, x, dtype=dtype, **options))


def test_one_library_runs_an_lstm_of_any_length_in_two_launches_a_step(tmp_path):
    library = Library(one_layer(width=3), tmp_path, shapes=ANY_LENGTH)
    for length, batch in ((10, 2), (1, 1), (3, 5), (10, 2), (10, 2)):
        counts = library.launches(x=normal(length, batch, 8))
        assert sorted(counts.values()) == [1, 1, 1, length, length]
        assert library.listed_launches(length=length, batch=batch) == sum(counts.values())
    y, hidden, memory = library(x=normal(0, 2, 8))
    assert y.shape == (0, 1, 2, 3) and hidden.shape == (1, 2, 3) and not hidden.any() and not memory.any()
    assert library.graphs() == 1


@pytest.mark.slow
def test_an_lstm_of_2000_steps_holds_little_but_its_input_and_its_output(tmp_path):
    library = Library(one_layer(width=16), tmp_path, shapes={"x": "lengthx1x8"})
    library.launches(x=normal(2000, 1, 8))
    needed = 2000 * (4 * 16 + 16) * 4
    assert needed <= library.workspace() <= needed + 1024
    assert abs(library.listed_workspace(length=2000) - library.workspace()) < 256
    library.launches(x=normal(10, 1, 8))


@pytest.mark.slow
def test_layers_share_the_memory_of_their_projected_inputs(tmp_path):
    net = Net()
    x = net.input("x", normal(1, 2, 8), ["length", 2, 8])
    for _ in range(3):
        x = net.op("Squeeze", layer(net, "LSTM", x)[0], [1])
    library = Library(net.model(x), tmp_path)
    library.launches(x=normal(100, 2, 8))
    assert library.workspace() < 100 * 2 * 8 * 4 * (4 + 3 + 1)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 8), (1, 2, 8)])
def test_fixed_shapes_with_no_loop_to_speak_of(tmp_path, shape):
    net = Net()
    model = net.model(*layer(net, "GRU", net.input("x", normal(*shape)), direction="bidirectional"))
    y, hidden = Library(model, tmp_path, shapes=None)(x=normal(*shape))
    assert (y.shape, hidden.shape) == ((shape[0], 2, shape[1], 8), (2, shape[1], 8))
    assert hidden.any() == all(shape)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "cast"), [("float16", None), ("bfloat16", "float16")])
def test_a_pytorch_layer_of_halves_with_its_weights_apart(tmp_path, dtype, cast):
    torch = pytest.importorskip("torch")
    from tests.compiler.frontend.torch_support import Function

    network = torch_network("LSTM", bidirectional=True).to(getattr(torch, dtype))
    model = Function(lambda x: network(x.to(getattr(torch, dtype)))[0].float())
    model.network, x = network, normal(5, 2, 8)
    program = torch.export.export(model, (torch.from_numpy(x),))
    library = tcsched.compile(program, "h100", tmp_path / "model.so", cast=cast, weights=tmp_path / "weights")
    assert library.report["tensor_core_share"] > 0.5
    assert_all_close(
        list(library({"tensors_0": x}, device="emulator").values()), in_pytorch(model, x), 2e-2 if cast else 2e-3
    )


def test_a_fixed_length_imports_to_as_little_as_a_dynamic_one():
    modules = [load_model(one_layer(), {"x": (length, 2, 8)}) for length in (10, 1_000_000)]
    assert len({len(each.script().splitlines()) for each in modules}) == 1


def random_layer(seed):
    rng, net = random.Random(seed), Net()
    kind, direction = list(GATES)[seed % 3], rng.choice(["forward", "reverse", "bidirectional"])
    directions, width, options = 1 + (direction == "bidirectional"), rng.choice([1, 3, 16]), {}
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[kind] * directions
    if rng.random() < 0.5:
        names = ["Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ScaledTanh", "HardSigmoid", "Elu", "Softsign"]
        options["activations"] = rng.choices([*names, "Softplus"], k=count)
        options |= {f"activation_{key}": [rng.uniform(0.2, 0.6) for _ in range(count)] for key in ("alpha", "beta")}
    if rng.random() < 0.4:
        options["clip"] = 0.7
    if kind != "RNN":
        options[{"GRU": "linear_before_reset", "LSTM": "input_forget"}[kind]] = rng.randrange(2)
    names = ["h", "c"][: rng.randrange(2 + (kind == "LSTM"))]
    has_lengths = rng.random() < 0.5

    def feeds(length, batch):
        lengths = {"lengths": np.array([length, *rng.choices(range(1, length + 1), k=batch - 1)], np.int32)}
        states = {name: normal(directions, batch, width, seed=at) for at, name in enumerate(names)}
        return {"x": normal(length, batch, 8), **(lengths if has_lengths else {}), **states}

    declared = {"x": ["length", "batch", 8], "lengths": ["batch"]} | dict.fromkeys(names, (directions, "batch", width))
    inputs = {name: net.input(name, array, declared[name]) for name, array in feeds(1, 1).items()}
    options |= {"lengths": inputs.get("lengths"), "initial": names, "peepholes": kind == "LSTM" and rng.random() < 0.5}
    return net.model(*layer(net, kind, "x", width=width, direction=direction, **options)), feeds


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(at, marks=pytest.mark.slow) for at in range(3)),
        *(pytest.param(at, marks=pytest.mark.full) for at in range(3, 36)),
    ],
)
def test_random_layers(tmp_path, seed):
    model, feeds = random_layer(seed)
    library = Library(model, tmp_path, tolerance=5e-5)
    for length, batch in ((5, 3), (1, 2), (2, 1)):
        library.launches(**feeds(length, batch))


@pytest.mark.slow
def test_the_batch_may_come_first(tmp_path):
    """onnxruntime has no such layout, so it is given the transposes."""
    models = []
    for layout in (1, 0):
        net = Net()
        x, h = net.input("x", normal(2, 5, 8)), net.input("h", normal(2, 2, 8))
        x, h = (each if layout else net.op("Transpose", each, perm=[1, 0, 2]) for each in (x, h))
        y, h = layer(net, "GRU", x, initial=[h], direction="bidirectional", layout=layout)
        if not layout:
            y, h = net.op("Transpose", y, perm=[2, 0, 1, 3]), net.op("Transpose", h, perm=[1, 0, 2])
        models.append(net.model(y, h))
    assert_all_close(Library(models[0], tmp_path)(**net.feeds), run_onnxruntime(models[1], net.feeds))


@pytest.mark.slow
def test_an_empty_sequence_ends_with_states_of_zero(tmp_path):
    net = Net()
    x, lengths = net.input("x", normal(3, 3, 8)), net.input("lengths", np.array([0, 2, 3], np.int32))
    initial = [net.input(name, normal(2, 3, 8)) for name in "hc"]
    model = net.model(*layer(net, "LSTM", x, lengths=lengths, initial=initial, direction="bidirectional"))
    Library(model, tmp_path).launches(**net.feeds)


@pytest.mark.slow
def test_a_length_beyond_the_input_is_an_error(tmp_path):
    net = Net()
    x, lengths = net.input("x", normal(3, 2, 8)), net.input("lengths", np.array([3, 1], np.int32))
    library = Library(net.model(layer(net, "RNN", x, lengths=lengths, direction="bidirectional")[0]), tmp_path)
    with pytest.raises(CheckFailed, match="index out of range"):
        library(x=normal(3, 2, 8), lengths=np.array([4, 1], np.int32))
    library.launches(x=normal(3, 2, 8), lengths=np.array([0, 2], np.int32))


@pytest.mark.parametrize(
    ("dtype", "options", "kind", "direction"),
    [
        pytest.param("float32", {"cast": "float16"}, "LSTM", "forward", marks=pytest.mark.slow),
        pytest.param("float16", {}, "LSTM", "bidirectional", marks=pytest.mark.full),
        pytest.param("float16", {}, "GRU", "forward", marks=pytest.mark.full),
        pytest.param("float16", {}, "RNN", "forward", marks=pytest.mark.full),
        pytest.param("float32", {"cast": "float16"}, "GRU", "bidirectional", marks=pytest.mark.full),
    ],
)
def test_both_gemms_run_on_tensor_cores_in_float16(tmp_path, dtype, options, kind, direction):
    model = one_layer(kind, dtype, width=16, direction=direction, **{"linear_before_reset": 1} if kind == "GRU" else {})
    library = Library(model, tmp_path, tolerance=4e-3, shapes={"x": "length:1..16,batch:1..2,8"}, **options)
    assert library.report["tensor_core_share"] == 1
    directions = 1 + (direction == "bidirectional")
    assert library.report["macs"] == 16 * 2 * directions * GATES[kind] * 16 * (8 + 16)
    short, long = (sum(library.launches(x=normal(length, 2, 8, dtype=dtype)).values()) for length in (3, 7))
    assert long - short == 2 * 4


@pytest.mark.slow
def test_weights_apart(tmp_path):
    model, other = one_layer("GRU", direction="bidirectional"), one_layer("GRU", direction="bidirectional")
    for weight in other.graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    library = Library(model, tmp_path, weights=tmp_path / "weights.safetensors")
    library.launches(x=normal(4, 2, 8))
    write_safetensors(
        tmp_path / "other.safetensors",
        {each.name: onnx.numpy_helper.to_array(each) for each in other.graph.initializer},
    )
    with tcsched.load(tmp_path / "model.so", "emulator", weights=tmp_path / "other.safetensors") as loaded:
        feeds = {"x": normal(4, 2, 8)}
        assert_all_close(list(loaded(feeds).values()), run_onnxruntime(other, feeds))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activations": ["Sigmoid", "Swish", "Tanh"]}, "no activation 'Swish'"),
        ({"activations": ["Sigmoid"]}, "needs 3 activations"),
        ({"features": 7}, "extents 8 and 7"),
        ({"direction": "sideways"}, "sideways"),
    ],
)
def test_a_malformed_layer_is_refused(options, words):
    with pytest.raises(Refused, match=words):
        load_model(one_layer(**options), ANY_LENGTH)


def torch_network(kind, **options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return getattr(torch.nn, kind)(8, 6, **options).eval()


def in_pytorch(network, x):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return [each.numpy() for each in torch.utils._pytree.tree_leaves(network(torch.from_numpy(x)))]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}, marks=pytest.mark.slow),
        pytest.param("LSTM", {"proj_size": 3, "bias": False}, marks=pytest.mark.full),
        pytest.param("LSTM", {"proj_size": 3, "bidirectional": True}, marks=pytest.mark.full),
        pytest.param("GRU", {"num_layers": 2, "dropout": 0.5}, marks=pytest.mark.full),
        pytest.param("RNN", {"bidirectional": True}, marks=pytest.mark.full),
        pytest.param("RNN", {"nonlinearity": "relu", "bias": False, "batch_first": True}, marks=pytest.mark.full),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_pytorchs_layers(tmp_path, kind, options):
    torch = pytest.importorskip("torch")
    network, x = torch_network(kind, **options), normal(3, 4, 8)
    library = tcsched.compile(torch.export.export(network, (torch.from_numpy(x),)), "a100", tmp_path / "model.so")
    assert_all_close(list(library({"input": x}, device="emulator").values()), in_pytorch(network, x))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("exporter", ["torch.export", "dynamo", "legacy"])
def test_pytorchs_exporters_with_a_dynamic_length(tmp_path, kind, exporter):
    torch = pytest.importorskip("torch")
    patches = pytest.importorskip("torch.export._patches")
    network, x = torch_network(kind, num_layers=2, bidirectional=True, batch_first=True), normal(2, 4, 8)
    axes, options = (
        {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},
        {"shapes": {"input": "batchxlengthx8"}},
    )
    getattr(torch.ops.aten, kind.lower()).input._dispatch_cache.clear()  # which holds the kernel of an earlier export
    if exporter == "legacy":
        model = legacy_export(network, {"input": x}, dynamic_axes={"input": {0: "batch", 1: "length"}})
    elif exporter == "dynamo":
        model = torch.onnx.export(network, (torch.from_numpy(x),), dynamic_shapes=(axes,), verbose=False).model_proto
    else:
        with getattr(patches, f"register_{kind.lower()}_while_loop_decomposition")():
            program = torch.export.export(network, (torch.from_numpy(x),), dynamic_shapes=(axes,))
        torch.export.save(program, model := tmp_path / "model.pt2")
        options = {}
    getattr(torch.ops.aten, kind.lower()).input._dispatch_cache.clear()
    library = tcsched.compile(model, "a100", tmp_path / "model.so", **options)
    for x in (normal(3, 9, 8), normal(1, 1, 8)):
        assert_all_close(list(library({"input": x}, device="emulator").values()), in_pytorch(network, x))
