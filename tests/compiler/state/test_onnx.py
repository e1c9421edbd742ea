"""`--state` joins an ONNX model's past and present. onnxruntime is given its own outputs back."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed, Refused, TcschedWarning
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.frontend.support import Net, assert_all_close, normal, run_onnxruntime

BATCH, HEADS, WIDTH, ROOM = 2, 2, 16, 8
STATE = {"past.*": "present.*"}


def named(net, **outputs):
    """The model, whose outputs `present_k` are named `present.k`."""
    names = [name.replace("_", ".") for name in outputs]
    for name, value in zip(names, outputs.values(), strict=True):
        net.op("Identity", value)
        net.nodes[-1].output[0] = name
    return net.model(*names)


def assert_steps_agree(model, source, state, steps, tolerance=1e-5):
    """Gives onnxruntime's state afterwards."""
    for feeds in steps:
        wanted = run_onnxruntime(source, feeds | state)
        assert_all_close(list(model(feeds).values()), wanted[: -len(state)], tolerance)
        state = dict(zip(state, wanted[-len(state) :], strict=True))
    return state


def decoder(dtype, window=None):
    """As exporters write one: positions and the causal mask come from the past's shape."""
    net = Net()
    x = net.input("x", np.zeros(1, dtype), [BATCH, HEADS, "new", WIDTH])
    mask = net.input("mask", np.zeros(1, "int64"), [BATCH, "total"])
    pasts = [net.input(f"past.{name}", np.zeros(1, dtype), [BATCH, HEADS, "past", WIDTH]) for name in "kv"]
    past, new = (net.op("Shape", each, start=2, end=3) for each in (pasts[0], x))
    total = net.op("Add", past, new)
    turned = net.op("Mul", x, net.op("Slice", normal(4 * ROOM, WIDTH, dtype=dtype), past, total, [0]))
    keys, values = (net.op("Concat", *pair, axis=2) for pair in zip(pasts, (turned, x), strict=True))
    own, others = (net.op("Range", net.op("Squeeze", first), net.op("Squeeze", total), 1) for first in (past, [0]))
    is_earlier = net.op("LessOrEqual", others, net.op("Unsqueeze", own, [1]))
    is_seen = net.op("And", is_earlier, net.op("Cast", net.op("Unsqueeze", mask, [1, 2]), to=9))
    scores = net.op("MatMul", x, net.op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = net.op("Mul", scores, np.array(0.25, dtype))
    weights = net.op("Softmax", net.op("Where", is_seen, scores, np.array(np.finfo(dtype).min, dtype)), axis=-1)
    counts = net.op("Slice", net.op("CumSum", mask, 1), net.op("Neg", new), [2**62], [1])
    y = net.op("MatMul", weights, values)
    if window:
        keys, values = (net.op("Slice", each, [-window], [2**62], [2]) for each in (keys, values))
    return named(net, y=y, counts=counts, present_k=keys, present_v=values)


def decoder_steps(dtype, counts, past=0, window=ROOM):
    for new in counts:
        mask = np.ones((BATCH, past + new), "int64")
        mask[1, 1:2] = 0
        yield {"x": normal(BATCH, HEADS, new, WIDTH, seed=past, dtype=dtype), "mask": mask}
        past = min(past + new, window)


def empty_caches(dtype, rows=0):
    return {f"past.{name}": np.zeros((BATCH, HEADS, rows, WIDTH), dtype) for name in "kv"}


SHAPES = {"x": f"{BATCH}x{HEADS}x1..{ROOM}x{WIDTH}", "mask": f"{BATCH}x1..64", "past.k": f"2x2x0..{ROOM}x{WIDTH}"}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 5e-3), pytest.param("float32", 1e-5, marks=pytest.mark.slow)]
)
def test_a_growing_cache_is_written_in_place_and_its_length_stays_on_the_gpu(dtype, tolerance, tmp_path):
    source = decoder(dtype)
    compiled = tcsched.compile(source, "a100", tmp_path / "model.so", shapes=SHAPES, state=STATE, check=True)
    assert [each["name"] for each in compiled.report["check"]["outputs"]][2:] == [
        "y (second call)",
        "counts (second call)",
    ]
    manifest = read_manifest(compiled.path)
    assert "concat" not in [operator for call in manifest.calls for operator in call.operators]
    assert manifest.padded_inputs == {"mask": (BATCH, ROOM)}
    assert "past" not in str([(call.extents, call.moved_bytes) for call in manifest.calls])
    with tcsched.load(compiled.path, "emulator") as model:
        assert (list(model.inputs), list(model.outputs)) == (["x", "mask"], ["y", "counts"])
        state = assert_steps_agree(model, source, empty_caches(dtype), decoder_steps(dtype, [3, 1, 1, 1, 1]), tolerance)
        with pytest.raises(Refused, match="the cache is full: it holds 7 of 8 rows, and this call needs 9"):
            model(*decoder_steps(dtype, [2], 7))
        with pytest.raises(Refused, match=r"'mask' has size 1, and the model needs .*8"):
            model(*decoder_steps(dtype, [1]))
        assert_steps_agree(model, source, state, decoder_steps(dtype, [1], 7), tolerance)
        model.reset()
        assert_steps_agree(model, source, empty_caches(dtype), decoder_steps(dtype, [ROOM]), tolerance)


