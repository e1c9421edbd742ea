"""The epilogue steps that kernels approximate or pack, over the whole range of float32."""

import re
import struct
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, ndtr

import tcsched
from tcsched._runtime.emulated import emulate
from tcsched._workloads.epilogue import STEP_KINDS
from tcsched._workloads.samples import reference_of
from tcsched._workloads.step_math import Bounded
from tests.kernels.support import GPUS, assert_right, build

ROWS, COLUMNS = 128, 256
ACTIVATIONS = {
    "gelu": lambda v: v * ndtr(v),
    "gelu_tanh": lambda v: v * expit(2 * np.sqrt(2 / np.pi) * (v + 0.044715 * v**3)),
    "silu": lambda v: v * expit(v),
    "sigmoid": expit,
}
# The relative errors that the PTX ISA allows: two ulps and one. The emulator rounds both correctly.
APPROXIMATIONS = {"ex2": 2.0**-22, "rcp": 2.0**-23}


def whole_range(count, dense_within, seed=0):
    """The special values, bit patterns at even steps through every binade, and many values near zero."""
    limits, rng = np.finfo(np.float32), np.random.default_rng(seed)
    special = np.array([0, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal], np.float32)
    patterns = np.linspace(0, 0x7F7F0000, count // 4).astype(np.uint32) + rng.integers(0, 2**16, count // 4, np.uint32)
    magnitudes = np.concatenate([special, patterns.view(np.float32)])
    near_zero = rng.uniform(-dense_within, dense_within, count - 2 * len(magnitudes)).astype(np.float32)
    return np.concatenate([magnitudes, -magnitudes, near_zero])


def with_errors(kernel, signs):
    """The kernel on a GPU whose approximate instructions are all as far off as they may be."""
    ptx = kernel.ptx
    for (opcode, error), sign in zip(APPROXIMATIONS.items(), signs, strict=True):
        factor = struct.pack(">f", 1 + sign * error).hex()
        ptx = re.sub(rf"{opcode}\.approx\.ftz\.f32 (%\w+), %\w+;", rf"\g<0> mul.f32 \1, \1, 0f{factor};", ptx)
    assert ptx != kernel.ptx
    return replace(kernel, ptx=ptx)


def assert_within_bound(kernel, step, values):
    zeros = [np.zeros(tensor.shape, tensor.dtype) for tensor in kernel.workload.inputs[:2]]
    got = emulate(kernel, [*zeros, values.reshape(ROWS, COLUMNS)]).output.ravel()
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        expected = ACTIVATIONS[step](wide)
        error = STEP_KINDS[step].error(Bounded(wide, np.zeros_like(wide), exact=False), None, ())
        low, high = ((expected + sign * error).astype(np.float32) for sign in (-1, 1))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    assert values[finite & ~((low <= got) & (got <= high))].tolist() == []


def activation_kernel(step, template):
    return build(f"dense:m={ROWS},n={COLUMNS},k=16,out=float32,epilogue=residual+{step}", template, split_k=1)


@pytest.mark.parametrize("template", [pytest.param(one, marks=[pytest.mark.full] * (one != "mma")) for one in GPUS])
@pytest.mark.parametrize("step", ACTIVATIONS)
def test_an_activation_is_within_its_bound_everywhere(step, template):
    kernel = activation_kernel(step, template)
    assert_within_bound(kernel, step, whole_range(ROWS * COLUMNS, dense_within=8))
    for seed, signs in enumerate([(1, 1), (1, -1), (-1, 1), (-1, -1)], 1):
        assert_within_bound(with_errors(kernel, signs), step, whole_range(ROWS * COLUMNS, dense_within=8, seed=seed))


@pytest.mark.parametrize("step", [pytest.param(one, marks=[pytest.mark.slow] * (one != "gelu")) for one in ACTIVATIONS])
def test_an_activation_has_the_same_bits_in_pairs(step):
    assert ".f32x2" in activation_kernel(step, "tcgen05").ptx
    values = whole_range(ROWS * COLUMNS, dense_within=20)
    np.testing.assert_array_equal(*(after_a_residual(step, template, values) for template in ("tcgen05", "mma")))


@pytest.mark.parametrize("step", ACTIVATIONS)
def test_a_larger_error_would_show(step):
    kernel = with_errors(activation_kernel(step, "mma"), (16, 16))
    with pytest.raises(AssertionError):
        assert_within_bound(kernel, step, whole_range(ROWS * COLUMNS, dense_within=8))


@pytest.mark.parametrize("template", GPUS)
@pytest.mark.parametrize("zero_point", [0, -128, 127])
def test_requantize_rounds_to_even_and_saturates_everywhere(zero_point, template):
    factors = np.concatenate([whole_range(4096 - 1040, dense_within=300), np.arange(-260, 260, 0.5, np.float32)])
    sums = np.array([1, -1, 0, 127], np.int8)
    spec = f"dense:m={len(sums)},n={len(factors)},k=16,dtype=int8,epilogue=requantize({zero_point})"
    x, w = np.zeros((len(sums), 16), np.int8), np.ones((len(factors), 16), np.int8)
    x[:, 0] = sums
    with np.errstate(all="ignore"):
        rounded = np.rint(np.outer(sums.astype(np.float32), factors)).astype(np.float64)
    expected = np.clip(np.where(np.isnan(rounded), 0, rounded) + zero_point, -128, 127).astype(np.int8)
    np.testing.assert_array_equal(build(spec, template)(x, w, factors, device="emulator"), expected, strict=True)


def after_a_residual(step, template, values):
    kernel = activation_kernel(step, template)
    zeros = [np.zeros(tensor.shape, tensor.dtype) for tensor in kernel.workload.inputs[:2]]
    return emulate(kernel, [*zeros, values.reshape(ROWS, COLUMNS)]).output.ravel()


@pytest.mark.parametrize("divisor", [41, -0.1, pytest.param(2 - 2.0**-23, marks=pytest.mark.slow)])
def test_a_quotient_is_correctly_rounded(divisor):
    values = whole_range(ROWS * COLUMNS, dense_within=300) + np.float32(0)
    with np.errstate(all="ignore"):
        expected = values / np.float32(divisor)
    got = after_a_residual(f"divide({divisor})", "mma", values)
    is_tiny = (abs(values) < 2.0**-100) & (values != 0)  # the remainder underflows
    np.testing.assert_array_equal(got[~is_tiny], expected[~is_tiny])
    np.testing.assert_array_max_ulp(got[is_tiny], expected[is_tiny], 1)
    assert (np.signbit(got) == np.signbit(expected))[values == 0].all()


def test_an_infinity_times_zero_is_nan_after_tvms_simplifier():
    values = whole_range(ROWS * COLUMNS, dense_within=8)
    assert (np.isnan(after_a_residual("scale(0)", "wmma", values)) == ~np.isfinite(values)).all()


@pytest.mark.parametrize("template", [pytest.param(one, marks=[pytest.mark.slow] * (one != "mma")) for one in GPUS])
@pytest.mark.parametrize("ending", ["", "+relu+divide(0.3)+requantize(-128)"])
def test_a_rounded_result_takes_a_quantized_residual(template, ending):
    steps = f"bias+scale+round+clip(-100:155)+scale(0.1)+quantized_residual(0.2:-7){ending}"
    assert_right(build(f"dense:m=37,n=96,k=128,dtype=int8,epilogue={steps}", template))


@pytest.mark.parametrize("template", [pytest.param(one, marks=[pytest.mark.slow] * (one != "mma")) for one in GPUS])
def test_int32_steps_wrap_around(template):
    kernel = build("dense:m=16,n=32,k=32,dtype=int8,epilogue=bias+residual+relu", template)
    x, w = np.ones((16, 32), np.int8), np.ones((32, 32), np.int8)
    bias, residual = 2**31 - 1 - 2 * np.arange(32, dtype=np.int32), np.arange(-256, 256, dtype=np.int32).reshape(16, 32)
    expected = np.maximum(np.int32(32) + bias + residual, 0)
    assert 0 < np.count_nonzero(expected) < expected.size
    np.testing.assert_array_equal(kernel(x, w, bias, residual, device="emulator"), expected, strict=True)
    np.testing.assert_array_equal(reference_of(kernel.workload).output([x, w, bias, residual]), expected, strict=True)


@pytest.mark.parametrize("template", GPUS)
@pytest.mark.parametrize(
    ("ending", "split_k"), [("+bias+gelu", 1), ("+residual,out=float16", 1), ("+bias+requantize(3)", 2)]
)
def test_factors_that_are_read_at_run_time(template, ending, split_k):
    spec = f"dense:m=37,n=80,k=272,dtype=int8,epilogue=dynamic_bias+dynamic_scale{ending}"
    assert_right(build(spec, template, split_k=split_k))


@pytest.mark.parametrize("template", ["wmma", "mma"])
@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:n=2,h=5,w=5,ci=8,co=12,kernel=3,groups=2,layout=NCHW",
        "batch_matmul:b=3,m=5,n=1,k=32",
        "dense:m=9,n=7,k=32,dynamic=m",
    ],
)
def test_a_factor_is_one_element_whatever_the_channels(template, spec):
    assert_right(build(f"{spec},dtype=int8,epilogue=dynamic_bias+dynamic_scale", template))


