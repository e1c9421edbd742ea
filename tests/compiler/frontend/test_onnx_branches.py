"""ONNX's If, which runs only the branch that is taken."""

import contextlib
import itertools
import random

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import tcsched
from tcsched._base.errors import CheckFailed, Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.usage import launches_of, memory_of
from tests.compiler.frontend.loop_support import Library, open_axes
from tests.compiler.frontend.onnx_support import legacy_export
from tests.compiler.frontend.support import assert_all_close, normal, on_cpu, run_onnxruntime
from tests.compiler.frontend.test_onnx_errors import parsed

ONNXRUNTIME_ERRORS = (errors.Fail, errors.InvalidArgument, errors.RuntimeException)
YES, NO = np.array(True), np.array(False)


def with_weights(model, **weights):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


class Compiled(Library):
    @property
    def loaded(self):
        return self._loaded

    def count(self, **feeds):
        return sum(self.launches(**feeds).values())


def assert_imported_rightly(model, *cases, shapes=None):
    """On the CPU, with no kernel built. A case that onnxruntime fails on must fail."""
    run = on_cpu(load_model(model, shapes or open_axes(model)))
    for feeds in cases:
        try:
            wanted = run_onnxruntime(model, feeds)
        except ONNXRUNTIME_ERRORS:
            with pytest.raises((AssertionError, RuntimeError), match=r"takes its|match_cast"):
                run(*feeds.values())
        else:
            assert_all_close(run(*feeds.values()), wanted)


def one_or_two_kernels(inputs, condition):
    return parsed(f"""
        main (float[n, 4] x{inputs}) => (float[] y) <int64 zero = {{0}}, int64 two = {{2}}, float none = {{0.0}},
                                                      int64[2] pairs = {{-1, 2}}> {{
            {condition}
            [choice] y = If(c) <
                then_branch = short () => (float[] a) {{ [negate] a = Neg(x) }},
                else_branch = long () => (float[] b) {{
                    [along] s = Softmax<axis = 1>(x)
                    [turn] t = Reshape(s, pairs)
                    [again] b = Softmax<axis = 1>(t)
                }}
            >
        }}""")


ON_SIZES = "shape = Shape(x) rows = Gather(shape, zero) c = Greater(rows, two)"
ON_DATA = "total = ReduceSum<keepdims = 0>(x) c = Greater(total, none)"


@pytest.mark.parametrize(
    ("kind", "inputs", "condition", "then", "other", "of_condition"),
    [
        ("sizes", "", ON_SIZES, {"x": normal(3, 4)}, {"x": normal(2, 4)}, 0),
        ("inputs", ", bool c", "", {"x": normal(3, 4), "c": YES}, {"x": normal(3, 4), "c": NO}, 0),
        ("data", "", ON_DATA, {"x": abs(normal(3, 4))}, {"x": -abs(normal(3, 4))}, 2),
    ],
    ids=["sizes", "inputs", "data"],
)
def test_only_the_branch_that_is_taken_launches(tmp_path, kind, inputs, condition, then, other, of_condition):
    compiled = Compiled(one_or_two_kernels(inputs, condition), tmp_path)
    assert compiled.report["branches"] == [{"layer": "choice", "decided_by": kind, "errors": []}]
    for _ in range(3):  # launch by launch, as the graph is captured, and as it is replayed
        short, long = compiled.launches(**then), compiled.launches(**other)
        assert (sum(short.values()), sum(long.values())) == (of_condition + 1, of_condition + 2)
        assert len(short.keys() & long.keys()) == of_condition


def test_the_manifest_counts_the_branch_that_the_sizes_take(tmp_path):
    manifest = Compiled(one_or_two_kernels("", ON_SIZES), tmp_path).manifest

    def layers(n):
        return [call.layers[-1] for call in manifest.calls if launches_of(manifest, call, {"n": n})]

    assert (layers(3), layers(2)) == (["negate"], ["along", "again"])
    assert memory_of(manifest, {"n": 3})["workspace"] == 3 * 4 * 4 < memory_of(manifest, {"n": 2})["workspace"]


