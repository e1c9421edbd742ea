"""The report says what the library launches, and no matmul leaves the tensor cores because another kernel reads it."""

import numpy as np
import pytest
from tvm import relax, topi
from tvm.relax.frontend import nn as modules

import tcsched
from tcsched._compiler.codegen.emitted import MISSED
from tcsched._compiler.partition import sites
from tcsched._compiler.passes import sites_to_emit
from tcsched._tools.inspect.explain import explain
from tcsched._tools.targets import work_of
from tests.compiler.passes.models import A100, const, fused, in_emulator, model, named, nn, op, operators, reals
from tests.compiler.passes.test_attention import B, D, H, S, attention, eager, heads_of, numpy_heads, transposed

WIDTH = H * D
X, MEMORY = reals(B, S, WIDTH), reals(B, S, WIDTH, seed=1)
WEIGHTS = [reals(WIDTH, WIDTH, seed=seed) / 8 for seed in range(3)]
PROJECTION_MACS, ATTENTION_MACS = B * S * WIDTH * WIDTH, 2 * B * H * S * S * D


def cross_attention(x, memory, *weights):
    weights = weights or map(const, WEIGHTS)
    return eager(*(heads_of(op.matmul(*pair), H) for pair in zip((x, memory, memory), weights, strict=True)))


def packed_projection(x, _):
    """GPT-2's: one matmul of the flattened tokens, viewed as a batch again and then split."""
    rows = op.matmul(op.reshape(x, (B * S, WIDTH)), const(np.concatenate(WEIGHTS, 1)))
    parts = named(op.split(op.reshape(rows, (B, S, 3 * WIDTH)), 3, 2))
    return eager(*(heads_of(parts[index], H) for index in range(3)))


def projected_attention(*tokens, scale=0.25):
    projected = (each.astype(np.float64) @ weight for each, weight in zip(tokens, WEIGHTS, strict=True))
    return attention(*(numpy_heads(each.astype(np.float16)) for each in projected), scale=scale)


def multiplying_fallbacks(report):
    return [launch for launch in report["fallback"] if "matmul" in launch["operators"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "arrays", "memory", "launches"),
    [
        (cross_attention, [X, MEMORY], MEMORY, 3),
        (cross_attention, [X, MEMORY, *WEIGHTS], MEMORY, 4),
        (packed_projection, [X, MEMORY], X, 2),
    ],
)
def test_projections_that_attention_reads_through_views_are_computed_once(body, arrays, memory, launches):
    mod = model(body, *arrays)
    assert [name for name in operators(fused(mod)) if name != "reshape"] == ["call_dps_packed"] * launches
    np.testing.assert_allclose(in_emulator(mod, *arrays)[0], projected_attention(X, memory, memory), atol=4e-3)


def attention_into_transposed_operand(q, k, v):
    return op.matmul(transposed(op.reshape(eager(q, k, v), (B, H, S * D, 1))), op.reshape(v, (B, H, S * D, 1)))


def attention_into_attention(q, k, v):
    merged = op.reshape(op.permute_dims(eager(q, k, v), [0, 2, 1, 3]), (B, S, WIDTH))
    return eager(heads_of(merged, H), k, v)


def softmax_of_an_attention(q, k, v):
    return op.matmul(nn.softmax(eager(q, k, v)), transposed(v))


def matmul_into_widened_mask(q, k, v):
    bias = op.astype(op.matmul(k, transposed(q)), "float32")
    return eager(q, k, v, lambda scores: op.astype(scores, "float32") + bias)


def matmul_into_run_time_scale(q, k, v):
    scalar = op.matmul(op.reshape(q, (1, -1)), op.reshape(k, (-1, 1)), out_dtype="float32")
    return op.matmul(v, const(reals(D, D)), out_dtype="float32") * (scalar * const(0.5, "float32"))


def scores_as_their_own_mask(q, k, v):
    return eager(q, k, v, lambda scores: scores + scores)


@pytest.mark.parametrize(
    "body",
    [
        attention_into_transposed_operand,
        attention_into_attention,
        softmax_of_an_attention,
        matmul_into_widened_mask,
        matmul_into_run_time_scale,
        scores_as_their_own_mask,
    ],
)
def test_no_kernel_reads_a_value_that_another_never_stores(body):
    mod = model(body, *[((B, H, S, D), "float16")] * 3)
    assert [site.declined for site in sites_to_emit(mod, A100) if site.macs and site.declined] == []


