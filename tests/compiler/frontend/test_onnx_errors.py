"""Errors that depend on values, in ONNX models."""

import numpy as np
import onnx.parser
import pytest

import tcsched
from tcsched._base.errors import CheckFailed, Failed, Refused
from tests.compiler.frontend.onnx_support import compiled
from tests.compiler.frontend.support import assert_all_close, normal, run_onnxruntime


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> {text}')


def assert_each_raises(folder, model, feeds, faults, **options):
    """`faults` gives, by a part of its message, the inputs that differ. Good inputs still work after them."""
    run = compiled(model, folder, **options)
    for message, changed in faults.items():
        with pytest.raises(CheckFailed, match=message):
            run(feeds | {name: np.array(value, feeds[name].dtype) for name, value in changed.items()})
    assert_all_close(run(feeds), run_onnxruntime(model, feeds))


def test_indices_count_from_the_end_and_no_further(tmp_path):
    model = parsed("""
        main (float[n, 2] x, int32[2] a, int64[1, 2] b, int64[1, 2] c, int64[1, 2] d, int64[1, 2] e, int64[2] f)
            => (float[] rows, float[] elements, float[] point, float[] written, float[] put, float[] reversed) {
            [take] rows = Gather(x, a)
            [pick] elements = GatherElements(x, b)
            [find] point = GatherND(x, c)
            [write] written = ScatterElements(x, d, elements)
            [place] put = ScatterND(x, e, point)
            [turn] reversed = ReverseSequence<batch_axis = 1, time_axis = 0>(x, f)
        }""")
    feeds = {"x": normal(3, 2), "a": np.array([-3, 2], "int32"), "f": np.array([3, 1])}
    feeds |= dict.fromkeys("bcde", np.array([[2, -2]]))
    faults = {"take": {"a": [0, 3]}, "pick": {"b": [[-4, 0]]}, "find": {"c": [[0, 2]]}, "write": {"d": [[0, 3]]}}
    faults |= {"place": {"e": [[0, -3]]}, "turn": {"f": [4, 1]}}
    messages = {f"the layer '{name}' has an index out of range": changed for name, changed in faults.items()}
    assert_each_raises(tmp_path, model, feeds, messages, shapes={"x": "n,2"})


def test_a_zero_divisor_is_an_error_only_in_the_branch_that_is_taken(tmp_path):
    model = parsed("""
        main (int64[2] x, int64[2] y, int64[2] z, bool divides) => (int64[2] result, int64[2] rest) {
            [modulo] rest = Mod(x, z)
            result = If(divides) <
                then_branch = dividing () => (int64[2] one) { [ratio] one = Div(x, y) },
                else_branch = reading () => (int64[2] other) { [read] other = Gather(x, y) }
            >
        }""")
    feeds = {"x": np.array([4, 9]), "y": np.array([0, -1]), "z": np.array([3, 5]), "divides": np.array(False)}
    faults = {
        "'modulo' divides an integer by zero": {"z": [1, 0]},
        "'ratio' divides an integer by zero": {"divides": True},
        "'read' has an index out of range": {"y": [2, 3]},
    }
    assert_each_raises(tmp_path, model, feeds, faults)
    with tcsched.load(tmp_path / "model.so", "emulator") as loaded:
        assert loaded(feeds | {"y": np.array([2, 3]), "divides": np.array(True)})["result"].tolist() == [2, 3]


@pytest.mark.slow
def test_a_size_as_a_divisor_is_checked(tmp_path):
    model = parsed("""
        main (float[n] x) => (int64[1] y) <int64[1] three = {3}> {
            size = Shape(x)
            less = Sub(size, three)
            [ratio] y = Div(size, less)
        }""")
    run = compiled(model, tmp_path, shapes={"x": "n"})
    with pytest.raises(Refused, match="n - 3 != 0, and the inputs have n = 3"):
        run({"x": normal(3)})
    assert [run({"x": normal(n)})[0].item() for n in (2, 5)] == [-2, 2]


@pytest.mark.parametrize("node", ["Mod(k, zero)", "Div(x, zero)", "Gather(x, k)"])
def test_an_error_in_constants_is_refused_by_its_node(tmp_path, node):
    model = parsed(f"main (int64[2] x) => (int64[] y) <int64 k = {{4}}, int64 zero = {{0}}> {{ [bad] y = {node} }}")
    with pytest.raises(Refused, match=r"node 'bad'.*(divides an integer by zero|index)"):
        compiled(model, tmp_path)


@pytest.mark.slow
def test_lengths_that_depend_on_data_meet_if_they_are_equal(tmp_path):
    model = parsed("""
        main (float[4] x, bool[4] a, bool[4] b) => (float[] y) {
            one = Compress(x, a)
            places = NonZero(b)
            other = Gather(x, places)
            y = Sub(one, other)
        }""")
    run, a = compiled(model, tmp_path), np.array([True, False, True, False])
    for b in (a | ~a, a & ~a):
        with pytest.raises(Failed, match="two tensors have different lengths"):
            run({"x": normal(4), "a": a, "b": b})
    for feeds in ({"x": normal(4), "a": a, "b": ~a}, {"x": normal(4), "a": a & ~a, "b": a & ~a}):
        assert_all_close(run(feeds), run_onnxruntime(model, feeds))


