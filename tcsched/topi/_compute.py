"""The public compute definitions. Each reads its tensors as a workload, which must be legal, and then defines it.

All take `data` and `weight`, both float16 or both int8, and sum in float32 or int32. `bias` has one value for each
output channel. `out_dtype` is float16 (the default) or float32 for float16 operands, and int32 for int8 ones.
`activation` is written as in a spec's epilogue, such as "relu", "gelu" or "clip(0:6)".
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tcsched.topi._operands import conv_of, defined, matmul_of

_Window: TypeAlias = int | Sequence[int]


def dense(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Any:
    """data[m, k] × weight[n, k]. With `transpose_a` data is [k, m], and without `transpose_b` weight is [k, n]."""
    matmul = matmul_of("dense", data, weight, transpose_a, transpose_b)
    return defined(matmul, data, weight, bias, out_dtype, activation)


def batch_matmul(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Any:
    """data[b, m, k] × weight[b, n, k]: `dense` for each b."""
    matmul = matmul_of("batch_matmul", data, weight, transpose_a, transpose_b)
    return defined(matmul, data, weight, bias, out_dtype, activation)


def conv1d(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    strides: _Window = 1,
    padding: _Window = 0,
    dilation: _Window = 1,
    groups: int = 1,
    layout: str = "NWC",
    kernel_layout: str | None = None,
) -> Any:
    """As `conv2d`. NWC takes WIO weights and NCW takes OIW, unless `kernel_layout` says otherwise."""
    window = {"stride": strides, "pad": padding, "dilation": dilation, "groups": groups}
    conv = conv_of("conv1d", data, weight, layout, kernel_layout, window)
    return defined(conv, data, weight, bias, out_dtype, activation)


def conv2d(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    strides: _Window = 1,
    padding: _Window = 0,
    dilation: _Window = 1,
    groups: int = 1,
    layout: str = "NHWC",
    kernel_layout: str | None = None,
) -> Any:
    """NHWC takes HWIO weights and NCHW takes OIHW, unless `kernel_layout` says otherwise.

    `padding` is one number, one for each axis, or (top, left, bottom, right).
    """
    window = {"stride": strides, "pad": padding, "dilation": dilation, "groups": groups}
    conv = conv_of("conv2d", data, weight, layout, kernel_layout, window)
    return defined(conv, data, weight, bias, out_dtype, activation)


def conv3d(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    strides: _Window = 1,
    padding: _Window = 0,
    dilation: _Window = 1,
    groups: int = 1,
    layout: str = "NDHWC",
    kernel_layout: str | None = None,
) -> Any:
    """As `conv2d`. NDHWC takes DHWIO weights and NCDHW takes OIDHW, unless `kernel_layout` says otherwise."""
    window = {"stride": strides, "pad": padding, "dilation": dilation, "groups": groups}
    conv = conv_of("conv3d", data, weight, layout, kernel_layout, window)
    return defined(conv, data, weight, bias, out_dtype, activation)


def conv2d_transpose(
    data: Any,
    weight: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    *,
    activation: str | None = None,
    strides: _Window = 1,
    padding: _Window = 0,
    output_padding: _Window = 0,
    dilation: _Window = 1,
    groups: int = 1,
    layout: str = "NHWC",
    kernel_layout: str | None = None,
) -> Any:
    """NHWC takes HWOI weights and NCHW takes IOHW, unless `kernel_layout` says otherwise. I counts all groups."""
    window = {"stride": strides, "pad": padding, "output_pad": output_padding, "dilation": dilation, "groups": groups}
    conv = conv_of("conv2d_transpose", data, weight, layout, kernel_layout, window)
    return defined(conv, data, weight, bias, out_dtype, activation)
