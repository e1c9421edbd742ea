"""The operators on real NumPy and PyTorch tensors, in the emulator."""

import functools
import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched
from tcsched._tools.operators.gemm import GEMM
from tcsched._workloads.epilogue import STEP_KINDS
from tests.tools.operators.support import K, M, N, conv_nchw, integers, matmul

dense = functools.partial(tcsched.dense, device="emulator")
conv2d = functools.partial(tcsched.conv2d, device="emulator")
X, W = integers(M, K), integers(N, K)


def views(*shapes):
    """Matrices anywhere in one buffer: (start, row stride, column stride), in elements."""

    def view(rows, columns):
        strides = [(columns, 1), (columns, 1), (1, rows), (columns + 8, 1), (2 * columns, 2), (0, 1), (-columns, 1)]
        return st.tuples(st.sampled_from([1024, 1025, 1032, 1784, 1792, 4096, 6144]), st.sampled_from(strides))

    return st.tuples(*(view(*shape) for shape in shapes))


@settings(max_examples=300)
@given(views((M, K), (N, K), (M, N)), st.booleans())
def test_any_views_of_one_buffer_give_the_right_result_or_an_error_before_launch(offsets, copy):
    buffer = integers(8192)
    x, w, out = (
        np.ndarray(shape, buffer.dtype, buffer, 2 * start, (2 * strides[0], 2 * strides[1]))
        for shape, (start, strides) in zip(((M, K), (N, K), (M, N)), offsets, strict=True)
    )
    expected, before = matmul(x, w), buffer.copy()
    try:
        assert dense(x, w, out=out, copy=copy) is out
    except tcsched.TcschedError as error:
        assert "overlap itself" in str(error) if copy else "copy=True" in str(error) or "itself" in str(error)
    else:
        np.testing.assert_array_equal(out, expected)
        out[...] = np.ndarray(out.shape, buffer.dtype, before, 2 * offsets[2][0], out.strides)
    np.testing.assert_array_equal(buffer, before)


def test_transposed_views_and_leading_axes_need_no_copy():
    np.testing.assert_array_equal(dense(np.asfortranarray(X), np.asfortranarray(W)), matmul(X, W))
    np.testing.assert_array_equal(dense(X.reshape(2, 3, 4, K), W), matmul(X, W).reshape(2, 3, 4, N))
    x, w = integers(2, 3, M, K, dtype="int8"), integers(2, 3, K, N, dtype="int8").swapaxes(-1, -2)
    y = tcsched.batch_matmul(x, w, device="emulator")
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, matmul(x, w))


def test_epilogue_tensors_go_to_their_steps():
    bias, scale, residual = (
        integers(*shape, dtype="float32", seed=seed) for seed, shape in enumerate([(N,), (N,), (M, N)])
    )
    y = dense(X, W, bias, epilogue="residual+scale+relu", residual=residual, scale=scale, out_dtype=np.float32)
    np.testing.assert_array_equal(y, np.maximum((matmul(X, W) + bias + residual) * scale, 0))