def test_what_a_branch_needs_of_the_axes_is_not_asked_of_the_other(tmp_path):
    model = parsed("""
        main (float[n] x, float[m] y, bool c) => (float[] z) {
            [choice] w = If(c) <
                then_branch = adding () => (float[] a) { a = Add(x, y) },
                else_branch = joining () => (float[] b) { b = Concat<axis = 0>(x, y) }
            >
            z = Neg(w)
        }""")
    compiled = Compiled(model, tmp_path)
    assert (compiled.manifest.derived_axes, compiled.manifest.axes) == ({}, {"n": [None, None], "m": [None, None]})
    for _ in range(3):
        with pytest.raises(CheckFailed, match="the layer 'choice' takes its then branch, which needs m == n"):
            compiled.loaded({"x": normal(3), "y": normal(2), "c": YES})
        compiled.launches(x=normal(3), y=normal(2), c=NO)
        compiled.launches(x=normal(2), y=normal(2, seed=1), c=YES)


MISFITS = {
    "reshape": "a = Reshape(x, five)",
    "odd reshape": "a = Reshape(x, pairs)",
    "squeeze": "a = Squeeze(x, first)",
    "matmul": "t = Transpose(x) a = MatMul(t, w)",
    "broadcast": "a = Add(x, w)",
    "concat": "a = Concat<axis = 1>(x, w)",
    "topk": "a, at = TopK<axis = 0>(x, four)",
    "window": "t = Transpose(x) u = Unsqueeze(t, first) a = Conv(u, filters)",
}


def with_misfit(nodes):
    constants = "int64[2] five = {5, 3}, int64[2] pairs = {-1, 2}, int64[1] first = {0}, int64[1] four = {4}"
    model = parsed(f"""
        main (float[n, 3] x, bool c) => (float[] y) <{constants}> {{
            [choice] y = If(c) <
                then_branch = picky () => (float[] a) {{ {nodes} }},
                else_branch = easy () => (float[] b) {{ b = Neg(x) }}
            >
        }}""")
    return with_weights(model, w=normal(5, 3), filters=normal(1, 3, 5))


@pytest.mark.slow
@pytest.mark.parametrize("nodes", MISFITS.values(), ids=MISFITS)
def test_a_branch_that_fits_some_sizes_fails_at_the_others_only_if_taken(nodes):
    sizes = [(1, NO), (3, NO), (3, YES), (4, YES), (5, YES), *[(1, YES)] * ("Squeeze" in nodes)]
    assert_imported_rightly(with_misfit(nodes), *({"x": normal(n, 3), "c": c} for n, c in sizes))


@pytest.mark.parametrize("name", ["reshape", *(pytest.param(each, marks=pytest.mark.slow) for each in [*MISFITS][1:])])
def test_a_branch_that_does_not_fit_static_shapes_is_an_error_if_taken(tmp_path, name):
    compiled = Compiled(with_misfit(MISFITS[name]), tmp_path, shapes={"x": "3x3"})
    (error,) = compiled.report["branches"][0]["errors"]
    assert error.startswith("the layer 'choice' takes its then branch, which cannot run: cannot import node")
    with pytest.raises(CheckFailed) as raised:
        compiled.loaded({"x": normal(3, 3), "c": YES})
    assert error in str(raised.value)
    assert compiled.count(x=normal(3, 3), c=NO) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "calls"), [("a = Add(x, y)", 2), ("a = Reshape(x, many)", 1)])
def test_a_check_takes_each_branch_that_some_sizes_fit(tmp_path, nodes, calls):
    model = parsed(f"""
        main (float[n] x, float[m] y, bool c) => (float[] z) <int64[1] many = {{1000}}> {{
            z = If(c) <then_branch = g () => (float[] a) {{ {nodes} }},
                       else_branch = h () => (float[] b) {{ b = Neg(y) }}>
        }}""")
    check = Compiled(model, tmp_path, check=True).report["check"]
    assert [output["ok"] for output in check["outputs"]] == [True] * calls


