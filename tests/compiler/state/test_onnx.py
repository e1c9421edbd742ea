"""`--state` joins an ONNX model's past and present. onnxruntime is given its own outputs back."""

import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed, Refused, TcschedWarning
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.manifest import read_manifest
from tcsched.emulator._driver import driver_counts
from tests.compiler.frontend.support import Net, assert_all_close, normal, run_onnxruntime
from tests.runtime.on_mock import mock_gpu_fixture
from tests.runtime.serve.test_on_a_gpu import uploaded
from tests.tools.bench.test_bench_model import child_measures

BATCH, HEADS, WIDTH, ROOM = 2, 2, 16, 8
STATE = {"past.*": "present.*"}

on_gpu = mock_gpu_fixture("h100")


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


def child_decodes(path, steps):
    """The copies of each step that launches a graph, and its outputs. Every other step has its inputs on the GPU."""
    made = []
    with tcsched.load(path) as model:
        for number, feeds in enumerate(steps):
            inputs = uploaded(feeds) if number % 2 else feeds
            out = {"y": np.empty_like(feeds["x"]), "counts": np.empty((BATCH, 1), "int64")}
            before = driver_counts()
            model(inputs, out)
            counts = driver_counts() - before
            made.append((counts["graph_launches"] and counts["copies"], list(out.values())))
    return made


@pytest.mark.slow
def test_each_step_of_a_growing_cache_is_one_graph_and_can_be_benchmarked(on_gpu, tmp_path):
    source, steps = decoder("float32"), list(decoder_steps("float32", [1] * 7))
    options = {"shapes": SHAPES, "state": STATE, "profiles": ["x=2x2x1x16,mask=2x5"], "dump": tmp_path / "dump"}
    path = tcsched.compile(source, "h100", tmp_path / "model.so", **options).path
    copies, outputs = zip(*on_gpu(child_decodes, path, steps), strict=True)
    assert copies[2:] == (3, 3 + BATCH, 3, 3 + BATCH, 3)
    replayed = iter(outputs)
    assert_steps_agree(lambda _: dict(enumerate(next(replayed))), source, empty_caches("float32"), steps)
    report, _ = on_gpu(child_measures, path, "--json", "--shape", "x=2x2x1x16", "--shape", "mask=2x5")
    whole = report["model"]
    assert (whole["sizes"]["past"], whole["cuda_graph"], whole["memory"]["state"]) == (4, True, 4096 + 8)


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


def test_a_number_is_a_growing_caches_capacity_too():
    shapes = [{**SHAPES, "mask": f"2x1..{ROOM}", "past.k": f"2x2x{past}x{WIDTH}"} for past in (ROOM, f"1..{ROOM}")]
    by_number, by_range = (load_model(decoder("float32"), each, state=STATE).script() for each in shapes)
    assert by_number == by_range


@pytest.mark.parametrize(
    ("state", "past", "message"),
    [
        ({"pass.*": "present.*"}, "0..8", "unknown input 'pass.*'"),
        ({"past.*": "presents.*"}, "0..8", "for the input 'past.k': unknown output 'presents.k'"),
        ({"past.*": "present.k"}, "0..8", "as many"),
        (["past.k"], "0..8", "cannot read the state"),
        (["past.k=present.k", "past.*=present.*", "past.k=y"], "0..8", "two outputs"),
        ({"past.k": "counts"}, "0..8", "one dtype and rank"),
        (STATE, "past", "give that axis a range"),
    ],
)
def test_a_bad_pair_is_refused(state, past, message):
    with pytest.raises(Refused, match=message):
        load_model(decoder("float32"), {**SHAPES, "past.k": f"2x2x{past}x{WIDTH}"}, state=state)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_delay_line_gives_its_last_input(dtype, tmp_path):
    net = Net()
    x, past = (net.input(name, np.zeros(5, dtype), ["n"]) for name in ("x", "past.x"))
    options = {"shapes": {"x": "1..9"}, "state": STATE, "cast": "float16"}
    compiled = tcsched.compile(named(net, y=past, present_x=x), "a100", tmp_path / "model.so", **options)
    found = [compiled({"x": np.full(5, step + 1, dtype)}, device="emulator")["y"] for step in range(3)]
    compiled.reset()
    found.append(compiled({"x": np.ones(9, dtype)}, device="emulator")["y"])
    assert list(map(list, found)) == [[0] * 5, [1] * 5, [2] * 5, [0] * 9]


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow if n < 2 else pytest.mark.full) for n in range(12)]
)
def test_random_operators_along_a_growing_axis_see_only_its_live_rows(seed, tmp_path):
    generator, net = random.Random(seed), Net()
    x, past = net.input("x", normal(1), [2, "new", 4]), net.input("past.x", normal(1), [2, "past", 4])
    rows = present = net.op("Concat", past, x, axis=1)
    length = net.op("Shape", past, start=1, end=2)
    steps = [
        lambda rows: net.op("Exp", rows),
        lambda rows: net.op("Softmax", rows, axis=1),
        lambda rows: net.op("CumSum", rows, 1),
        lambda rows: net.op("Concat", rows, x, rows, axis=1),
        lambda rows: net.op("Slice", rows, [1], [2**62], [1]),
        lambda rows: net.op("Add", rows, net.op("Cast", length, to=1)),
        lambda rows: net.op("Reshape", net.op("Transpose", rows, perm=[0, 2, 1]), [2, -1, 4]),
        lambda rows: net.op("Mul", rows, net.op("Gather", present, net.op("Sub", length, length), axis=1)),
    ]
    for step in generator.sample(steps, 3):
        rows = step(rows)
    ends = [
        lambda: net.op(generator.choice(["ReduceSum", "ReduceMax", "ReduceMin"]), rows, [1]),
        lambda: net.op("MatMul", net.op("Transpose", rows, perm=[0, 2, 1]), rows),
        lambda: net.op("Gather", rows, [-1], axis=1),
    ]
    source = named(net, y=generator.choice(ends)(), present_x=present)
    options = {"shapes": {"x": "2,2..4,4", "past.x": f"2,0..{ROOM},4"}, "state": STATE}
    compiled = tcsched.compile(source, "a100", tmp_path / "model.so", **options)
    assert all(isinstance(axis, int) for each in read_manifest(compiled.path).state for axis in each.shape)
    with tcsched.load(compiled.path, "emulator") as model:
        feeds = [{"x": normal(2, count, 4, seed=n, scale=0.3)} for n, count in enumerate((2, 3, 3))]
        assert_steps_agree(model, source, {"past.x": np.zeros((2, 0, 4), "float32")}, feeds, 1e-4)
