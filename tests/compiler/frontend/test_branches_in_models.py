"""Layers inside a branch are compiled as they are outside one, with each of the compiler's options."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tcsched
from tcsched._base.errors import CheckFailed, Refused
from tcsched._runtime.model.safetensors import write_safetensors
from tests.compiler.frontend.onnx_support import legacy_export
from tests.compiler.frontend.support import assert_all_close, normal, run_onnxruntime
from tests.compiler.frontend.test_onnx_branches import NO, YES, Compiled, with_weights
from tests.compiler.frontend.test_onnx_errors import parsed


def merged(then, other, flag="c"):
    """One If around two models, as optimum's `merge_decoders` writes it. Weights are the outer graph's."""
    graphs, inputs, weights = [], {}, {}
    for model in (then, other):
        inputs |= {each.name: each for each in model.graph.input if each.name not in inputs}
        weights |= {each.name: each for each in model.graph.initializer}
        graphs.append(helper.make_graph(model.graph.node, "branch", [], model.graph.output))
    names = [each.name for each in then.graph.output]
    node = helper.make_node("If", [flag], names, "choice", then_branch=graphs[0], else_branch=graphs[1])
    inputs[flag] = helper.make_tensor_value_info(flag, onnx.TensorProto.BOOL, [1])
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    graph = helper.make_graph([node], "merged", list(inputs.values()), outputs, list(weights.values()))
    return helper.make_model(graph, opset_imports=then.opset_import, ir_version=10)


def dense(dtype="float16"):
    kind = {"float32": "float"}.get(dtype, dtype)
    model = parsed(f"main ({kind}[n, 32] x) => ({kind}[] y) {{ p = MatMul(x, w) q = Add(p, b) y = Relu(q) }}")
    return with_weights(model, w=normal(32, 16, dtype=dtype, scale=0.2), b=normal(16, dtype=dtype))


def negation(dtype="float16"):
    kind = {"float32": "float"}.get(dtype, dtype)
    return parsed(f"main ({kind}[n, 32] x) => ({kind}[] y) {{ y = Neg(x) }}")


@pytest.mark.slow
def test_a_convolution_and_an_attention_launch_what_they_do_alone(tmp_path):
    conv = parsed("""main (float16[1, 16, 8, 16] x) => (float16[] y) {
        p = Conv<pads = [1, 1, 1, 1]>(x, w, b) y = Relu(p) }""")
    conv = with_weights(conv, w=normal(16, 16, 3, 3, dtype="float16", scale=0.1), b=normal(16, dtype="float16"))
    attention = parsed("""main (float16[1, 16, 8, 16] x) => (float16[] y) {
        k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x) }""")
    both, x = Compiled(merged(conv, attention), tmp_path, 1e-2), normal(1, 16, 8, 16, dtype="float16", scale=0.5)
    assert both.report["tensor_core_share"] == 1
    for model, c in ((conv, YES), (attention, NO)):
        alone = Compiled(model, tmp_path, 1e-2)
        assert both.launches(x=x, c=c[None]) == alone.launches(x=x)


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_a_cast_dense_is_fused_in_a_branch_and_its_weights_may_be_apart(tmp_path, apart):
    model, x = merged(dense("float32"), negation("float32")), normal(5, 32)
    options = {"cast": "float16", "weights": tmp_path / "w.safetensors" if apart else None, "shapes": {"x": "5x32"}}
    compiled, alone = (Compiled(each, tmp_path, 1e-2, **options) for each in (model, dense("float32")))
    assert (compiled.report["narrowed"], compiled.report["tensor_core_share"]) == (1, 1)
    assert compiled.launches(x=x, c=YES[None]) == alone.launches(x=x)
    assert compiled.count(x=x, c=NO[None]) == 1
    assert [each.names for each in compiled.manifest.weights] == [["w"], ["b"]] * apart


def test_the_workloads_of_a_branch_are_explained_and_so_tuned():
    found = tcsched.explain(merged(dense(), negation()), "a100", shapes={"x": "16x32"})
    assert [op["workload"] for op in found["ops"]] == ["dense:m=16,n=16,k=32,epilogue=bias+relu"]


@pytest.mark.slow
def test_a_checkpoint_gives_the_initializers_of_a_nested_branch(tmp_path):
    def model_of(weights):
        inner = merged(dense("float32"), negation("float32"), "d")
        inner.graph.node[0].attribute[1].g.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights)
        del inner.graph.initializer[:]
        return merged(inner, negation("float32"))

    old, new = ([("w", normal(32, 16, seed=seed)), ("b", normal(16, seed=seed))] for seed in (1, 2))
    library = tcsched.compile(model_of(old), "a100", tmp_path / "m.so", shapes={"x": "n,32"}, weights=tmp_path / "old")
    write_safetensors(tmp_path / "new", dict(new))
    with tcsched.load(library.path, "emulator", weights=tmp_path / "new") as loaded:
        feeds = {"x": normal(3, 32), "c": YES[None], "d": YES[None]}
        assert_all_close(list(loaded(feeds).values()), run_onnxruntime(model_of(new), feeds), 1e-4)


@pytest.mark.slow
def test_a_branch_multiplies_in_int8_what_is_dequantized_outside_it(tmp_path):
    model = parsed("""
        main (float[16, 32] x, bool c) => (float[] y) <float scale = {0.05}, int8 zero = {0}> {
            q = QuantizeLinear(x, scale, zero)
            a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear(w, scale, zero)
            y = If(c) <then_branch = g () => (float[] p) { p = MatMul(a, b) },
                       else_branch = h () => (float[] n) { n = Neg(a) }>
        }""")
    compiled = Compiled(with_weights(model, w=(normal(32, 16) * 20).astype("int8")), tmp_path, 1e-4)
    assert [("int8" in op["workload"], bool(op["config"])) for op in compiled.report["ops"]] == [(True, True)]
    for c in (YES, NO):
        compiled.launches(x=normal(16, 32), c=c)


@pytest.mark.slow
def test_state_passes_through_a_branch_and_stays_if_the_branch_fails(tmp_path):
    model = parsed("""
        main (float[n] x, float[2] h, bool c) => (float[] y, float[] next) {
            y, next = If(c) <then_branch = g () => (float[] a, float[] b) { a = Identity(h) b = Add(h, x) },
                             else_branch = e () => (float[] d, float[] f) { d = Neg(x) f = Identity(h) }>
        }""")
    compiled, x = Compiled(model, tmp_path, shapes={"x": "n"}, state={"h": "next"}), np.float32([1, 2])

    def step(x, c):
        return compiled.loaded({"x": x, "c": c})["y"].tolist()

    assert [step(x, c) for c in (YES, YES, NO, YES)] == [[0, 0], [1, 2], [-1, -2], [2, 4]]
    with pytest.raises(CheckFailed, match="needs n == 2"):
        step(normal(3), YES)
    assert step(x, YES) == [3, 6]


def merged_decoder():
    """One layer, exported with a cache and without."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (torch.nn.Linear(32, 32) for _ in range(3))

        def forward(self, x, mask, *past):
            q, k, v = (each(x).view(1, -1, 2, 16).transpose(1, 2) for each in (self.q, self.k, self.v))
            k, v = [torch.cat(pair, 2) for pair in zip(past, (k, v), strict=True)] if past else (k, v)
            scores = q @ k.transpose(2, 3) / 4 + (1 - mask[:, None, None].float()) * -1e4
            return (scores.softmax(3) @ v).transpose(1, 2).flatten(2), k, v

    layer, models = Layer(), []
    for count in (3, 0):
        feeds = decoder_inputs(2, count, 2 + count)
        feeds = {name: feeds[name] for name in ("x", "mask", "past.key", "past.value")[: 4 if count else 2]}
        axes = {"x": {1: "new"}, "mask": {1: "total"}, **{name: {2: "past"} for name in feeds if "past" in name}}
        model = legacy_export(layer, feeds, dynamic_axes=axes, output_names=["y", "present.key", "present.value"])
        inner = onnx.compose.add_prefix(model, f"{count}/", rename_inputs=False, rename_outputs=False)
        models.append(inner)
    return merged(*models, "use_cache_branch")