@pytest.mark.slow
@pytest.mark.parametrize("test", ["Equal", "Greater"])
def test_a_check_takes_the_branch_that_only_a_large_value_chooses(tmp_path, test):
    """That branch alone overflows."""
    model = parsed(f"""
        main (float[4, 16] x, float[16, 16] w, int64 rate) => (float[] y)
            <int64 high = {{16000}}, float big = {{1e6}}> {{
            c = {test}(rate, high)
            y = If(c) <then_branch = g () => (float[] a) {{ large = Mul(x, big) a = MatMul(large, w) }},
                       else_branch = h () => (float[] b) {{ b = Neg(x) }}>
        }}""")
    with pytest.raises(tcsched.TcschedError, match=r"'y \(call [34]\)' disagrees"):
        Compiled(model, tmp_path, cast="float16", check=True)


@pytest.mark.slow
def test_a_branch_fails_even_if_the_other_gives_only_a_constant(tmp_path):
    model = parsed("""
        main (float[n] x, bool c) => (float[] y) <int64[1] five = {5}, float[1] w = {2}> {
            k = If(c) <then_branch = g () => (float[] a) { a = Reshape(w, five) },
                       else_branch = h () => (float[] b) { b = Identity(w) }>
            y = Mul(x, k)
        }""")
    loaded = Compiled(model, tmp_path).loaded
    assert loaded({"x": np.float32([1, 2]), "c": NO})["y"].tolist() == [2, 4]
    with pytest.raises(CheckFailed, match="takes its then branch"):
        loaded({"x": normal(2), "c": YES})


@pytest.mark.slow
def test_a_size_that_a_branch_divides_by_may_be_zero_elsewhere(tmp_path):
    dividing = "k = Shape(y) s = Concat<axis = 0>(k, rest) a = Reshape(x, s)"
    model = parsed(f"""
        main (float[n] x, float[m] y, bool c) => (float[] z) <int64[1] rest = {{-1}}> {{
            z = If(c) <then_branch = g () => (float[] a) {{ {dividing} }},
                       else_branch = h () => (float[] a) {{ {dividing} }}>
        }}""")
    compiled = Compiled(model, tmp_path, shapes={"x": "n", "y": "m:0..4"})
    compiled.launches(x=normal(6), y=normal(2), c=YES)
    with pytest.raises(CheckFailed, match="else branch, which needs m >= 1"):
        compiled.loaded({"x": normal(6), "y": normal(0), "c": NO})


def test_an_if_with_no_branch_that_fits_is_refused():
    model = with_misfit(MISFITS["reshape"])
    model.graph.node[0].attribute[1].g.CopyFrom(model.graph.node[0].attribute[0].g)
    with pytest.raises(Refused, match=r"'choice' \(If\): neither branch fits.*9 elements do not fill"):
        load_model(model, {"x": "3x3"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = If(c) <then_branch = g () => (float[] a) { a = Neg(x) }>", "needs two branches"),
        ("y = If(x) <then_branch = g () => (float[] a) { a = Neg(x) }, ELSE>", "must have one element"),
        ("y = If(c) <then_branch = g () => (bool[] a) { a = Not(c) }, ELSE>", "'y' different types"),
        ("y = If(c) <then_branch = g () => (float[] a) { a = Det(x) }, ELSE>", "the operator 'Det'"),
    ],
)
def test_a_malformed_if_is_refused(text, message):
    text = text.replace("ELSE", "else_branch = h () => (float[] b) { b = Abs(x) }")
    with pytest.raises(Refused, match=message):
        load_model(parsed(f"main (float[2] x, bool c) => (float[] y) {{ {text} }}"))


def test_pytorchs_squeeze_of_a_dynamic_axis(tmp_path):
    in_pytorch = pytest.importorskip("tests.compiler.frontend.torch_support").in_pytorch

    def function(x):
        y = x.squeeze(0)
        return y.softmax(0).reshape(-1) + 1, (y * 2).squeeze(0)

    model = legacy_export(function, {"x": normal(1, 3)}, dynamic_axes={"x": {0: "n"}})
    assert "If" in [node.op_type for node in model.graph.node]
    compiled = Compiled(model, tmp_path)
    assert {each["decided_by"] for each in compiled.report["branches"]} == {"sizes"}
    for n in (1, 2, 1, 5):
        assert_all_close(list(compiled.loaded({"x": normal(n, 3)}).values()), in_pytorch(function, normal(n, 3)))


