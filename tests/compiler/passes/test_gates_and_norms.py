"""Gated activations and norms that join a dense: which are taken, and whole models against PyTorch and onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tcsched
from tcsched._compiler.partition.sites import find_sites
from tcsched._compiler.passes import prepare
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import launches_of
from tests.compiler.frontend.support import run_onnxruntime
from tests.compiler.passes.models import const, fused, in_emulator, model, named, nn, op, operators, reals, workloads

X, WEIGHT, GAMMA = reals(1, 3, 32), reals(32, 48) / 4, reals(32)
DENSE = "dense:m=3,n=48,k=32"


def projected(x, seed=0):
    return named(op.matmul(x, const(reals(32, 48, seed=seed))))


def halves(y):
    parts = named(op.split(y, 2, axis=-1))
    return named(parts[0]), named(parts[1])


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=abs(wanted).max() / 250)


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        (lambda a, b: nn.silu(a) * b, ",gate=silu"),
        (lambda a, b: b * nn.gelu_tanh(a), ",gate=gelu_tanh"),
        (lambda a, b: a * op.sigmoid(b), ",gate=sigmoid,gate_last=1"),
        (lambda a, b: nn.relu(a.astype("float32")) * b.astype("float32"), ",out=float32,gate=relu"),
        (lambda a, b: a * b, ""),
        (lambda a, b: nn.silu(a) + b, ""),
        (lambda a, b: nn.silu(a) * nn.relu(b), ""),
        (lambda a, b: nn.silu(a) * a, ""),
        (lambda a, b: (nn.silu(a) * b, b), ""),
        (lambda a, b: nn.silu(a) * op.reshape(b, (3, 1, 24)), ""),
        (lambda a, b: nn.silu(a.astype("int8").astype("float16")) * b, ""),
    ],
)
def test_only_an_activated_half_times_the_other_is_a_gate(body, keys):
    assert workloads(model(lambda x: body(*halves(projected(x))), X)) == [DENSE + keys]


def test_weights_that_are_inputs_take_two_launches_and_no_copy():
    mod = model(lambda x, gate, up: nn.silu(op.matmul(x, gate)) * op.matmul(x, up), X, WEIGHT, WEIGHT)
    assert workloads(mod) == [f"{DENSE},transpose_b=0,epilogue=silu+multiply", f"{DENSE},transpose_b=0"]
    gate, up = X.astype(float) @ WEIGHT, X.astype(float) @ WEIGHT[::-1]
    assert_close(in_emulator(mod, X, WEIGHT, WEIGHT[::-1].copy())[0], gate / (1 + np.exp(-gate)) * up)


def without_weight(x, root=lambda x, power: x * op.rsqrt(power), axis=-1):
    x = named(x.astype("float32"))
    return named(root(x, op.mean(op.power(x, const(2, "float32")), axis, keepdims=True) + const(1e-6, "float32")))


def llama_norm(x, **options):
    return named(const(GAMMA) * without_weight(x, **options).astype("float16"))


def gemma_norm(x, weight):
    return (without_weight(x) * (const(1, "float32") + weight.astype("float32"))).astype("float16")


@pytest.mark.parametrize(
    ("norm", "spec"),
    [
        (lambda x, _: llama_norm(x), "rms(1e-06)+rounded"),
        (lambda x, _: llama_norm(x, root=lambda x, power: x / op.sqrt(power)), "rms(1e-06)+rounded"),
        (lambda x, _: without_weight(x).astype("float16"), "rms(1e-06)"),
        (lambda x, _: gemma_norm(x, const(GAMMA)), "rms(1e-06)+float32_weight"),
        (gemma_norm, "rms(1e-06)+offset"),
        (lambda x, weight: nn.rms_norm(x, weight, epsilon=0.25), "rms(0.25)"),
        (lambda x, weight: nn.layer_norm(x, weight, const(GAMMA), -1), "layer(1e-05)"),
        (lambda x, _: llama_norm(x, axis=1), None),
        (lambda x, _: llama_norm(x, root=lambda x, power: x * op.sqrt(power)), None),
        (lambda x, _: llama_norm(x, root=lambda x, power: op.abs(x) * op.rsqrt(power)), None),
        (lambda x, _: without_weight(x).astype("float16") * x, None),
        (lambda x, weight: nn.rms_norm(op.exp(x), weight), None),
    ],
)
def test_a_norm_is_read_with_its_roundings(norm, spec):
    mod = model(lambda x, weight: projected(norm(x, weight)), X, GAMMA)
    assert workloads(mod) == [DENSE + (f",norm={spec}" if spec else "")]
    assert (operators(fused(mod)) == ["call_dps_packed"]) == bool(spec)


def twice(x):
    y = llama_norm(x)
    return projected(y), projected(y, seed=1)


@pytest.mark.parametrize(
    ("body", "rows", "is_taken"),
    [
        (lambda x: projected(llama_norm(x)), "rows", True),
        (lambda x: projected(llama_norm(x)), 17, False),
        (twice, 16, True),
        (twice, "rows", False),
        (lambda x: (projected(y := llama_norm(x)), y), 1, False),
    ],
)
def test_a_norm_is_taken_only_where_that_adds_no_launch(body, rows, is_taken):
    assert {"norm=" in spec for spec in workloads(model(body, ((rows, 32), "float16")))} == {is_taken}


def test_the_cast_of_a_norm_that_stays_apart_does_not_widen_the_residual_before_it():
    mod = model(lambda x, residual: without_weight(projected(x) + residual), X, reals(1, 3, 48))
    assert workloads(mod) == [f"{DENSE},epilogue=residual"]


def test_a_gpu_without_such_a_template_keeps_both_in_the_fallback():
    def body(x):
        gate, up = halves(projected(llama_norm(x)))
        return nn.silu(gate) * up

    (site,) = find_sites(prepare(model(body, X)), GPUS["t4"])[1]
    assert (list(map(str, site.workloads)), site.declined) == ([DENSE], None)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["h100", pytest.param("a100", marks=pytest.mark.full)])
def test_one_library_has_the_norm_inside_for_a_token_and_launches_it_for_a_prompt(gpu, tmp_path):
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = torch.nn.Parameter(torch.randn(1024))
            self.gate, self.up = torch.nn.Linear(1024, 512), torch.nn.Linear(1024, 512)

        def forward(self, x):
            wide = x.float()
            x = self.gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).half()
            return torch.nn.functional.silu(self.gate(x)) * self.up(x)

    torch.manual_seed(0)
    block, length = Block().half(), torch.export.Dim("length", min=1, max=400)
    program = torch.export.export(block, (torch.zeros(1, 5, 1024).half(),), dynamic_shapes=({1: length},))
    path = tcsched.compile(program, gpu, tmp_path / "block.so").path
    manifest = read_manifest(path)
    (call,), (axis,) = [call for call in manifest.calls if not call.schedule], manifest.axes
    assert [launches_of(manifest, call, {axis: rows}) for rows in (1, 7, 400)] == [1, 1, 2]
    assert all(each.operators == ["zeros"] for each in manifest.calls if each.schedule)  # split-K's counters
    assert any(each["config"]["template"] == "wgmma" for each in manifest.variants[call.function]) == (gpu == "h100")
    with tcsched.load(path, device="emulator") as loaded, torch.no_grad():
        for rows in (1, 7, 400):
            x = reals(1, rows, 1024) * 30
            (found,) = loaded({"x": x}).values()
            assert_close(found, block(torch.tensor(x)).numpy())


@pytest.mark.parametrize(
    ("dtype", "options", "norm"),
    [
        ("float16", {}, "rms(1e-05)"),
        pytest.param("float32", {"cast": "float16"}, "rms(1e-05)+float32_x", marks=pytest.mark.slow),
    ],
)
def test_onnxruntimes_norm_and_a_split_projection_are_one_launch(dtype, options, norm, tmp_path):
    weights = {"down": reals(32, 32) / 4, "gamma": GAMMA, "both": WEIGHT}
    nodes = [
        helper.make_node("MatMul", ["x", "down"], ["y"]),
        helper.make_node(
            "SkipSimplifiedLayerNormalization",
            ["y", "x", "gamma"],
            ["normalized", "", "", "sum"],
            domain="com.microsoft",
            epsilon=1e-5,
        ),
        helper.make_node("MatMul", ["normalized", "both"], ["projected"]),
        helper.make_node("Split", ["projected"], ["gate", "up"], axis=-1, num_outputs=2),
        helper.make_node("Sigmoid", ["gate"], ["sigmoid"]),
        helper.make_node("Mul", ["gate", "sigmoid"], ["activated"]),
        helper.make_node("Mul", ["activated", "up"], ["out"]),
    ]
    kind = TensorProto.FLOAT16 if dtype == "float16" else TensorProto.FLOAT
    x, out, total = (
        helper.make_tensor_value_info(name, kind, (1, 3, width))
        for name, width in (("x", 32), ("out", 24), ("sum", 32))
    )
    constants = [numpy_helper.from_array(array.astype(dtype), name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "block", [x], [out, total], constants)
    net, feeds = helper.make_model(graph, opset_imports=opsets, ir_version=9), {"x": X.astype(dtype)}
    compiled = tcsched.compile(net, "a100", tmp_path / "block.so", **options)
    assert f"norm={norm},gate=silu" in compiled.report["ops"][1]["workload"]
    assert compiled.report["launches"] == 2 + bool(options)  # the cast of x takes one
    for found, wanted in zip(compiled(feeds, device="emulator").values(), run_onnxruntime(net, feeds), strict=True):
        assert_close(found, wanted)
