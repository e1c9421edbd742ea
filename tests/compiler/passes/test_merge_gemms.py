"""Merging GEMMs that share an input. Small integers make every order of arithmetic exact."""

import numpy as np
import pytest

from tests.compiler.passes.models import const, in_emulator, integers, model, named, nn, op, workloads

X = integers(2, 5, 16)
GATE, UP, DOWN = integers(16, 8, seed=1), integers(16, 8, seed=2), integers(8, 16, seed=3)
BIAS = integers(8, seed=4)
MERGED = "dense:m=10,n=16,k=16"


@pytest.mark.parametrize(
    ("body", "right", "spec"),
    [
        (lambda g, u: nn.relu(g) * u, lambda g, u: g.clip(0) * u, f"{MERGED},gate=relu"),
        (lambda g, u: (g + const(BIAS)) * u, lambda g, u: (g + BIAS) * u, f"{MERGED},epilogue=bias"),
        (
            lambda g, u: (g * const(BIAS) + const(BIAS)) * ((u + const(BIAS)) * const(2, "float16")),
            lambda g, u: (g * BIAS + BIAS) * ((u + BIAS) * 2),
            f"{MERGED},epilogue=scale+bias+scale",
        ),
        (
            lambda g, u: op.astype(g, "float32") * op.astype(op.abs(u), "float32"),
            lambda g, u: g * abs(u),
            f"{MERGED},out=float32",
        ),
    ],
)
def test_gate_and_up_are_one_gemm(body, right, spec):
    mod = model(lambda x: body(op.matmul(x, const(GATE)), op.matmul(x, const(UP))), X)
    assert workloads(mod) == [spec]
    np.testing.assert_array_equal(in_emulator(mod, X)[0], right(X.astype(float) @ GATE, X.astype(float) @ UP))


@pytest.mark.parametrize(
    "reader", [lambda y: y, nn.relu, lambda y: op.matmul(nn.relu(y), const(DOWN))], ids=["output", "epilogue", "gemm"]
)
def test_results_that_would_need_a_copy_are_not_merged(reader):
    mod = model(lambda x: tuple(reader(op.matmul(x, const(weight))) for weight in (GATE, UP)), X)
    assert sum(spec.startswith("dense:m=10,n=8,k=16") for spec in workloads(mod)) == 2


def test_a_run_time_zero_point_and_scale_are_read_in_one_epilogue():
    x, zero_point, scale = integers(5, 16, dtype="int8", limit=100), np.array(-7, np.int32), np.array(0.5, np.float32)
    weights, scales = [weight.astype(np.int8) for weight in (GATE, UP)], (0.25, 2.0)

    def body(x, zero_point, scale):
        centred = named(op.astype(x, "int32") - zero_point)
        gate, up = (
            op.astype(op.matmul(centred, const(weight.astype(np.int32))), "float32") * (scale * const(own, "float32"))
            for weight, own in zip(weights, scales, strict=True)
        )
        return gate * up

    mod = model(body, x, zero_point, scale)
    assert workloads(mod) == ["dense:m=5,n=16,k=16,dtype=int8,epilogue=dynamic_bias+dynamic_scale"]
    gate, up = ((x + 7.0) @ weight * 0.5 * own for weight, own in zip(weights, scales, strict=True))
    np.testing.assert_array_equal(in_emulator(mod, x, zero_point, scale)[0], gate * up)