def test_a_squeeze_with_no_axes_branches_on_each_dynamic_axis():
    model = parsed("""
        main (float[n, 1, m] x, float[k] other) => (float[] y, float[] z, float[] w) <int64[1] flat = {-1}> {
            y = Squeeze(x)
            z = Squeeze(other)
            shape = Shape(y)
            rank = Size(shape)
            factor = Cast<to = 1>(rank)
            scaled = Mul(y, factor)
            w = Reshape(scaled, flat)
        }""")
    sizes = [(1, 1, 1), (1, 3, 2), (2, 1, 1), (2, 3, 4)]
    assert_imported_rightly(model, *({"x": normal(n, 1, m), "other": normal(k)} for n, m, k in sizes))


def test_the_nodes_after_an_if_are_repeated_only_until_the_ranks_agree():
    model = parsed("""
        main (float[n, 3] x, bool c) => (float[] y) <int64[1] first = {0}, int64[1] flat = {-1}> {
            v = If(c) <
                then_branch = g () => (float[] a) { a = Unsqueeze(x, first) },
                else_branch = h () => (float[] b) { b = Identity(x) }
            >
            apart = Sin(x)
            s = Softmax<axis = 0>(v)
            f = Reshape(s, flat)
            e = Exp(f)
            g = Reshape(apart, flat)
            y = Add(e, g)
        }""")
    script = load_model(model, {"x": "n,3"}).script()
    assert [script.count(f"R.{op}(") for op in ("sin", "nn.softmax", "exp")] == [1, 2, 1]
    assert_imported_rightly(model, *({"x": normal(2, 3), "c": c} for c in (YES, NO)))


def test_too_many_cases_of_ranks_are_refused():
    choice = """v{1} = If(c{0}) <then_branch = g () => (float[] a) {{ a = Unsqueeze(v{0}, first) }},
                                 else_branch = h () => (float[] b) {{ b = Neg(v{0}) }}>"""
    nodes, flags = (" ".join(text.format(at, at + 1) for at in range(40)) for text in (choice, "bool c{0},"))
    model = parsed(f"main ({flags} float[2] v0) => (float[] v40) <int64[1] first = {{0}}> {{ {nodes} }}")
    with pytest.raises(Refused, match="over 64 cases"):
        load_model(model)


def test_sequences_and_optionals(tmp_path):
    model = parsed("""
        main (float[2] x, bool c) => (float[] y) {
            items = If(c) <
                then_branch = g () => (seq(float[]) a) { a = SequenceConstruct(x) },
                else_branch = h () => (seq(float[]) b) { n = Neg(x) b = SequenceConstruct(n, x) }
            >
            y = ConcatFromSequence<axis = 0>(items)
        }""")
    assert_imported_rightly(model, *({"x": normal(2), "c": c} for c in (YES, NO)))


def test_a_branch_may_use_an_outer_name_again():
    model = parsed("""
        main (float[2] x, bool c) => (float[] y) <float[2] w = {1, 2}, int64[1] first = {0}> {
            v = If(c) <
                then_branch = g () => (float[] a) <float[2] w = {3, 4}> { t = Mul(x, w) a = Unsqueeze(t, first) },
                else_branch = h () => (float[] a) { a = Add(x, w) }
            >
            y = Mul(v, w)
        }""")
    run, x = on_cpu(load_model(model)), normal(2)
    assert_all_close(
        [*run(x, YES), *run(x, NO)], [(x * np.float32([3, 8]))[None], (x + 1 + np.float32([0, 1])) * np.float32([1, 2])]
    )


