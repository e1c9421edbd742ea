"""Definitions and schedules built by plain `tvm.compile`, run through TVM's own runtime, against NumPy."""

import numpy as np
import pytest
import tvm
from tvm import te

from tcsched import topi
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver
from tests.topi import programs

# The function, its options, the spec that they should mean, the GPU to schedule for, and perhaps a config.
OPERATORS = [
    ("dense", {"activation": "relu"}, "dense:m=100,n=72,k=147,epilogue=bias+relu", None),
    ("dense", {"out_dtype": "float32"}, "dense:m=2048,n=1024,k=160,out=float32", "a100"),  # over 48 KiB shared
    (
        "batch_matmul",
        {"transpose_a": True, "transpose_b": False},
        "batch_matmul:b=2,m=16,n=24,k=40,transpose_a=1,transpose_b=0,dtype=int8",
        "a100",
    ),
    (
        "conv2d",
        {"strides": (2, 1), "padding": (0, 1, 2, 0), "dilation": (1, 2), "kernel_layout": "OHWI"},
        "conv2d:n=1,h=9,w=9,ci=16,co=32,kernel=3x2,stride=2x1,pad=0x1x2x0,dilation=1x2,kernel_layout=OHWI,dtype=int8,"
        "epilogue=bias",
        "a100",
    ),
    (
        "conv2d",
        {"padding": 1, "groups": 2, "layout": "NCHW", "activation": "clip(0:6)"},
        "conv2d:n=2,h=7,w=8,ci=12,co=20,kernel=3,pad=1,groups=2,layout=NCHW,epilogue=bias+clip(0:6)",
        None,
    ),
    ("conv1d", {"padding": [2, 0]}, "conv1d:n=2,w=30,ci=8,co=24,kernel=3,pad=2x0", "t4"),
    ("conv3d", {"padding": 1, "strides": 2}, "conv3d:n=1,d=4,h=5,w=6,ci=8,co=8,kernel=3,pad=1,stride=2", "a100"),
    (
        "conv2d_transpose",
        {"strides": 2, "padding": 1, "output_padding": 1, "groups": 2},
        "conv2d_transpose:n=1,h=5,w=4,ci=16,co=32,kernel=3,stride=2,pad=1,output_pad=1,groups=2",
        "a100",
    ),
    ("dense", {"activation": "gelu"}, "dense:m=30,n=70,k=600,epilogue=bias+gelu", "t4", {"split_k": 3}),
    (
        "conv2d_transpose",
        {"strides": 2, "padding": 1},
        "conv2d_transpose:n=2,h=3,w=4,ci=128,co=16,kernel=3,stride=2,pad=1,dtype=int8,epilogue=bias",
        "a100",
        {"split_k": 2},
    ),
]
RANDOM = np.random.default_rng(0)
X, W, BIAS = (RANDOM.integers(-3, 4, shape).astype("float16") for shape in ((150, 72), (100, 72), 100))
SKIP = RANDOM.integers(-9, 10, (150, 100)).astype("float32")
ROW_COUNTS = (1, 37, 150)
SPLIT_SIZES = ((1, 72), (150, 64), (17, 71))  # few tiles, too many to split K, and unaligned rows
BYTES = RANDOM.integers(-128, 128, (40, 48), dtype="int8")
STARTS = {(0, 256, 512): None, (1, 264, 520): "x must be 16-byte aligned", (0, 256, 504): "must not overlap w"}


@pytest.fixture(scope="module")
def results():
    calls = {operator[2]: ("operator", *operator) for operator in OPERATORS}
    calls["stages"] = ("with_stock_stages_after_it", X, W, BIAS, SKIP, ROW_COUNTS)
    calls["split"] = ("split_with_run_time_extents", X, W, SPLIT_SIZES)
    calls["as written"] = ("with_stages_that_cancel_among_reals", X, W)
    calls["itself"] = ("times_itself_with_the_output_first", BYTES)
    calls["starts"] = ("calls_at_these_starts", list(STARTS))
    return call_on_mock_driver("a100", programs.each, calls)


@pytest.mark.parametrize("spec", [operator[2] for operator in OPERATORS])
def test_an_operator_matches_numpy(results, spec):
    workload = as_workload(spec)
    assert mismatch(workload, sample_inputs(workload, exact=True), results[spec], exact=True) is None


def test_split_k_takes_run_time_extents(results):
    for (m, k), output in zip(SPLIT_SIZES, results["split"], strict=True):
        np.testing.assert_array_equal(output, X[:m, :k].astype("float32") @ W[:, :k].T.astype("float32"))


def test_stock_elementwise_stages_are_fused_for_any_number_of_rows(results):
    expected = np.maximum(X.astype("float32") @ W.T.astype("float32") + BIAS + SKIP, 0)
    for count, output in zip(ROW_COUNTS, results["stages"], strict=True):
        np.testing.assert_array_equal(output, expected[:count])


def test_a_stages_floats_are_computed_as_written(results):
    product = X.astype("float32") @ W.T.astype("float32")
    np.testing.assert_array_equal(results["as written"], np.rint(product / 7) / 41, strict=True)


def test_one_tensor_may_be_both_operands_and_its_name_stays_out_of_the_code(results):
    output, source = results["itself"]
    np.testing.assert_array_equal(output, BYTES.astype("int32") @ BYTES.T.astype("int32"))
    assert "boom" not in source


def test_a_misaligned_or_overlapping_tensor_is_an_error_before_launch(results):
    for expected, error in zip(STARTS.values(), results["starts"], strict=True):
        assert error is None if expected is None else expected in error


def child_runs_with_no_compiler(path, x):
    """TVM would hand any source that it loads to this callback."""
    tvm.register_global_func("tvm_callback_cuda_compile", lambda *_: 1 / 0, override=True)
    output = tvm.runtime.empty((len(x), len(x)), "float32", tvm.cuda())
    tvm.runtime.load_module(path)(*(tvm.runtime.tensor(x, tvm.cuda()) for _ in range(2)), output)
    return output.numpy()


@pytest.mark.slow
def test_an_exported_library_holds_machine_code_even_if_it_was_built_without_a_driver(tmp_path):
    data, weight = (te.placeholder(W.shape, "float16") for _ in range(2))
    out = topi.dense(data, weight, out_dtype="float32")
    tvm.compile(topi.schedule_dense(out), programs.AMPERE).export_library(str(tmp_path / "dense.so"))
    found = call_on_mock_driver("a100", child_runs_with_no_compiler, str(tmp_path / "dense.so"), W)
    np.testing.assert_array_equal(found, W.astype("float32") @ W.T.astype("float32"))
