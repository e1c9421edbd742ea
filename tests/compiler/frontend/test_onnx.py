"""Imported ONNX models against onnxruntime."""

import gc
import re

import numpy as np
import onnx
import pytest
from onnx import helper
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.onnx.walk import Walker
from tcsched._compiler.passes import run_stages
from tests.compiler.frontend.nets import encoder, encoder_feeds, residual_network
from tests.compiler.frontend.support import Net, assert_all_close, normal, on_cpu, operators, run_onnxruntime


def check(net, *outputs, shapes=None):
    model = net.model(*outputs)
    mod = load_model(model, shapes)
    assert_all_close(on_cpu(mod)(*net.feeds.values()), run_onnxruntime(model, net.feeds))
    return mod


def test_a_function_that_another_thread_has_open_gets_none_of_the_model(monkeypatch):
    add, others = Walker._add, []

    def add_within_another(*args):
        # TVM keeps one stack of open functions, so this is how another thread's looks from here.
        others.append(builder := relax.BlockBuilder())
        with builder.function("other", []):
            add(*args)
            builder.emit_func_output(relax.const(0))

    monkeypatch.setattr(Walker, "_add", add_within_another)
    net = Net()
    check(net, net.op("Relu", net.input("x", normal(3, 4))))
    assert others and not any(builder.get()["other"].body.blocks for builder in others)


def test_one_module_serves_every_batch_and_length():
    model = encoder()
    mod = load_model(model, {"ids": "1..4xseq"})
    assert not {"shape_of", "shape_to_tensor", "tensor_to_shape"} & set(operators(mod))
    run = on_cpu(mod)
    for batch, length in ((1, 3), (3, 40)):
        feeds = encoder_feeds(batch, length)
        assert_all_close(run(*feeds.values()), run_onnxruntime(model, feeds))


def test_a_position_table_bounds_the_length():
    bounds = load_model(encoder(positions=40), {"ids": "1xseq"})["main"].attrs["tir_var_upper_bound"]
    assert list(bounds.values()) == [40]
    with pytest.raises(Refused, match=r"up to 40, not .*64"):
        load_model(encoder(positions=40), {"ids": "1x1..64"})
    with pytest.raises(Refused, match=r"node .*\(Add\) with inputs float32\[1, 41, 32\], float32\[1, 40, 32\]"):
        load_model(encoder(positions=40), {"ids": "1x41"})


@pytest.mark.parametrize("shape", ["3x5x4", "nxmx4"])
def test_arithmetic_on_shapes(shape):
    net = Net()
    x = net.input("x", normal(3, 5, 4), ["n", "m", 4])
    dims = net.op("Shape", x)
    rows = net.op("Mul", net.op("Slice", dims, [0], [1]), net.op("Shape", x, start=1, end=2))
    flat = net.op("Reshape", x, net.op("Concat", rows, net.op("Div", net.op("Gather", dims, [-1]), [2]), [-1], axis=0))
    target = net.op("Concat", net.op("Slice", dims, [0], [2]), [-1], axis=0)
    ones = net.op("ConstantOfShape", net.op("Shape", target), value=helper.make_tensor("one", 7, [1], [1]))
    spread = net.op(
        "Expand", normal(4), net.op("Where", net.op("Equal", target, net.op("Mul", ones, -1)), ones, target)
    )
    length = net.op("Gather", dims, 1)
    scaled = net.op("Div", x, net.op("Sqrt", net.op("Cast", length, to=1)))
    outputs = (flat, spread, scaled, net.op("Range", 0, length, 1), net.op("ConstantOfShape", dims), net.op("Size", x))
    check(net, *outputs, dims, net.op("Reshape", x, [0, -1]), shapes={"x": shape})


@pytest.mark.parametrize("shape", ["6x7", "nxm"])
def test_slices_clamp_as_onnx_says(shape):
    net = Net()
    x = net.input("x", normal(6, 7), ["n", "m"])
    bounds = [(1, 2**63 - 1, 1), (-2, 100, 1), (-100, -1, 2), (0, 3, 1), (-1, -(2**63), -1), (4, 1, -2)]
    outputs = [net.op("Slice", x, [start], [end], [-1], [step]) for start, end, step in bounds]
    check(net, *outputs, net.op("Slice", x, [0], net.op("Shape", x, start=1), [0]), shapes={"x": shape})


def test_negative_indices_count_from_the_end():
    net = Net()
    check(net, net.op("Gather", normal(5, 3), net.input("indices", np.array([[0, -1], [-5, 4]]))))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_automatic_padding(mode):
    net = Net()
    x, window = net.input("x", normal(1, 2, 7, 8)), {"auto_pad": mode, "kernel_shape": [2, 3], "strides": [2, 2]}
    mod = check(net, net.op("Conv", x, normal(3, 2, 2, 3), **window), net.op("MaxPool", x, **window))
    assert "nn.pad" not in operators(mod)


