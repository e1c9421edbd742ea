"""Relay's operators as workloads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm.topi.nn.utils import get_pad_tuple

from tcsched._base.errors import IllegalWorkload
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload

# A config is chosen for these values of the extents that Relay leaves open.
_TYPICAL_MATRIX_EXTENT = 128
_TYPICAL_IMAGES = 8

Shape = list[int | None]


def workload_of(op: str, attrs: Any, operands: Sequence[Any], out_type: Any) -> Workload:
    """`operands` are tensors or types. Raises Refused for a call that no workload describes."""
    x, w = operands
    dtypes = {"dtype": str(x.dtype), "weight_dtype": str(w.dtype), "out": str(out_type.dtype)}
    return OPERATORS[op](attrs, _shape(x), _shape(w), dtypes)


def _shape(operand: Any) -> Shape:
    return [int(size) if isinstance(size, tvm.tir.IntImm) else None for size in operand.shape]


def _matmul(rank: int, attrs: Any, x: Shape, w: Shape, dtypes: dict[str, Any]) -> Workload:
    # nn.dense has neither attribute.
    transpose_a, transpose_b = bool(getattr(attrs, "transpose_a", False)), bool(getattr(attrs, "transpose_b", True))
    if len(x) != rank or len(w) != rank:
        raise IllegalWorkload(f"the operands must have {rank} axes each.")
    if x[:-2] != w[:-2] or None in x[:-2]:
        raise IllegalWorkload("the operands' batches must be fixed and equal, since they are not broadcast.")
    m, k_of_x = x[-2:][::-1] if transpose_a else x[-2:]
    k_of_w, n = w[-2:][::-1] if transpose_b else w[-2:]
    extents = {"m": m, "n": n, "k": k_of_w if k_of_x is None else k_of_x}
    sizes: dict[str, Any] = {key: _TYPICAL_MATRIX_EXTENT if size is None else size for key, size in extents.items()}
    dynamic = tuple(key for key in extents if extents[key] is None)
    batch = x[0] if rank == 3 else None
    return Matmul(b=batch, transpose_a=transpose_a, transpose_b=transpose_b, dynamic=dynamic, **sizes, **dtypes)


def _conv2d(attrs: Any, x: Shape, w: Shape, dtypes: dict[str, Any]) -> Workload:
    layout, kernel_layout = str(attrs.data_layout), str(attrs.kernel_layout)
    if (
        layout not in ("NCHW", "NHWC")
        or str(attrs.out_layout) not in ("", layout)
        or sorted(kernel_layout) != [*"HIOW"]
    ):
        raise IllegalWorkload(f"the layouts {layout} and {kernel_layout} have no kernel.")
    if None in x[1:] or None in w:
        raise IllegalWorkload("only a convolution's batch may be left open.")
    data: dict[str, Any] = dict(zip(layout, x, strict=True))
    weight: dict[str, Any] = dict(zip(kernel_layout, w, strict=True))
    kernel, groups = (weight["H"], weight["W"]), int(attrs.groups)
    if weight["I"] * groups != data["C"]:  # Relay has another form for depthwise weights
        raise IllegalWorkload("a depthwise convolution would leave tensor cores almost idle.")
    return Conv(
        n=_TYPICAL_IMAGES if data["N"] is None else data["N"],
        image=(data["H"], data["W"]),
        ci=data["C"],
        co=weight["O"],
        kernel=kernel,
        stride=attrs.get_int_tuple("strides"),
        pad=tuple(get_pad_tuple(attrs.get_int_tuple("padding"), kernel)),
        dilation=attrs.get_int_tuple("dilation"),
        groups=groups,
        layout=layout,
        kernel_layout=kernel_layout,
        dynamic=("n",) if data["N"] is None else (),
        **dtypes,
    )


OPERATORS: dict[str, Callable[[Any, Shape, Shape, dict[str, Any]], Workload]] = {
    "nn.dense": functools.partial(_matmul, 2),
    "nn.matmul": functools.partial(_matmul, 2),
    "nn.batch_matmul": functools.partial(_matmul, 3),
    "nn.conv2d": _conv2d,
}