def decoder_inputs(new, past, total):
    cache = {f"past.{name}": normal(1, 2, past, 16, seed=len(name)) for name in ("key", "value")}
    return {"x": normal(1, new, 32), "mask": np.arange(total)[None].clip(0, 1), **cache}


@pytest.mark.full
def test_a_merged_decoder(tmp_path):
    compiled = Compiled(merged_decoder(), tmp_path, 1e-2, cast="float16")
    assert compiled.report["tensor_core_share"] == 1
    assert {op["workload"].partition(":")[0] for op in compiled.report["ops"]} == {"dense", "attention"}
    for _ in range(3):
        # Without the cache, optimum still passes one, of one row.
        compiled.launches(**decoder_inputs(5, 1, 5), use_cache_branch=NO[None])
        compiled.launches(**decoder_inputs(1, 5, 6), use_cache_branch=YES[None])
    with pytest.raises(CheckFailed, match=r"takes its then branch, which needs total == (new \+ past|past \+ new)"):
        compiled.loaded({**decoder_inputs(5, 1, 5), "use_cache_branch": YES[None]})


@pytest.mark.slow
def test_state_whose_length_depends_on_the_branch_is_refused(tmp_path):
    shapes = {"x": "1,new,32", "mask": "1,total", "past.key": "1,2,past:0..64,16", "past.value": "1,2,past:0..64,16"}
    with pytest.raises(Refused, match="depends on data, or on the branch that is taken"):
        tcsched.compile(merged_decoder(), "a100", tmp_path / "m.so", shapes=shapes, state={"past.*": "present.*"})