def test_empty_tensors():
    assert dense(X[:0], W).shape == (0, N)
    assert dense(X, W[:0]).shape == (M, 0)
    assert conv2d(integers(0, 6, 5, 8), integers(3, 3, 8, 16), stride=[2, 1]).shape == (0, 2, 3, 16)
    bias = integers(N)
    np.testing.assert_array_equal(dense(X[:, :0], W[:, :0], bias), np.tile(bias, (M, 1)))
    with pytest.raises(tcsched.IllegalWorkload):
        dense(X[:0].astype("float32"), W)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tcsched.dense(X, W), 'x is on the CPU.*device="emulator"'),
        (lambda: tcsched.dense(X, W, device="emulater"), "Did you mean 'emulator'"),
        (lambda: dense(X.astype("float32"), W, copy=True), "float32 × float16"),
        (lambda: dense(X.astype("uint8"), W.astype("int8")), "uint8 × int8"),
        (lambda: dense(X.astype("complex64"), W), "x is complex64"),
        (lambda: dense(X.astype(">f2"), W), "x is >f2"),
        (lambda: dense(np.zeros((M, K), "float16, int8")["f0"], W), "x: its strides are not multiples"),
        (lambda: dense(X.astype("int8"), W.astype("int8"), out=integers(M, N, dtype="int8")), "would narrow"),
        (lambda: dense(X, W.T), r"not \[24, 32\] and \[32, 16\]"),
        (lambda: dense(X, W.tolist()), "w must be a tensor"),
        (lambda: dense(X, None), "w must be a tensor"),
        (lambda: dense(X, W, integers(N, dtype="float32")), r"bias is float32\[16\], and must be float16\[16\]"),
        (lambda: dense(X, W, out=integers(N, M)), r"must be float16\[24, 16\]"),
        (lambda: dense(X, W, out=read_only(integers(M, N)), copy=True), "read-?only"),
        (lambda: dense(X, W, epilogue="bias"), "needs the tensor bias="),
        (lambda: dense(X, W, residual=integers(M, N)), "no step takes it"),
        (lambda: dense(X, W, epilogue=["relu"]), "wrong type"),
        (lambda: tcsched.batch_matmul(X[None], W, device="emulator"), "use dense"),
        (lambda: conv2d(integers(1, 8, 6, 5), integers(16, 8, 3, 3)), "layout='NCHW'"),
        (lambda: conv2d(integers(1, 6, 5, 8), integers(3, 3, 1, 8), groups=8), "depthwise"),
        (lambda: conv2d(integers(1, 6, 5, 8), integers(3, 3, 8, 8), pad="same"), "pad needs a whole number"),
    ],
)
def test_bad_calls_are_refused_with_their_cause(call, message):
    with pytest.raises(tcsched.TcschedError, match=message):
        call()


def test_pytorch_gets_a_channels_last_result_for_a_channels_last_input():
    torch = pytest.importorskip("torch")
    x, w = integers(2, 8, 6, 5), integers(16, 8, 3, 3)
    weight = torch.nn.Parameter(torch.from_numpy(w))
    for memory_format in (torch.channels_last, torch.contiguous_format):
        with torch.no_grad():
            y = conv2d(torch.from_numpy(x).to(memory_format=memory_format), weight, pad=1, layout="NCHW")
        assert y.is_contiguous(memory_format=memory_format)
        np.testing.assert_array_equal(y.numpy(), conv_nchw(x, w))


def test_what_dlpack_cannot_say_of_a_pytorch_tensor_is_refused_on_a_repeat_call_too():
    torch = pytest.importorskip("torch")
    x, w = torch.from_numpy(X), torch.from_numpy(W)
    np.testing.assert_array_equal(dense(x, w, out_dtype=torch.float16).numpy(), matmul(X, W))
    for other, message in [
        (w.clone().requires_grad_(), "no_grad"),
        (torch._neg_view(w), "resolve_neg"),
        (w.to_sparse(), "cannot be read"),
        (w.to("meta"), "cannot be read|not an NVIDIA GPU"),
        (w.bfloat16(), "float16 × bfloat16"),
        (W, "x is a PyTorch tensor and w a NumPy one"),
    ]:
        with pytest.raises(tcsched.TcschedError, match=message):
            dense(x, other, out_dtype=torch.float16)
    with pytest.raises(tcsched.IllegalWorkload, match="bfloat16"):
        dense(x.bfloat16()[::2], w.bfloat16(), copy=True)


@pytest.mark.parametrize("function", [tcsched.dense, tcsched.batch_matmul, tcsched.conv2d])
def test_every_tensor_that_a_step_reads_is_an_argument(function):
    arguments = {kind.operand.argument for kind in STEP_KINDS.values() if kind.operand} - {None}
    assert set(GEMM.tensors) == {"x", "w", "out", *arguments} <= set(inspect.signature(function).parameters)
