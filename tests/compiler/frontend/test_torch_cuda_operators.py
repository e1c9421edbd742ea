"""Operators that export records only for a model on a GPU, against the layers that they stand for on a CPU."""

import operator

import pytest

from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import assert_all_close, gemm_dtypes, normal, on_cpu

torch = pytest.importorskip("torch")
aten, nn, functional = torch.ops.aten, torch.nn, torch.nn.functional

from tests.compiler.frontend.torch_support import compiled, exported, in_pytorch  # noqa: E402


def recorded(function, arrays, stand_in, op, arguments):
    """Export needs a GPU to trace `op`. So it traces `stand_in`, of the same results, and that node becomes `op`."""
    program = exported(function, *arrays)
    (node,) = program.graph.find_nodes(op="call_function", target=stand_in)
    node.target, node.args, node.kwargs = op, tuple(arguments(*node.args)), {}
    program.graph_module.recompile()
    return program


def weights(*shapes):
    return [torch.from_numpy(normal(*shape)) / 2 for shape in shapes]


def convolution(x):
    return aten.convolution(x, *weights((4, 1, 3, 2)), None, [2, 1], [1, 0], [1, 2], False, [0, 0], 4)


def fused(function):
    """The convolution's node gives the whole result, so the reference is another function."""
    return lambda x: function(convolution(x)).relu()


IMAGE = normal(2, 4, 6, 5)
CASES = {
    "cudnn_grid_sampler": (
        lambda x: aten.grid_sampler_2d(x, x[..., :2], 0, 0, True),
        aten.grid_sampler_2d,
        lambda x, grid, *_: (x, grid),
    ),
    "cudnn_affine_grid_generator": (
        lambda x: aten.affine_grid_generator(x[:, 0, :2, :3], [2, 1, 3, 4], True),
        aten.affine_grid_generator,
        lambda theta, size, _: (theta, *size),
    ),
    "cudnn_convolution": (
        convolution,
        aten.convolution,
        lambda x, w, _b, stride, padding, dilation, *_: (x, w, padding, stride, dilation, 4, False, False, True),
    ),
    "cudnn_convolution_transpose": (
        lambda x: aten.convolution(x, *weights((4, 2, 3, 2)), None, [2, 3], [1, 0], [1, 2], True, [0, 1], 2),
        aten.convolution,
        lambda x, w, _b, stride, pads, gaps, _t, more, groups: (x, w, pads, more, stride, gaps, groups, *[False] * 3),
    ),
    "_conv_depthwise2d": (convolution, aten.convolution, lambda x, w, *rest: (x, w, [3, 2], *rest[:4])),
    "cudnn_convolution_relu": (
        convolution,
        aten.convolution,
        lambda *args: (*args[:6], 4),
        fused(lambda y: y),
    ),
    "cudnn_convolution_add_relu": (
        lambda x: aten.convolution(x, *weights((4, 4, 1, 1), (4,)), [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        aten.convolution,
        lambda x, w, *rest: (x, w, x, 0.5, *rest[:4], 1),
        lambda x: (functional.conv2d(x, *weights((4, 4, 1, 1), (4,))) + x / 2).relu(),
    ),
}


@pytest.mark.parametrize(
    "name", [name if "grid_sampler" in name else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_an_operator_of_cudnn_in_a_file(tmp_path, name):
    function, stand_in, arguments, *reference = CASES[name]
    program = recorded(function, [IMAGE], stand_in.default, getattr(aten, name).default, arguments)
    torch.export.save(program, tmp_path / "net.pt2")
    run = compiled(tmp_path / "net.pt2", tmp_path)
    assert_all_close(run(IMAGE), in_pytorch(*reference or [function], IMAGE), 2e-5)


@pytest.mark.parametrize("kind", ["LSTMCell", pytest.param("GRUCell", marks=pytest.mark.slow)])
@pytest.mark.parametrize("decomposed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_recurrent_cell(tmp_path, kind, decomposed):
    torch.manual_seed(0)
    cell, arrays = getattr(nn, kind)(5, 3).requires_grad_(False), [normal(2, 5), normal(2, 3), normal(2, 3) + 1]

    def function(x, hidden, memory):
        return cell(x, (hidden, memory) if kind == "LSTMCell" else hidden)

    program = exported(function, *arrays)
    if decomposed:
        (node,) = [node for node in program.graph.nodes if "_cell" in str(node.target)]
        x, state, w_ih, w_hh, *biases = node.args
        hidden, last = state if kind == "LSTMCell" else (state, state)
        with program.graph.inserting_before(node):
            gates = [program.graph.call_function(aten.linear.default, pair) for pair in ((x, w_ih), (hidden, w_hh))]
            op = getattr(aten, f"_thnn_fused_{kind[:-4].lower()}_cell").default
            results = program.graph.call_function(op, (*gates, last, *biases))
            first = program.graph.call_function(operator.getitem, (results, 0))
        for each in (*gates, results, first):
            each.meta = dict(node.meta)
        node.replace_all_uses_with(results if kind == "LSTMCell" else first)
        first.name, node.name = node.name, "replaced"
        program.graph.erase_node(node)
        program.graph_module.recompile()
    targets = [node.target for node in program.graph.nodes]
    assert_all_close(compiled(program, tmp_path)(*arrays), in_pytorch(function, *arrays), 1e-5)
    assert [node.target for node in program.graph.nodes] == targets


@pytest.mark.slow
def test_cudnns_lstm(tmp_path):
    torch.manual_seed(0)
    network, x = nn.LSTM(3, 4, batch_first=True, bidirectional=True).requires_grad_(False).eval(), normal(2, 3, 3)

    def function(x):
        state = x.new_ones(2, 2, 4)
        return torch.lstm(x, (state, state * 2), network._flat_weights, True, 1, 0.0, False, True, True)

    def arguments(x, state, flat, *_):
        return x, flat, 4, None, *state, 2, 4, 0, 1, True, 0.0, False, True, [], None

    program = recorded(function, [x], aten.lstm.input, aten._cudnn_rnn.default, arguments)
    assert_all_close(compiled(program, tmp_path)(x), in_pytorch(function, x), 1e-5)


def test_a_matmul_of_halves_into_float32():
    x = normal(4, 4, dtype="float16")
    program = exported(lambda x: torch.addmm(x, torch.mm(x, x, torch.float32).half(), x, torch.float32, beta=2), x)
    mod, wide = load_model(program), x.astype("float32")
    assert [dtypes[:2] for dtypes in gemm_dtypes(mod)] == [("float16", "float16")] * 2
    assert_all_close(on_cpu(mod)(x), [(wide @ wide).astype("float16") @ wide + 2 * wide], 1e-5)