def test_gemm_scales_and_powers():
    net = Net()
    y = net.op("Gemm", net.input("x", normal(5, 3)), normal(4, 5), normal(4), alpha=0.3, beta=2.0, transA=1, transB=1)
    whole = net.op("Pow", net.input("whole", np.arange(-9, 9)), 3)
    check(net, whole, net.op("Pow", y, np.float32(2)), net.op("Pow", y, 3), net.op("Constant", value_floats=[1.5, 2]))


@pytest.mark.parametrize(("axis", "recognised"), [(-1, True), (0, False)])
def test_layer_norm_is_recognised_when_it_is_spelt_out(axis, recognised):
    net = Net(opset=11)
    x = net.input("x", 5 + normal(3, 8))
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, np.float32(2)), axes=[axis])
    standard = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, np.float32(0.1))))
    mod = check(net, net.op("Add", net.op("Mul", standard, normal(8)), normal(8, seed=1)))
    assert ("nn.layer_norm" in operators(run_stages(mod, "dataflow", "simplify"))) == recognised


def test_standard_attention():
    net, widths = Net(opset=23), {"q": 16, "k": 8, "v": 8}
    query, key, value = (net.input(name, normal(2, 5, width, seed=ord(name))) for name, width in widths.items())
    check(net, net.op("Attention", query, key, value, normal(5, 5), q_num_heads=4, kv_num_heads=2, is_causal=1))


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_branches(condition, known):
    def branch(op):
        return helper.make_graph([helper.make_node(op, ["x"], [op])], op, [], [onnx.ValueInfoProto(name=op)])

    net = Net()
    net.input("x", normal(4))
    test = np.array(condition) if known else net.input("test", np.array(condition))
    check(net, net.op("If", test, then_branch=branch("Relu"), else_branch=branch("Neg")))


def test_external_data(tmp_path):
    model, feeds = residual_network()
    expected, path = run_onnxruntime(model, feeds), tmp_path / "net.onnx"
    onnx.save(model, path, save_as_external_data=True, location="net.data")
    assert_all_close(on_cpu(load_model(path))(*feeds.values()), expected)
    with pytest.raises(Refused, match="in another file"):
        load_model(onnx.load(path, load_external_data=False))
    (tmp_path / "net.data").write_bytes(bytes(100))
    with pytest.raises(Refused, match=r"external data|cannot read the weight"):
        load_model(path)
    (tmp_path / "net.data").unlink()
    with pytest.raises(Refused, match=r"external data.*net\.data"):
        load_model(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "not an ONNX model"),
        (b"hello, this is text", "not an ONNX model"),
        (encoder().SerializeToString()[:5000], "corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
    ids=["missing", "empty", "text", "cut", "pointer"],
)
def test_a_bad_file_gets_one_short_line(tmp_path, content, words):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Refused, match=words) as caught:
        load_model(str(path))
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("model", [None, 3, {"main": 1}])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(Refused, match="a model is an ONNX file"):
        load_model(model)


def test_an_unknown_operator_is_named_with_its_node():
    net = Net()
    x = net.op("Det", net.input("x", normal(2, 2)), name="head/det")
    with pytest.raises(Refused, match=r"'Det' \(node 'head/det'\), 'acme.Relu' \(node 'mine'\)"):
        load_model(net.model(net.op("Relu", x, name="mine", domain="acme")))


def test_a_node_that_does_not_convert_is_named(capfd):
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", normal(2, 3)), normal(4, 5), name="proj"))
    with pytest.raises(Refused, match=r"node 'proj' \(MatMul\) with inputs float32\[2, 3\], float32\[4, 5\]"):
        load_model(model)
    gc.collect()
    assert capfd.readouterr() == ("", "")


def test_a_value_that_nothing_defines_is_named():
    net = Net()
    with pytest.raises(Refused, match="'ghost'"):
        load_model(net.model(net.op("Add", net.input("x", normal(2)), "ghost")))


def test_names_stay_data():
    net, names = Net(), ["a b", "a.b", "float", 'x"); /* ../é']
    inputs = [net.input(name, normal(3), [names[-1]]) for name in names]
    mod = check(net, net.op("Sum", *inputs, name=names[-1]), shapes={"float": "?"})
    assert list(mod.attrs["tcsched.inputs"]) == names
    params = mod["main"].params
    variables = [param.name for param in params] + [params[0].ty.shape[0].name]
    assert len(set(variables)) == 5 and all(re.fullmatch(r"(in|axis)_\w+", name, re.ASCII) for name in variables)