def random_nodes(draw, names, depth, fresh):
    """Some nodes that read `names`, and the last one's output. Ranks and lengths change, so some branches fail."""
    nodes, names = [], list(names)
    for _ in range(draw.randint(1, 3)):
        one, other, new = draw.choice(names[-2:]), draw.choice(names), f"v{next(fresh)}"
        if depth and draw.random() < 0.5:
            sides = [random_nodes(draw, names, depth - 1, fresh) for _ in range(2)]
            graphs = [f"g () => (float[] {result}) {{ {text} }}" for text, result in sides]
            condition = draw.choice(["c", "d", "is_one", "is_long", "is_positive"])
            nodes.append(f"{new} = If({condition}) <then_branch = {graphs[0]}, else_branch = {graphs[1]}>")
        else:
            operators = [f"Neg({one})", f"Softmax<axis = 0>({one})", f"Concat<axis = 0>({one}, {other})"]
            operators += [f"Reshape({one}, flat)", f"Unsqueeze({one}, first)", f"Squeeze({one}, first)"]
            operators += [f"Reshape({one}, pairs)", f"Slice({one}, first, two)", f"Identity({one})"]
            nodes.append(f"{new} = {draw.choice(operators)}")
        names.append(new)
    return "\n".join(nodes), names[-1]


def random_model(seed):
    nodes, result = random_nodes(random.Random(seed), ["x", "y"], 2, iter(range(10**6)))
    return parsed(f"""
        main (float[n, 3] x, float[m, 3] y, bool c, bool d) => (float[] z)
            <int64[1] first = {{0}}, int64[1] flat = {{-1}}, int64[2] pairs = {{-1, 2}}, int64[1] two = {{2}},
             int64[1] one = {{1}}, float none = {{0.0}}> {{
            n = Shape<end = 1>(x)
            m = Shape<end = 1>(y)
            is_one = Equal(n, one)
            is_long = Greater(m, n)
            total = ReduceSum<keepdims = 0>(x)
            is_positive = Greater(total, none)
            {nodes}
            z = Abs({result})
        }}""")


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(8), marks=pytest.mark.slow), pytest.param(range(8, 100), marks=pytest.mark.full)],
    ids=str,
)
def test_random_nested_branches_agree_with_onnxruntime(seeds):
    """Where it fails, we may not: a node that no output needs is left out."""
    compared = 0
    for model in map(random_model, seeds):
        ran = []
        for n, m, c, d in itertools.product((1, 2, 3), (1, 4), (YES, NO), (YES, NO)):
            feeds = {"x": normal(n, 3, seed=m), "y": normal(m, 3), "c": c, "d": d}
            with contextlib.suppress(*ONNXRUNTIME_ERRORS):
                ran.append((feeds, run_onnxruntime(model, feeds)))
        run = on_cpu(load_model(model, open_axes(model))) if ran else None
        for feeds, wanted in ran:
            assert_all_close(run(*feeds.values()), wanted)
        compared += len(ran)
    assert compared >= 8 * len(seeds)


@pytest.mark.slow
def test_a_nested_if_whose_results_nothing_reads(tmp_path):
    Compiled(random_model(331), tmp_path).launches(x=normal(1, 3), y=normal(2, 3), c=NO, d=YES)


@pytest.mark.slow
def test_a_branch_may_be_for_the_sizes_that_cut_a_slice_short():
    model = with_misfit("s = Slice(x, first, four) a = Squeeze(s, first)")
    assert_imported_rightly(model, *({"x": normal(n, 3), "c": c} for n in (1, 2, 5) for c in (YES, NO)))


@pytest.mark.slow
def test_a_condition_on_a_slice_does_not_say_that_it_is_whole():
    model = parsed("""
        main (float[n] x, float[m] y) => (float[] z) <int64[1] first = {0}, int64[1] four = {4}> {
            s = Slice(x, first, four)
            own = Shape(s)
            other = Shape(y)
            c = Equal(own, other)
            z = If(c) <then_branch = g () => (float[] a) { a = Concat<axis = 0>(s, y) },
                       else_branch = h () => (float[] b) { b = Neg(y) }>
        }""")
    assert_imported_rightly(model, *({"x": normal(n), "y": normal(m, seed=1)} for n in (2, 6) for m in (2, 4)))
