"""The public operators."""

import os
from collections.abc import Sequence
from typing import Any

from tcsched._operators.dispatch import dispatch
from tcsched._operators.shapes import read_batch_matmul, read_conv2d, read_dense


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
    options = (read_dense, (), epilogue, out_dtype, accumulate, log, device)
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
    options = (read_batch_matmul, (), epilogue, out_dtype, accumulate, log, device)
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
    options = (read_conv2d, window, epilogue, out_dtype, accumulate, log, device)
    return dispatch(options, (x, w, bias, residual, scale, out), copy)