def test_a_matmul_that_stays_alive_beside_its_kernel_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(sites, "_variables_read", lambda _: ())  # so that Q's kernel takes in the reshape after it
    mod = model(lambda x, q: eager(heads_of(op.matmul(x, const(WEIGHTS[0])), H), q, q), X, reals(B, H, S, D))
    report = tcsched.compile(mod, "a100", tmp_path / "model.so").report
    assert len(multiplying_fallbacks(report)) == 1
    assert [(each["workload"][:5], each["config"] is None) for each in report["ops"]] == [
        ("atten", False),
        ("dense", True),
    ]
    assert report["ops"][1]["reason"] == MISSED
    assert report["macs"] == PROJECTION_MACS + ATTENTION_MACS
    assert report["tensor_core_share"] == ATTENTION_MACS / report["macs"]


def test_only_what_is_launched_is_counted_and_explain_agrees(tmp_path):
    def body(x, wide):
        builder, weight = relax.BlockBuilder.current(), const(WEIGHTS[0])
        in_tir = builder.emit_te(topi.nn.matmul, wide, wide, transpose_b=True)
        of_three = op.einsum([wide, wide, wide], "ij,ij,kj->ik")
        thin = op.matmul(wide, const(reals(WIDTH, 2, dtype="float32")))
        return op.matmul(x, weight), in_tir, of_three, thin, op.sum(wide * wide)

    mod = model(body, (("rows", WIDTH), "float16"), (("rows", WIDTH), "float32"))
    report = tcsched.compile(mod, "a100", tmp_path / "model.so").report
    assert report["macs"] == 64 * WIDTH * (WIDTH + 64 + 64 + 2)
    assert report["tensor_core_share"] == WIDTH / (WIDTH + 64 + 64 + 2)
    declined = [each["workload"].partition(":")[0] for each in report["ops"] if not each["config"]]
    assert sorted(declined) == ["dense", "einsum", "matmul"]
    explained = explain(work_of(mod, A100), A100, None)
    assert explained["tensor_core_share"] == report["tensor_core_share"]
    assert {each["workload"] for each in explained["ops"]} >= {each["workload"] for each in report["ops"]}


def test_a_matmul_of_which_only_the_shape_is_used_is_not_counted(tmp_path):
    def body(x, wide):
        return op.zeros_like(op.matmul(x, const(WEIGHTS[0]))), op.ones_like(op.matmul(wide, transposed(wide)))

    mod = model(body, (("rows", WIDTH), "float16"), (("rows", WIDTH), "float32"))
    report = tcsched.compile(mod, "a100", tmp_path / "model.so").report
    assert report["launches"] == report["fallback_launches"]
    assert (report["macs"], report["ops"]) == (0, [])


@pytest.mark.parametrize("shape", [(1,), (), (1, 1, 8)])
def test_a_run_time_value_is_subtracted_in_the_epilogue(tmp_path, shape):
    arrays = {"x": reals(2, 4, 64), "y": reals(2, 64, 8), "z": np.asarray(reals(*shape))}
    mod = model(lambda x, w, z: op.matmul(x, w) - z, *arrays.values())
    compiled = tcsched.compile(mod, "a100", tmp_path / "model.so")
    assert compiled.report["tensor_core_share"] == 1
    x, w, z = (each.astype(np.float64) for each in arrays.values())
    np.testing.assert_allclose(*compiled(arrays, device="emulator").values(), x @ w - z, atol=1e-2)


class SelfAttention(modules.Module):
    def __init__(self):
        self.projections = modules.ModuleList([modules.Linear(WIDTH, WIDTH, dtype="float16") for _ in "qkv"])

    def forward(self, x):
        heads = (modules.reshape(projection(x), (B, S, H, D)) for projection in self.projections)
        return modules.reshape(modules.scaled_dot_product_attention(*heads), (B, S, WIDTH))


class Subroutine(SelfAttention):
    define_subroutine = True

    def forward(self, x):
        return SelfAttention.forward(self, x)


class Twice(modules.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(self.layer(x))


@pytest.mark.parametrize("layer", [SelfAttention, pytest.param(Subroutine, marks=pytest.mark.slow)])
def test_each_call_of_an_nn_module_is_counted_and_on_tensor_cores(tmp_path, layer):
    mod, _ = Twice(layer()).export_tvm({"forward": {"x": modules.spec.Tensor(X.shape, "float16")}})
    compiled = tcsched.compile(mod, "a100", tmp_path / "model.so")
    report = compiled.report
    assert (report["launches"], report["fallback_launches"], len(report["ops"])) == (8, 0, 8)
    assert (report["macs"], report["tensor_core_share"]) == (2 * (3 * PROJECTION_MACS + ATTENTION_MACS), 1)
    parameters = [each for weight in WEIGHTS for each in (weight.T.copy(), np.zeros(WIDTH, "float16"))]
    names = [each["name"] for each in report["inputs"]]
    (found,) = compiled(dict(zip(names, [X, *parameters], strict=True)), device="emulator").values()
    right = X
    for _ in range(2):
        right = projected_attention(right, right, right, scale=D**-0.5).swapaxes(1, 2).reshape(X.shape)
    np.testing.assert_allclose(found, right, atol=4e-3)
