"""A small file that asks for too much is refused before the work is done, and importing takes linear time."""

import numpy as np
import onnx
import onnx.parser
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.codegen.capacity import Capacity
from tcsched._compiler.codegen.interface import describe_model
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.onnx.converters import shapes as shape_converters
from tcsched._compiler.frontend.onnx.walk import Walker
from tcsched._compiler.passes import prepare
from tcsched._compiler.transform import constants
from tcsched._cuda.gpus import GPUS, resolve_gpu
from tcsched._cuda.gpus.memory import most_memory_bytes
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.serve.arguments import read_inputs
from tests.compiler.frontend.support import Net, assert_all_close, normal, on_cpu, operators, run_onnxruntime
from tests.compiler.passes.models import const, model, op

BILLION, ONE = 10**9, np.float32(1)


@pytest.fixture
def converted(monkeypatch):
    """The nodes that the ONNX importer has converted so far, as often as it has."""
    nodes, add = [], Walker._add
    monkeypatch.setattr(Walker, "_add", lambda self, node, used: (nodes.append(node), add(self, node, used)))
    return nodes


def nested_loops(*counts, condition=""):
    body = "x0 = Neg(in0)"
    for level, count in enumerate(reversed(counts)):
        body = f"""
            count{level} = Constant <value_int = {count}> ()
            [loop{level}] x{level + 1} = Loop(count{level}, {condition}, in{level + 1}) <
                body = g (int64 i{level}, bool go{level}, float[2] in{level}) => (bool on{level}, float[2] x{level}) {{
                    on{level} = Identity(go{level})
                    {body}
                }}>"""
    graph = f"net (float[2] in{len(counts)}) => (float[2] x{len(counts)}) <bool yes = {{1}}> {{ {body} }}"
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {graph}')


@pytest.mark.parametrize(("counts", "condition"), [((1000, 1000), ""), ((1000, 1000), "yes"), ((4,) * 9, "")])
def test_nested_loops_are_not_unrolled(converted, counts, condition):
    load_model(nested_loops(*counts, condition=condition))
    assert len(converted) < 30


def test_too_many_nested_loops_are_refused(converted):
    with pytest.raises(Refused, match="more than 12 deep"):
        load_model(nested_loops(*[2] * 13))
    assert len(converted) < 5


def filled(net, *shape, value=ONE):
    return net.op("Expand", value, list(shape))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda net: net.op("Range", 0, BILLION, 1, name="it"), "1,000,000,000 elements.*67,108,864"),
        (lambda net: net.op("HannWindow", BILLION, name="it"), "67,108,864"),
        (lambda net: net.op("DFT", net.input("x", normal(1, 8, 1)), BILLION, name="it"), "limit is 1,048,576"),
        (lambda net: net.op("STFT", filled(net, 1, BILLION, 1), 1, None, BILLION, name="it"), "limit is 1,048,576"),
        (lambda net: net.op("SplitToSequence", filled(net, BILLION), name="it"), "limit is 4,096"),
        (lambda net: net.op("Split", filled(net, BILLION), num_outputs=BILLION, name="it"), "limit is 4,096"),
        (lambda net: net.op("Reshape", ONE, filled(net, BILLION, value=1), name="it"), "limit is 4,096"),
        (lambda net: net.op("ConstantOfShape", filled(net, BILLION, value=1), name="it"), "limit is 4,096"),
    ],
)
def test_a_node_that_asks_for_too_much_is_named(make, words):
    net = Net(opset=20)
    with pytest.raises(Refused, match=f"node 'it'.*{words}"):
        load_model(net.model(make(net)))