@pytest.mark.slow
def test_a_region_must_name_one_of_the_images(tmp_path):
    model = parsed("""
        main (float[2, 1, 4, 4] x, float[1, 5] region, float[1, 4] box, int64[1] image) => (float[] y, float[] z) {
            [pool] y = MaxRoiPool<pooled_shape = [2, 2]>(x, region)
            [align] z = RoiAlign<sampling_ratio = 2>(x, box, image)
        }""")
    region = np.array([[1, 0, 0, 3, 3]], "float32")
    feeds = {"x": normal(2, 1, 4, 4), "region": region, "box": region[:, 1:], "image": np.array([1])}
    faults = {"'pool' has an index": {"region": region * 2}, "'align' has an index": {"image": [-1]}}
    assert_each_raises(tmp_path, model, feeds, faults)


@pytest.mark.slow
def test_a_range_needs_a_step_and_a_condition_must_select_within_its_tensor(tmp_path):
    model = parsed("""
        main (int64 n, int64 step, float end, float delta, float[3] x, bool[4] keep)
            => (int64[] whole, float[] real, float[] kept) <int64 zero = {0}, float half = {0.5}> {
            [count] whole = Range(zero, n, step)
            [sweep] real = Range(half, end, delta)
            [select] kept = Compress<axis = 0>(x, keep)
        }""")
    feeds = {"n": np.array(7), "step": np.array(2), "end": np.array(3, "float32"), "delta": np.array(0.75, "float32")}
    feeds |= {"x": normal(3), "keep": np.array([True, False, True, False])}
    faults = {
        "'count' divides an integer by zero": {"step": 0},
        "'sweep' has a step of zero": {"delta": 0},
        "'select' has an index out of range": {"keep": [1, 0, 0, 1]},
    }
    assert_each_raises(tmp_path, model, feeds, faults)


@pytest.mark.slow
def test_positions_must_lie_within_their_table_or_cache(tmp_path):
    model = parsed(
        """
        main (float[1, 1, 2, 4] x, float[3, 2] table, float[1, 1, 4, 4] cache, int64[1, 2] at, int64[1] offset,
              int64[1] start) => (float[] rotated, float[] fused, float[] written) {
            [rotate] rotated = RotaryEmbedding(x, table, table, at)
            [fuse] fused = com.microsoft.RotaryEmbedding(x, offset, table, table)
            [write] written = TensorScatter(cache, x, start)
        }""",
        opset=24,
    )
    feeds = {"x": normal(1, 1, 2, 4), "table": normal(3, 2), "cache": normal(1, 1, 4, 4)}
    feeds |= {"at": np.array([[0, 2]]), "offset": np.array([1]), "start": np.array([2])}
    faults = {
        "'rotate' has an index out of range": {"at": [[0, 3]]},
        "'fuse' has an index out of range": {"offset": [2]},
        "'write' has an index out of range": {"start": [3]},
        "'write' has an index out of range: it takes 0 to 2": {"start": [-1]},
    }
    assert_each_raises(tmp_path, model, feeds, faults)


@pytest.mark.slow
def test_fused_layers_check_their_ids_and_lengths(tmp_path):
    model = parsed("""
        main (int32[1, 2] ids, int32[1, 2] segments, float[4, 4] table, float[4] scale, float[2, 2, 2] x,
              float[1, 2, 2] w, int32[2] lengths, float[1, 1, 8] token, float[1, 1, 4, 8] past, int32[1] last,
              int32 total) => (float[] embedded, float[] states, float[] attended) {
            [embed] embedded, count
                = com.microsoft.EmbedLayerNormalization(ids, segments, table, table, table, scale, scale)
            [recur] states = RNN<hidden_size = 2>(x, w, w, , lengths)
            [attend] attended, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
                token, token, token, past, past, last, total)
        }""")
    integers = {"ids": [[0, 3]], "segments": [[0, 1]], "lengths": [2, 0], "last": [4], "total": 5}
    feeds = {name: np.array(value, "int32") for name, value in integers.items()}
    feeds |= {"table": normal(4, 4), "scale": normal(4), "x": normal(2, 2, 2), "w": normal(1, 2, 2)}
    feeds |= {"token": normal(1, 1, 8), "past": normal(1, 1, 4, 8)}
    faults = {
        "'embed' has an index": {"ids": [[-1, 0]]},
        "'embed' has an index out of range": {"segments": [[4, 0]]},
        "'recur' has an index out of range": {"lengths": [3, 1]},
        "'attend' has an index out of range": {"last": [5]},
    }
    assert_each_raises(tmp_path, model, feeds, faults)