@pytest.mark.parametrize("template", [pytest.param(one, marks=[pytest.mark.slow] * (one != "mma")) for one in GPUS])
def test_a_residual_is_normalized_with_its_rows_statistics(template):
    spec = "dense:m=37,n=96,k=128,dynamic=m,out=float32,epilogue=bias+normalized_residual+bias"
    assert_right(build(spec, template), m=139)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "spec", "split_k"),
    [
        *((template, "dense:m=37,n=80,k=256", 1) for template in GPUS),
        ("mma", "dense:m=5,n=43,k=512,norm=rms(1e-05),dynamic=m", 2),
        ("mma_packed", "dense:m=5,n=48,k=128,weight_dtype=int4,block=32", 1),
        ("grouped", "conv2d:n=1,h=6,w=7,ci=32,co=32,groups=4,kernel=3x3,pad=1,kernel_layout=OHWI", 1),
    ],
)
def test_float16_operands_may_be_requantized(template, spec, split_k):
    given = {"template": template} | ({"split_k": split_k} if split_k > 1 else {})
    kernel = tcsched.build(f"{spec},epilogue=bias+divide(0.3)+requantize(-7)", GPUS.get(template, ["a100"])[0], given)
    assert kernel.workload.out == "int8"
    assert_right(kernel)