def test_a_sequence_that_is_too_long_to_be_an_output_is_named():
    """Within a model it stays one tensor, so it may have any length there."""
    net = Net(opset=20)
    parts = net.op("SplitToSequence", filled(net, BILLION), keepdims=0)
    with pytest.raises(Refused, match=f"the output '{parts}' is a sequence.*limit is 4,096"):
        load_model(net.model(parts))


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (lambda net: net.op("OneHot", [1], BILLION, normal(2)), "arange"),
        (lambda net: net.op("Trilu", filled(net, 2, BILLION)), "arange"),
        (lambda net: net.op("Gather", normal(1, 10**5), np.zeros(10**5, int)), "take"),
        (lambda net: net.op("Sum", *(np.ones([64] + [1] * rank, "float32") for rank in range(7))), "add"),
        (lambda net: net.op("DFT", normal(1, 10**5, 1)), "call_tir"),
        (lambda net: net.op("LpPool", normal(1, 1, 4), kernel_shape=[BILLION], pads=[BILLION // 2] * 2), "sum_pool"),
        (lambda net: net.op("Conv", filled(net, 1, 1, 2**21), filled(net, 1, 1, 2**20)), "nn.conv1d"),
    ],
)
def test_what_grows_too_much_from_constants_is_left_to_the_gpu(make, operator):
    net = Net(opset=20)
    assert operator in operators(prepare(load_model(net.model(make(net)))))


def test_a_constant_that_doubles_at_each_step_stops_being_folded(monkeypatch):
    for module in (shape_converters, constants):
        monkeypatch.setattr(module, "MOST_COMPUTED_ELEMENTS", 1000)
    net = Net()
    y = net.weight(normal(3))
    for _ in range(14):
        y = net.op("Concat", y, y, axis=0)
    mod = prepare(load_model(net.model(y)))
    assert "concat" in operators(mod)
    assert_all_close(on_cpu(mod)(), [np.tile(normal(3), 2**14)])


def with_functions(bodies):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
    net = Net()
    proto = net.model(net.op("f0", net.input("x", normal(2)), domain="own", name="call"))
    proto.opset_import.append(opsets[1])
    for number, callee in enumerate(bodies):
        domain = "" if callee == "Neg" else "own"
        nodes = [helper.make_node(callee, [a], [b], domain=domain) for a, b in ("xt", "ty")]
        proto.functions.append(helper.make_function("own", f"f{number}", ["x"], ["y"], nodes, opsets))
    return proto


def test_functions_that_multiply_or_call_themselves_are_refused():
    assert operators(load_model(with_functions(["f1", "f2", "Neg"]))).count("negative") == 8
    with pytest.raises(Refused, match=r"node 'call'.*1,000,000 nodes"):
        load_model(with_functions([*(f"f{number}" for number in range(1, 40)), "Neg"]))
    with pytest.raises(Refused, match=r"function 'f\d' calls itself"):
        load_model(with_functions(["f1", "f0"]))


def test_a_model_that_no_size_of_its_inputs_fits_into_the_gpu_is_refused(tmp_path):
    net = Net()
    x = net.input("x", normal(1, 1), ["n", 1])
    proto = net.model(net.op("Expand", x, [1, 10**11], name="spread"))
    for shape, when in (("1x1", ""), ("nx1", " even at the smallest sizes of its axes")):
        words = rf"400.0 GB of workspace.*{when}, and a100 has at most 85.9 GB.*'spread', float32\[1, 100000000000\]"
        with pytest.raises(Refused, match=words):
            tcsched.compile(proto, "a100", tmp_path / "model.so", shapes={"x": shape})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["n", "1..100000000"])
def test_a_model_that_fits_only_at_small_sizes_runs_at_them(tmp_path, rows):
    mod = model(lambda x: op.cumsum(op.cumsum(op.broadcast_to(x, [x.ty.shape[0], 500]), 1), 0), (("n", 1), "float32"))
    compiled = tcsched.compile(mod, "a100", tmp_path / "model.so", shapes={"x": f"{rows},1"})
    assert compiled.report["memory"]["workspace"] < 10**8
    found = compiled({"x": np.ones((2, 1), "float32")}, device="emulator")["output"]
    np.testing.assert_array_equal(found, np.ones((2, 500)).cumsum(1).cumsum(0))


def test_a_tensor_whose_size_could_overflow_is_refused_though_it_is_never_stored(tmp_path):
    mod = model(lambda x: op.sum(op.broadcast_to(x, [2**32, 2**32])), normal(1))
    with pytest.raises(Refused, match="at most 281,474,976,710,656 elements"):
        tcsched.compile(mod, "a100", tmp_path / "model.so")


