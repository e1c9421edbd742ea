"""ONNX's Loop and Scan against onnxruntime."""

import random

import numpy as np
import onnx
import pytest

from tcsched._base.errors import CheckFailed, Failed, Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.loops import loops_of
from tcsched._compiler.transform.cast import NARROWED
from tests.compiler.frontend.loop_support import Library, open_axes
from tests.compiler.frontend.onnx_support import legacy_export
from tests.compiler.frontend.support import assert_all_close, normal, on_cpu, run_onnxruntime

slow, full = pytest.mark.slow, pytest.mark.full
YES, NO = np.array(True), np.array(False)
CONSTANTS = """<bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0},
    int64 forever = {9223372036854775807}, float half = {0.5}, float[1] nothing = {0}>"""


def parsed(signature, nodes, opset=18, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> net {signature} {CONSTANTS} {{ {nodes} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def loop(outputs, inputs, carried, results, nodes, condition="Identity(go)"):
    """`carried` and `results` are the body's, with their types."""
    return f"""{outputs} = Loop({inputs}) <body = g (int64 i, bool go, {carried}) => (bool on, {results}) {{
        {nodes}
        on = {condition}
    }}>"""


def count(number):
    return np.array(number, np.int64)


def imported(model):
    return load_model(model, open_axes(model))


def test_a_trip_count_and_a_first_condition_that_are_inputs(tmp_path):
    """The values change places, and two outputs are one, so some are copied."""
    body = "sum = Add(a, b) step = Cast <to = 1> (i) same = Identity(b) twin = Identity(sum) old = Identity(a)"
    results = "float[3] same, float[3] sum, float step, float[3] twin, float[3] old"
    nodes = loop("p, q, steps, sums, olds", "n, c, x, x", "float[3] a, float[3] b", results, body)
    outputs = "float[3] p, float[3] q, float[?] steps, float[?, 3] sums, float[?, 3] olds"
    library = Library(parsed(f"(int64 n, bool c, float[3] x) => ({outputs})", nodes), tmp_path)
    for steps, condition in ((9, YES), (1, YES), (0, YES), (-2, YES), (4, NO), (2, YES)):
        library.launches(n=count(steps), c=condition, x=normal(3))


def until_small(limit="forever"):
    body = "next = Mul(v, rate) size = ReduceMax <keepdims = 0> (next) row = Neg(next)"
    nodes = loop(
        "y, rows", f"{limit}, yes, x", "float[n] v", "float[n] next, float[n] row", body, "Greater(size, half)"
    )
    return parsed("(float[n] x, float rate, int64 most) => (float[n] y, float[?, n] rows)", nodes)


@slow
def test_the_outputs_of_a_loop_that_data_ends_are_copied_only_as_their_memory_doubles(tmp_path):
    library = Library(until_small("most"), tmp_path)
    counts = library.launches(x=np.full(16, 1, np.float32), rate=np.array(1, np.float32), most=count(300))
    assert [number for name, number in counts.items() if name.startswith("copy")] == [9]
    assert library.workspace() < (4 + 1) * 300 * 16 * 4  # every size of the stack, and the output
    for rate, most in ((0.01, 9), (0.5, 10**18), (0.9, 5)):
        library.launches(x=abs(normal(5)) + 1, rate=np.array(rate, np.float32), most=count(most))
    assert library(x=normal(5), rate=np.array(1, np.float32), most=count(0))[1].shape == (0, 5)


@full
def test_many_steps_overflow_no_stack_and_take_no_more_memory(tmp_path):
    nodes = loop("y", "n, , x", "float[2] v", "float[2] next", "next = Add(v, half)")
    library = Library(parsed("(int64 n, float[2] x) => (float[2] y)", nodes), tmp_path)
    library(n=count(2), x=np.zeros(2, np.float32))
    before = library.workspace()
    assert library(n=count(30_000), x=np.zeros(2, np.float32))[0].tolist() == [15_000] * 2
    assert library.workspace() == before


@slow
def test_a_while_loop_on_a_counter_is_counted_by_the_host(tmp_path):
    body = """end = Add(k, two) from = Unsqueeze(k, first) to = Add(from, one) row = Slice(x, from, to, first)
        next = Add(v, row) seen = Identity(next)"""
    results = "int64 end, float[2, 3] next, float[2, 3] seen"
    nodes = "shape = Shape(x) n = Gather(shape, zero) starts = Less(zero, n) " + loop(
        "last, y, all", "forever, starts, zero, h", "int64 k, float[2, 3] v", results, body, "Less(end, n)"
    )
    signature = "(float[n, 3] x, float[2, 3] h) => (int64 last, float[2, 3] y, float[?, 2, 3] all)"
    library = Library(parsed(signature, nodes), tmp_path)
    for length in (1, 6, 7, 7, 7):
        launches = library.launches(x=normal(length, 3), h=normal(2, 3))
        assert library.listed_launches(n=length) == sum(launches.values())
    assert library.graphs() == 1


@slow
def test_greedy_decoding_grows_its_tokens_until_data_ends_it(tmp_path):
    body = """rows = Gather(table, tokens) mean = ReduceMean(rows, first) scores = MatMul(mean, head)
        best = ArgMax <axis = 1, keepdims = 0> (scores) longer = Concat <axis = 0> (tokens, best)
        ends = Equal(best, stop) more = Not(ends)"""
    nodes = loop("text", "most, yes, prompt", "int64[?] tokens", "int64[?] longer", body, "Squeeze(more, first)")
    weights = {"table": normal(11, 4), "head": normal(4, 11), "most": count(12)}
    library = Library(parsed("(int64[n] prompt, int64 stop) => (int64[?] text)", nodes, **weights), tmp_path)
    feeds = {"prompt": np.array([3, 1]), "stop": count(-1)}
    library.launches(**feeds)
    (text,) = library(**feeds)
    assert len(text) == 14
    library.launches(prompt=np.array([3, 1]), stop=count(text[4]))
    with pytest.raises(CheckFailed, match="index out of range"):
        library(prompt=np.array([11]), stop=count(0))


@slow
def test_a_search_that_runs_past_the_end_of_its_tensor_is_an_error_and_not_endless(tmp_path):
    body = "at = Gather(x, i) sum = Add(v, at)"
    nodes = loop("y", "forever, yes, half", "float v", "float sum", body, "Less(at, half)")
    library = Library(parsed("(float[n] x) => (float y)", nodes), tmp_path)
    with pytest.raises(CheckFailed, match="index out of range"):
        library(x=np.zeros(4, np.float32))
    library.launches(x=np.array([0.1, 0.2, 1, 0], np.float32))


@full
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
def test_a_convolution_in_a_step_runs_on_tensor_cores(tmp_path, gpu):
    nodes = """y, all = Scan(h, x) <num_scan_inputs = 1,
        body = g (float[1, 16, 4, 4] v, float[1, 16, 4, 4] frame)
        => (float[1, 16, 4, 4] next, float[1, 16, 4, 4] seen) {
            mixed = Conv <pads = [1, 1, 1, 1]> (v, w) sum = Add(mixed, frame) next = Relu(sum) seen = Identity(next)
        }>"""
    signature = "(float[1, 16, 4, 4] h, float[n, 1, 16, 4, 4] x) => (float[1, 16, 4, 4] y, float[n, 1, 16, 4, 4] all)"
    model = parsed(signature, nodes, w=normal(16, 16, 3, 3, scale=0.05))
    library = Library(model, tmp_path, tolerance=5e-3, gpu=gpu, cast="float16")
    assert library.report["tensor_core_share"] == 1
    library.launches(h=normal(1, 16, 4, 4), x=normal(3, 1, 16, 4, 4))


@slow
def test_loops_and_branches_in_a_loop(tmp_path):
    inner = """w, rows = Loop(i, , v) <body = inner (int64 j, bool more, float[3] u)
        => (bool still, float[3] t, float[3] r) {
        still = Identity(more) at = Gather(x, j) t = Add(u, at) r = Tanh(t) }>"""
    body = f"""{inner} total = ReduceSum <keepdims = 0> (rows) is_large = Greater(total, half)
        next = If(is_large) <then_branch = a () => (float[3] lower) {{ less = Mul(w, half) lower = Sub(less, v) }},
            else_branch = b () => (float[3] kept) {{ kept = Identity(w) }}>"""
    nodes = "shape = Shape(x) n = Gather(shape, zero) " + loop(
        "y, totals", "n, , h", "float[3] v", "float[3] next, float total", body
    )
    library = Library(parsed("(float[n, 3] x, float[3] h) => (float[3] y, float[?] totals)", nodes), tmp_path)
    for length in (7, 1, 4):
        library.launches(x=normal(length, 3) + 0.4, h=normal(3))


@pytest.mark.parametrize("start", ["nothing", pytest.param("half", marks=full)])
@slow
def test_a_sum_may_start_as_one_number(tmp_path, start):
    body = "row = Gather(x, i) next = Add(v, row) seen = Identity(next)"
    nodes = loop("y, sums", f"n, , {start}", "float[] v", "float[] next, float[] seen", body)
    library = Library(parsed("(float[5, 4] x, int64 n) => (float[4] y, float[?, 4] sums)", nodes), tmp_path)
    for steps in (1, 5):
        sums = np.cumsum(normal(5, 4)[:steps], 0) + np.float32(0.5 * (start == "half"))
        assert_all_close(library(x=normal(5, 4), n=count(steps)), [sums[-1], sums])
    with pytest.raises(CheckFailed, match="takes no step"):
        library(x=normal(5, 4), n=count(0))


@slow
def test_rows_whose_length_depends_on_data_must_all_have_one(tmp_path):
    body = "row = Gather(x, i) keep = Greater(row, half) kept = Compress(row, keep) next = Identity(v)"
    nodes = "shape = Shape(x) n = Gather(shape, zero) " + loop(
        "y, rows", "n, , half", "float v", "float next, float[?] kept", body
    )
    library = Library(parsed("(float[n, 3] x) => (float[?, ?] rows)", nodes), tmp_path)
    library.launches(x=np.array([[1, 0, 2], [0, 3, 4], [5, 6, 0]], np.float32))
    with pytest.raises(Failed, match="different lengths"):
        library(x=np.array([[1, 0, 0], [2, 3, 4]], np.float32))


def growing(steps, body="next = Concat <axis = 0> (v, x)"):
    nodes = loop("y", "steps, , x", "float[?] v", "float[?] next", body)
    return parsed("(float[2] x) => (float[?] y)", nodes, steps=count(steps))


def test_a_tensor_that_grows_evenly_ends_with_a_known_length():
    mod = imported(growing(5000))
    assert len(loops_of(mod)) == 1 and int(mod["main"].ret_ty.shape[0]) == 10_002


@slow
@pytest.mark.parametrize("body", ["next = Concat <axis = 0> (v, x)", "next = Concat <axis = 0> (v, v)"])
def test_a_tensor_that_grows_in_each_step(tmp_path, body):
    nodes = loop("y", "steps, , x", "float[?] v", "float[?] next", body)
    library = Library(parsed("(float[2] x, int64 steps) => (float[?] y)", nodes), tmp_path)
    for steps in (6, 0, 1):
        library.launches(x=normal(2), steps=count(steps))


FIBONACCI = loop(
    "p, q", "steps, , one, one", "int64 a, int64 b", "int64 same, int64 sum", "same = Identity(b) sum = Add(a, b)"
)
ONLY_UNROLLED = [
    loop("y", "steps, , x", "float[?] v", "float[?] next", "next = Concat <axis = 0> (v, v)"),
    f"{FIBONACCI} size = Unsqueeze(q, first) pads = Concat <axis = 0> (first, size) y = Pad(x, pads)",
    "empty = SequenceEmpty() "
    + loop(
        "all",
        "steps, , empty",
        "seq(float[?]) s",
        "seq(float[?]) longer",
        "to = Unsqueeze(i, first) part = Slice(x, first, to) longer = SequenceInsert(s, part)",
    )
    + " y = ConcatFromSequence <axis = 0> (all)",
    "start = SequenceConstruct(x) "
    + loop(
        "all",
        "steps, , start",
        "seq(float[?]) s",
        "seq(float[?]) longer",
        "old = SequenceAt(s, i) new = Exp(old) longer = SequenceInsert(s, new)",
    )
    + " y = ConcatFromSequence <axis = 0> (all)",
]


@pytest.mark.parametrize("nodes", ONLY_UNROLLED, ids=["doubling", "integers", "ragged", "read"])
def test_what_a_loop_would_not_know_is_unrolled(nodes):
    model = parsed("(float[2] x) => (float[?] y)", nodes, steps=count(3))
    mod, x = imported(model), normal(2) / 4
    assert not loops_of(mod)
    assert_all_close(on_cpu(mod)(x), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (ONLY_UNROLLED[2].replace("0> (all)", "0, new_axis = 1> (all)"), "can only be concatenated along that"),
        (
            ONLY_UNROLLED[3].replace("SequenceInsert(s, new)", "SequenceErase(s)"),
            "appends nothing to it. Nor can it be unrolled, since it has more than 1,024 steps",
        ),
        (loop("y", ", , x", "float[2] v", "float[2] next", "next = Neg(v)"), "never ends"),
        (loop("y", "steps, , x", "float[2] v", "int64[2] next", "next = Cast <to = 7> (v)"), "changes the dtype"),
        (loop("y, z", "steps, , x, x", "float[2] v, float[2] w", "float[2] next", "next = Neg(v)"), "gives fewer"),
    ],
    ids=["ragged", "erased", "endless", "dtype", "outputs"],
)
def test_refusals(nodes, words):
    with pytest.raises(Refused, match=words):
        imported(parsed("(float[2] x) => (float[?] y)", nodes, steps=count(10**6)))


@full
def test_a_loop_reads_and_computes_a_models_state(tmp_path):
    body = """at = Unsqueeze(i, first) place = Unsqueeze(at, first) row = Gather(x, at)
        written = ScatterND(past, place, row) next = Add(v, written)"""
    nodes = loop("present", "n, , past", "float[4, 2] v", "float[4, 2] next", body) + " y = Identity(past)"
    model = parsed("(float[3, 2] x, int64 n, float[4, 2] past) => (float[4, 2] y, float[4, 2] present)", nodes)
    library, past = Library(model, tmp_path, state={"past": "present"}), np.zeros((4, 2), np.float32)
    for steps in (2, 0, 3, 1, 0):
        feeds = {"x": normal(3, 2, seed=steps), "n": count(steps)}
        y, past = run_onnxruntime(model, {**feeds, "past": past})
        assert_all_close(library(**feeds), [y])


def random_loop(seed):
    """Its results are any of its values: carried, captured, constant, viewed, chosen by a branch, or another loop's."""
    rng, values, nodes = random.Random(seed), ["a", "b", "c", "x", "w"], []
    forms = [
        "{0} = Tanh({1})",
        "{0} = Sub({1}, {2})",
        "{0} = Transpose({1})",
        "{0}m = MatMul({1}, w) {0} = Sin({0}m)",
        "{0} = Softmax({1})",
        "{0}f = Flatten <axis = 0> ({1}) {0}s = Shape({1}) {0} = Reshape({0}f, {0}s)",
        "{0}r = Mod(i, two) {0}g = Gather(pair, {0}r) {0} = MatMul({0}g, w)",
        """{0}r = Mod(i, two) {0}e = Equal({0}r, one) {0} = If({0}e) <then_branch = t () => (float[3, 3] {0}t) {{
            {0}t = Cos({1}) }}, else_branch = o () => (float[3, 3] {0}o) {{ {0}o = Identity({2}) }}>""",
        """{0}r = Mod(i, two) {0} = Loop({0}r, , {1}) <body = n (int64 {0}j, bool {0}g, float[3, 3] {0}v)
            => (bool {0}h, float[3, 3] {0}n) {{ {0}h = Identity({0}g) {0}n = Mul({0}v, {2}) }}>""",
    ]
    for at in range(rng.randrange(1, 6)):
        nodes.append(rng.choice(forms).format(f"v{at}", *rng.choices(values, k=2)))
        values += [f"v{at}"] * 2
    nodes += [f"r{at} = Identity({rng.choice(values)})" for at in range(5)]
    nodes.append("size = ReduceSum <keepdims = 0> (r0) low = Less(size, bound)")
    carried, results = (
        ", ".join(f"float[3, 3] {name}" for name in names) for names in ("abc", [f"r{at}" for at in range(5)])
    )
    condition = rng.choice(["Identity(go)", "Identity(low)"])
    body = loop("p, q, r, s, t", "n, yes, x, w, x", carried, results, " ".join(nodes), condition)
    outputs = "float[3, 3] p, float[3, 3] q, float[3, 3] r, float[?, 3, 3] s, float[?, 3, 3] t"
    signature = f"(int64 n, float bound, float[3, 3] x, float[2, 3, 3] pair) => ({outputs})"
    return parsed(signature, body, w=normal(3, 3, seed=1, scale=0.5))


@pytest.mark.parametrize("seed", [pytest.param(at, marks=slow if at < 2 else full) for at in range(24)])
def test_no_step_overwrites_what_another_reads(tmp_path, seed):
    library = Library(random_loop(seed), tmp_path, tolerance=1e-4)
    for steps, bound in ((6, 1e9), (1, 1e9), (5, 1.5), (0, 0)):
        library.launches(n=count(steps), bound=np.array(bound, np.float32), x=normal(3, 3) / 2, pair=normal(2, 3, 3))


def random_scan(seed):
    rng = random.Random(seed)
    axes, out_axes = [rng.randrange(-3, 3), rng.randrange(2)], [rng.randrange(-3, 3), 0]
    settings = {
        "scan_input_axes": axes,
        "scan_output_axes": out_axes,
        **{f"scan_{side}_directions": rng.choices([0, 1], k=2) for side in ("input", "output")},
    }
    shapes = [[2, 8], [5]]
    for shape, axis in zip(shapes, axes, strict=True):
        shape.insert(axis % (len(shape) + 1), "n")
    attributes = ", ".join(f"{key} = {value}" for key, value in settings.items())
    nodes = f"""y, all, sums = Scan(h, x, z) <num_scan_inputs = 2, {attributes},
        body = g (float[2, 5] v, float[2, 8] row, float[5] shift) => (float[2, 5] next, float[2, 5] seen, float sum) {{
            own = Gemm <transB = 1> (row, w, shift) past = MatMul(v, r) both = Add(own, past) next = Tanh(both)
            seen = Identity(next) sum = ReduceSum <keepdims = 0> (own)
        }}>"""
    x, z = (f"float[{', '.join(map(str, shape))}]" for shape in shapes)
    signature = f"(float[2, 5] h, {x} x, {z} z) => (float[2, 5] y, float[?, ?, ?] all, float[?] sums)"

    def feeds(length):
        x, z = (normal(*(length if each == "n" else each for each in shape)) for shape in shapes)
        return {"h": normal(2, 5), "x": x, "z": z}

    return parsed(signature, nodes, w=normal(5, 8, scale=0.3), r=normal(5, 5, scale=0.3)), feeds


@pytest.mark.parametrize("seed", [pytest.param(at, marks=slow if at < 2 else full) for at in range(8)])
def test_a_scan_multiplies_all_its_rows_by_a_weight_at_once(tmp_path, seed):
    model, feeds = random_scan(seed)
    library = Library(model, tmp_path)
    for length in (1, 6):
        library.launches(**feeds(length))
    assert sorted(str(call.steps) for call in library.manifest.calls if "matmul" in call.operators) == ["1", "n"]


def test_a_matmul_that_leaves_its_loop_keeps_its_name():
    model = random_scan(0)[0]
    assert load_model(model, open_axes(model), "float16").attrs[NARROWED] == 1
    assert NARROWED not in load_model(model, open_axes(model), "float16", keep="own").attrs


@full
def test_a_scan_of_opset_8_with_lengths(tmp_path):
    nodes = """y, all = Scan(lengths, h, x) <num_scan_inputs = 1, directions = [1],
        body = g (float[2] v, float[2] row) => (float[2] next, float[2] seen) {
        next = Add(v, row) seen = Neg(next) }>"""
    signature = "(int64[b] lengths, float[b, 2] h, float[b, n, 2] x) => (float[b, 2] y, float[b, n, 2] all)"
    library = Library(parsed(signature, nodes, opset=8), tmp_path)
    library.launches(lengths=np.array([4, 1, 3]), h=normal(3, 2), x=normal(3, 4, 2))


@full
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("length", ["n", 300])
def test_a_scripted_recurrence_that_appends_to_a_list(tmp_path, length):
    torch = pytest.importorskip("torch")

    class Recurrence(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.of_input, self.of_state = torch.nn.Linear(8, 4), torch.nn.Linear(4, 4)

        def forward(self, x, h):
            rows, outputs = x.unbind(0), []
            for step in range(len(rows)):
                h = torch.tanh(self.of_input(rows[step]) + self.of_state(h))
                outputs.append(h)
            return torch.stack(outputs), torch.cat(outputs, 1), h

    feeds = {"x": normal(300, 2, 8), "h": normal(2, 4)}
    model = legacy_export(torch.jit.script(Recurrence()), feeds, dynamic_axes={"x": {0: "n"}})
    library = Library(model, tmp_path, shapes={"x": [length, 2, 8]})
    assert sum(library.launches(**feeds).values()) <= 2 * 300 + 4
    assert sorted(str(call.steps) for call in library.manifest.calls if "matmul" in call.operators) == [
        "1",
        str(length),
    ]
