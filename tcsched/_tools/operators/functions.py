"""The public operators."""

import os
from collections.abc import Sequence
from typing import Any

from tcsched._tools.operators.attention import ATTENTION
from tcsched._tools.operators.dispatch import dispatch
from tcsched._tools.operators.gemm import GEMM
from tcsched._tools.operators.shapes import read_batch_matmul, read_conv2d, read_dense


def dense(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    epilogue: str | None = None,
    residual: Any = None,
    scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    log: str | os.PathLike[str] | None = None,
    copy: bool = False,
    device: str = "gpu",
) -> Any:
    """`x[..., k] @ w[n, k].T` on tensor cores, for float16 or int8 tensors of PyTorch, CuPy, JAX or TVM.

    It runs on the caller's stream, and returns the caller's kind of tensor. Transposed views are read in place.

    Args:
        bias: One value for each of the `n` channels. It is added first, unless `epilogue` says where.
        epilogue: Fused steps as in a spec, such as "bias+residual+relu". Their tensors are `bias`, `residual` and
            `scale`, which "requantize" also uses.
        out: The tensor to write, and to return.
        out_dtype: By default that of `out`, else float16, or int32 for int8 operands.
        accumulate: "float16" to accumulate float16 operands in float16 instead of float32.
        log: A tuning log. It is read at the first call of each kind.
        copy: Whether a tensor that cannot be used in place is copied. Otherwise it is refused.
        device: "emulator" takes CPU tensors, NumPy's too, and runs the A100's kernel on the CPU.
    """
    options = (GEMM, (read_dense, (), epilogue, accumulate), out_dtype, log, device)
    return dispatch(options, (x, w, bias, residual, scale, out), copy)


def batch_matmul(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    epilogue: str | None = None,
    residual: Any = None,
    scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    log: str | os.PathLike[str] | None = None,
    copy: bool = False,
    device: str = "gpu",
) -> Any:
    """`x[..., m, k]` times the transpose of `w[..., n, k]`, batch by batch. The rest is as in `dense`."""
    options = (GEMM, (read_batch_matmul, (), epilogue, accumulate), out_dtype, log, device)
    return dispatch(options, (x, w, bias, residual, scale, out), copy)


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    pad: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "NHWC",
    kernel_layout: str | None = None,
    epilogue: str | None = None,
    residual: Any = None,
    scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    log: str | os.PathLike[str] | None = None,
    copy: bool = False,
    device: str = "gpu",
) -> Any:
    """A 2-D convolution. The arguments from `epilogue` on are those of `dense`.

    Args:
        pad: One number, (height, width), or (top, left, bottom, right).
        layout: What the axes of `x` and of the result mean, "NHWC" or "NCHW". Their order in memory is read from the
            strides, so a channels-last NCHW tensor is read in place, and gives a channels-last result.
        kernel_layout: What the axes of `w` mean: by default "HWIO" with NHWC, and "OIHW" with NCHW.
    """
    window = (
        tuple(stride) if isinstance(stride, list) else stride,
        tuple(pad) if isinstance(pad, list) else pad,
        tuple(dilation) if isinstance(dilation, list) else dilation,
        groups,
        layout,
        kernel_layout,
    )
    options = (GEMM, (read_conv2d, window, epilogue, accumulate), out_dtype, log, device)
    return dispatch(options, (x, w, bias, residual, scale, out), copy)


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
    lengths: Any = None,
    starts: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    log: str | os.PathLike[str] | None = None,
    copy: bool = False,
    device: str = "gpu",
) -> Any:
    """`softmax(scale * query @ key.mT + mask) @ value` in one kernel, as PyTorch's `scaled_dot_product_attention`.

    The float16 operands are `[..., heads, length, width]`, and their leading axes broadcast. Keys and values may have
    fewer heads, each shared by a group of the query's. Views of `[batch, length, heads, width]` tensors and of a merged
    projection are read in place. A query that may attend to no key gets zeros. From `out` on, see `dense`.

    Args:
        mask: It broadcasts to `[..., heads, queries, keys]`. A bool one is true where a query attends, and a float16 or
            float32 one is added to the scores.
        causal: True or "top_left" lets query i see the keys up to i. "bottom_right" lets the last query see them all.
        scale: By default 1 / √width.
        window: A query sees only the keys fewer than this many places from the diagonal: with `causal`, its last
            `window` keys, its own among them.
        soft_cap: A scaled score s becomes `soft_cap * tanh(s / soft_cap)`, before the mask.
        lengths: int32, one for each sequence of the batch. Its keys end there, and so does a "bottom_right" diagonal.
            The rest of `key` and `value` is not read.
        starts: As `lengths`, with each sequence's first key, for a batch that is padded on the left.
    """
    return dispatch(
        (ATTENTION, (causal, scale, window, soft_cap), out_dtype, log, device),
        (query, key, value, mask, lengths, starts, out),
        copy,
    )