def test_a_shape_that_divides_by_zero_at_the_smallest_sizes_is_no_obstacle():
    mod = model(lambda x: op.broadcast_to(const(ONE), [12 // (x.ty.shape[0] // 2)]), (("n",), "float32"))
    Capacity(mod, GPUS["t4"]).require_room(Manifest("t4", "sm_75", "x86_64", [], [], {}, {}))
    with pytest.raises(Refused, match=r"20\.0 GB of weights"):
        Capacity(mod, GPUS["t4"]).require_room(Manifest("t4", "sm_75", "x86_64", [], [], {}, {}, weight_bytes=2e10))


def test_an_arch_has_the_memory_of_its_largest_gpu():
    for gpu in GPUS.values():
        assert 16 * 2**30 <= most_memory_bytes(gpu) <= most_memory_bytes(resolve_gpu(gpu.arch))
    assert most_memory_bytes(GPUS["t4"]) < most_memory_bytes(resolve_gpu("sm_75"))


def decoder(layers, kind, past=3):
    """Each of its caches names an axis of its own."""
    net, caches = Net(opset=23), []
    x = net.input("x", normal(1, 1, 2, 4), [1, 1, "new", 4])
    mask = net.input("mask", normal(1, 1, 1, past + 2), [1, 1, 1, "total"])
    for layer in range(layers):
        names = f"key{layer}", f"value{layer}"
        old = [net.input(name, normal(1, 1, past, 4, seed=layer), [1, 1, f"past_{name}", 4]) for name in names]
        if kind == "operator":
            x, *new = net.op("Attention", x, x, x, None, *old, outputs=3)
            x = net.op(
                "Add", x, net.op("ReduceSum", net.op("Mul", net.op("Transpose", new[0], perm=[0, 1, 3, 2]), mask))
            )
        else:
            new = [net.op("Concat", each, x, axis=2) for each in old]
            scores = net.op("MatMul", x, net.op("Transpose", new[0], perm=[0, 1, 3, 2]))
            if kind == "table":  # as GPT-2 cuts its causal mask from a constant
                length = net.op("Shape", new[0], start=2, end=3)
                scores = net.op("Add", scores, net.op("Slice", normal(16), [0], length))
            x = net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask)), new[1])
        caches += new
    shapes = {
        info.name: [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in net.inputs
    }
    return net.model(x, *caches), net.feeds, shapes


@pytest.mark.parametrize("kind", ["written out", "table", "operator"])
def test_a_decoder_whose_caches_name_their_own_axes_is_converted_twice(converted, kind):
    proto, _, shapes = decoder(12, kind)
    mod = load_model(proto, shapes)
    assert len(converted) <= 2 * len(proto.graph.node)
    assert len(mod.attrs["tcsched.derived_axes"]) == 24


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["written out", "table"])
def test_such_a_decoder_is_right(kind):
    run = on_cpu(load_model(*decoder(2, kind)[::2]))
    for past in (1, 9):
        proto, feeds, _ = decoder(2, kind, past)
        assert_all_close(run(*feeds.values()), run_onnxruntime(proto, feeds))


@settings(max_examples=12)
@given(st.sampled_from(["written out", "table"]), st.permutations(range(8)), st.integers(1, 14))
def test_the_relations_do_not_depend_on_the_order_of_the_inputs(kind, order, past):
    proto, feeds, shapes = decoder(3, kind, past)
    declared = [onnx.ValueInfoProto.FromString(proto.graph.input[index].SerializeToString()) for index in order]
    del proto.graph.input[:]
    proto.graph.input.extend(declared)
    manifest = describe_model(load_model(proto, shapes), GPUS["a100"], tvm.target.Target("llvm"))
    read_inputs(manifest, feeds)
    for name in ("mask", "key0", "value1", "key2"):
        with pytest.raises(Refused):
            read_inputs(manifest, {**feeds, name: np.concatenate([feeds[name]] * 2, 3 if name == "mask" else 2)})
    if kind == "table":
        with pytest.raises(Refused):
            read_inputs(manifest, decoder(3, kind, 15)[1])


def test_a_contradiction_after_a_relation_is_still_refused():
    proto, _, shapes = decoder(3, "written out")
    shapes["key1"][2], shapes["key2"][2] = range(1, 5), range(8, 12)
    with pytest.raises(Refused, match="the model holds data for"):
        load_model(proto, shapes)


def test_a_relation_that_both_branches_need_keeps_the_ranges():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        net (float[a] x, float[b] y, bool test) => (float[a] z) {
            z = If(test) <then_branch = g () => (float[a] s) { s = Add(x, y) },
                          else_branch = h () => (float[a] d) { d = Sub(x, y) }>
        }""")
    main = load_model(proto, {"x": "a", "y": "b:1..7"})["main"]
    assert dict(main.attrs["tir_var_upper_bound"]) == {"axis_a": 7}


@pytest.mark.slow
@pytest.mark.parametrize("asked", ["data", "product"])
def test_an_expand_that_would_stretch_a_dynamic_axis_fails(tmp_path, asked):
    net = Net()
    x = net.input("x", normal(6), ["n"])
    if asked == "data":
        target, shapes = net.input("size", np.array([6])), {"x": "n"}
    else:
        grid = net.input("grid", normal(2, 3), ["a", "b"])
        target, shapes = net.op("Unsqueeze", net.op("Size", grid), [0]), {"x": "n", "grid": "a,b"}
    compiled = tcsched.compile(net.model(net.op("Expand", x, target)), "a100", tmp_path / "model.so", shapes=shapes)
    assert_all_close(list(compiled(net.feeds, device="emulator").values()), [normal(6)])
    with pytest.raises(tcsched.TcschedError):
        compiled({**net.feeds, "x": normal(1)}, device="emulator")
