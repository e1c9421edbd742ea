"""From the operands' shapes and strides to the workload that reads them in place."""

import itertools
import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tcsched._base.errors import Refused
from tcsched._cuda.tensors.layout import Layout
from tcsched._workloads.spec import from_keys

Order = tuple[int, ...]


class NeedsCopy(Refused):
    """A tensor cannot be used where it lies. With `shape`, its copy is broadcast to that."""

    def __init__(self, name: str, why: str, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(name, why)
        self.name, self.why, self.shape = name, why, shape

    def __str__(self) -> str:
        return f"{self.name} {self.why}. Pass copy=True to let tcsched copy it."


@dataclass(frozen=True)
class Reading:
    """How an operator reads its operands. An extent of 0 stands as 1 in `keys`, so that dtypes can still be judged."""

    op: str
    keys: dict[str, Any]  # of the spec
    out_shape: tuple[int, ...]  # as the caller sees it
    out_order: Order  # of its axes in memory
    # If the sum has no terms: shapes of zero operands that give the same result.
    zero_operands: tuple[tuple[int, ...], tuple[int, ...]] | None


def stored_order(name: str, layout: Layout, orders: Iterable[Order], wanted: str) -> Order:
    for order in orders:
        if layout.is_stored_in(order):
            return order
    raise NeedsCopy(name, f"has shape {list(layout.shape)} and strides {list(layout.strides)}, so it is not {wanted}")


def read_dense(x: Layout, w: Layout) -> Reading:
    if not x.shape or len(w.shape) != 2 or x.shape[-1] != w.shape[1]:
        raise Refused(f"dense takes x[..., k] and w[n, k], not {list(x.shape)} and {list(w.shape)}.")
    if len(x.shape) == 2:
        return _matmul("dense", x, w, {}, _is_transposed("x", x))
    # Leading axes become rows, which takes one stride for all of them.
    rows = tuple(range(len(x.shape) - 1))
    order = stored_order("x", x, [(*rows, len(rows)), (len(rows), *rows)], "contiguous")
    return _matmul("dense", x, w, {"m": math.prod(x.shape[:-1])}, order[: len(rows)] != rows)


def read_batch_matmul(x: Layout, w: Layout) -> Reading:
    if len(x.shape) < 3 or (x.shape[:-2], x.shape[-1:]) != (w.shape[:-2], w.shape[-1:]):
        raise Refused(
            f"batch_matmul takes x[..., m, k] and w[..., n, k] with equal leading axes, not {list(x.shape)} and "
            f"{list(w.shape)}. For w[..., k, n], pass its transposed view; for one w[n, k], use dense."
        )
    return _matmul("batch_matmul", x, w, {"b": math.prod(x.shape[:-2])}, _is_transposed("x", x))


def _is_transposed(name: str, layout: Layout) -> bool:
    *batch, row, column = range(len(layout.shape))
    orders = [(*batch, row, column), (*batch, column, row)]
    return stored_order(name, layout, orders, "contiguous, nor the transpose of a contiguous matrix") != orders[0]


def _matmul(op: str, x: Layout, w: Layout, leading: dict[str, int], x_transposed: bool) -> Reading:
    extents = {"m": math.prod(x.shape[-2:-1]), "n": w.shape[-2], "k": x.shape[-1], **leading}
    keys = {key: extent or 1 for key, extent in extents.items()}
    keys.update(transpose_a=int(x_transposed), transpose_b=int(not _is_transposed("w", w)))
    zeros = None if extents["k"] else ((*x.shape[:-1], 1), (*w.shape[:-1], 1))
    return Reading(op, keys, (*x.shape[:-1], w.shape[-2]), tuple(range(len(x.shape))), zeros)


def read_conv2d(
    x: Layout, w: Layout, stride: Any, pad: Any, dilation: Any, groups: Any, layout: Any, kernel_layout: Any
) -> Reading:
    if layout not in ("NHWC", "NCHW"):
        raise Refused(f"layout={layout!r} must be 'NHWC' or 'NCHW'.")
    kernel_layout = kernel_layout or ("HWIO" if layout == "NHWC" else "OIHW")
    if not isinstance(kernel_layout, str) or sorted(kernel_layout) != sorted("OIHW"):
        raise Refused(f"kernel_layout={kernel_layout!r} must be an order of the letters OIHW.")
    if not isinstance(groups, numbers.Integral) or int(groups) < 1:
        raise Refused(f"groups={groups!r} must be a whole number from 1.")
    groups = int(groups)
    image, weight = dict(zip(layout, x.shape, strict=False)), dict(zip(kernel_layout, w.shape, strict=False))
    if len(x.shape) != 4 or len(w.shape) != 4 or image["C"] != weight["I"] * groups:
        raise Refused(
            f"conv2d takes x as {layout} and w as {kernel_layout}, with C = I × groups, not {list(x.shape)} and "
            f"{list(w.shape)} with groups={groups}. PyTorch's order of axes is layout='NCHW'."
        )
    orders = [tuple(map(layout.index, letters)) for letters in (layout, "NHWC", "NCHW")]
    x_order = stored_order("x", x, orders, "contiguous as NHWC or as NCHW")
    w_order = stored_order("w", w, itertools.permutations(range(4)), "contiguous in any order of its axes")
    keys = {
        "n": image["N"] or 1,
        "h": image["H"],
        "w": image["W"],
        "ci": image["C"] or 2 * groups,
        "co": weight["O"] or groups,
        "kernel": f"{weight['H']}x{weight['W']}",
        **{name: _joined(value) for name, value in (("stride", stride), ("pad", pad), ("dilation", dilation))},
        "groups": groups,
        "layout": "".join(layout[axis] for axis in x_order),
        "kernel_layout": "".join(kernel_layout[axis] for axis in w_order),
    }
    output = dict(zip("HW", from_text_keys("conv2d", keys).output_image, strict=True), N=image["N"], C=weight["O"])
    zeros = None
    if not image["C"]:  # two channels a group, since one would be depthwise
        image["C"], weight["I"] = 2 * groups, 2
        zeros = tuple(image.values()), tuple(weight.values())
    return Reading("conv2d", keys, tuple(output[letter] for letter in layout), x_order, zeros)


def from_text_keys(op: str, keys: dict[str, Any]) -> Any:
    """The workload, by way of a spec's own reader and its messages."""
    return from_keys(op, {key: str(value) for key, value in keys.items()})


def _joined(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
