"""What makes `--cast float16` cheaper without narrowing anything more."""

import ml_dtypes
import numpy as np
import pytest

import tcsched
from tests.compiler.frontend.support import Net, normal, run_onnxruntime
from tests.compiler.packed.support import constant_bytes, prepared, sites_of

WIDTH = 40


def post_norm_layer(rows, *, returns_norm=False):
    """Its dense reads the norm in float16, and gives so little that the residual's every float32 bit shows."""
    net = Net()
    x = net.input("x", normal(2, 19, WIDTH) * 3 + 50, [2, rows, WIDTH])
    norm = net.op("LayerNormalization", x, 1 + normal(WIDTH), normal(WIDTH, seed=1), epsilon=0.1)
    dense = net.op("Add", net.op("MatMul", norm, normal(WIDTH, WIDTH, scale=1e-4)), normal(WIDTH, seed=2))
    return net.model(net.op("Add", dense, norm), *[norm] * returns_norm), net.feeds


@pytest.mark.parametrize(
    ("gpu", "rows", "weights"),
    [("a100", 19, None), pytest.param("h100", "rows", "w.safetensors", marks=pytest.mark.slow)],
)
def test_a_norm_that_is_a_residual_stays_float32_without_being_stored(tmp_path, gpu, rows, weights):
    model, feeds = post_norm_layer(rows)
    options = {"cast": "float16", "shapes": {"x": (2, rows, WIDTH)}, "weights": weights and tmp_path / weights}
    compiled = tcsched.compile(model, gpu, tmp_path / "model.so", **options)
    assert all("=bias+normalized_residual+bias" in op["workload"] for op in compiled.report["ops"])
    assert len(compiled.report["fallback"]) == 1
    (got,) = compiled(feeds, device="emulator").values()
    np.testing.assert_allclose(got, run_onnxruntime(model, feeds)[0], atol=5e-5)  # a float16 residual is off by 2e-3


def test_a_norm_that_must_be_stored_is_read():
    (spec,) = sites_of(prepared(post_norm_layer(19, returns_norm=True)[0], cast="float16"))
    assert spec.endswith("bias+residual")


def embedding(table, *, tied=False):
    net = Net()
    weight = net.weight(table.astype(np.float32))
    rows = net.op("Gather", weight, net.input("ids", np.array([0, 4095, 7])))
    return net.model(rows, net.op("Gemm", rows, weight if tied else normal(8, 64), transB=1)), net.feeds


def test_a_table_is_halved_only_if_no_value_changes():
    table = normal(4096, 64).astype(np.float16).astype(np.float32)
    assert constant_bytes(prepared(embedding(table, tied=True)[0], cast="float16")) < 2.1 * table.size
    table[-1, -1] = 1 + 2**-12
    assert constant_bytes(prepared(embedding(table)[0], cast="float16")) >= 4 * table.size


@pytest.mark.parametrize("dtype", [pytest.param(np.float16, marks=pytest.mark.slow), ml_dtypes.bfloat16])
def test_a_halved_table_gives_its_own_rows(tmp_path, dtype):
    table = (normal(4096, 64) * 1e-2).astype(dtype)
    model, feeds = embedding(table)
    compiled = tcsched.compile(model, "a100", tmp_path / "model.so", cast="float16", check=feeds)
    assert compiled.report["check"]["tolerance"] == 0.01
    assert compiled.report["memory"]["weights"] < 2.1 * table.size
    got, _ = compiled(feeds, device="emulator").values()
    np.testing.assert_array_equal(got, table[feeds["ids"]].astype(np.float32), strict=True)