@pytest.mark.slow
def test_a_cache_whose_length_must_be_a_shape_is_still_right(tmp_path):
    source = decoder("float32", window=4)
    with pytest.warns(TcschedWarning, match="no CUDA graph"):
        compiled = tcsched.compile(source, "a100", tmp_path / "model.so", shapes=SHAPES, state=STATE)
    with tcsched.load(compiled.path, "emulator") as model:
        assert_steps_agree(model, source, empty_caches("float32"), decoder_steps("float32", [3, 2, 1, 1, 5], window=4))


@pytest.mark.parametrize(
    "form",
    ["linear", pytest.param("circular", marks=pytest.mark.slow), pytest.param("ScatterND", marks=pytest.mark.slow)],
)
def test_a_cache_of_fixed_size_takes_the_end_of_its_range(form, tmp_path):
    net = Net(opset=24)
    x, at = net.input("x", normal(BATCH, HEADS, 2, WIDTH)), net.input("at", np.zeros(BATCH, "int64"))
    past = net.input("past.k", normal(1), [BATCH, HEADS, "room", WIDTH])
    if form == "ScatterND":  # as PyTorch exports an assignment
        rows = (
            net.op("Transpose", past, perm=[2, 0, 1, 3]),
            net.op("Unsqueeze", at, [1]),
            net.op("Transpose", x, perm=[2, 0, 1, 3]),
        )
        cache = net.op("Transpose", net.op(form, *rows), perm=[1, 2, 0, 3])
    else:
        cache = net.op("TensorScatter", past, x, at, mode=form)
    source = named(net, y=net.op("Neg", cache), present_k=cache)
    compiled = tcsched.compile(
        source, "a100", tmp_path / "model.so", shapes={"past.k": f"2x2x1..{ROOM}x16"}, state=STATE
    )
    assert not any(call.schedule == "copy" for call in read_manifest(compiled.path).calls)
    steps = [{"x": normal(BATCH, HEADS, 2, WIDTH, seed=n), "at": np.int64([n, 6 - n])} for n in (0, 2, 5)]
    beyond = {**steps[0], "at": np.int64([ROOM, ROOM + 3])}
    with tcsched.load(compiled.path, "emulator") as model:
        state = assert_steps_agree(model, source, {"past.k": empty_caches("float32", ROOM)["past.k"]}, steps)
        if form != "circular":
            with pytest.raises(CheckFailed, match="full"):
                model(beyond)
        assert_steps_agree(model, source, state, [beyond if form == "circular" else steps[1]])


def recurrent():
    net = Net()
    x = net.input("x", normal(1), ["steps", "batch", 4])
    h, c = (net.input(f"past.{name}", normal(1), [1, None, 3]) for name in "hc")
    y, h, c = net.op("LSTM", x, normal(1, 12, 4), normal(1, 12, 3), None, None, h, c, hidden_size=3, outputs=3)
    return named(net, y=y, present_h=h, present_c=c)


@pytest.mark.slow
def test_a_recurrent_state_takes_its_batch_from_the_first_call(tmp_path):
    source, shapes = recurrent(), {"x": "2xbatchx4", "past.h": "1x?x3", "past.c": "1x?x3"}
    compiled = tcsched.compile(source, "a100", tmp_path / "model.so", shapes=shapes, state=STATE, check=True)
    with tcsched.load(compiled.path, "emulator") as model:
        for batch in (2, 5, 2):
            zeros = {f"past.{name}": np.zeros((1, batch, 3), "float32") for name in "hc"}
            assert_steps_agree(model, source, zeros, [{"x": normal(2, batch, 4, seed=n)} for n in range(3)])
            with pytest.raises(Refused, match=f"has size 1, and the model's state has {batch}. To start again"):
                model({"x": normal(2, 1, 4)})
            model.reset()


@pytest.mark.parametrize(
    ("state", "past", "message"),
    [
        ({"pass.*": "present.*"}, "0..8", "unknown input 'pass.*'"),
        ({"past.*": "presents.*"}, "0..8", "for the input 'past.k': unknown output 'presents.k'"),
        ({"past.*": "present.k"}, "0..8", "as many"),
        (["past.k"], "0..8", "cannot read the state"),
        (["past.k=present.k", "past.*=present.*", "past.k=y"], "0..8", "two outputs"),
        ({"past.k": "counts"}, "0..8", "one dtype and rank"),
        (STATE, "8", "give that axis a range"),
    ],
)
def test_a_bad_pair_is_refused(state, past, message):
    with pytest.raises(Refused, match=message):
        load_model(decoder("float32"), {**SHAPES, "past.k": f"2x2x{past}x{WIDTH}"}, state=state)
