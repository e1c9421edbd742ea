"""torchvision's operators. They exist only once it is imported, so they are looked up by name."""

import numpy as np

from tcsched._compiler.frontend.ops.suppression import as_float32, suppress
from tcsched._compiler.frontend.ops.tensors import reshaped, with_shape
from tcsched._compiler.frontend.torch.call import CONVERTERS_BY_NAME, AtenCall
from tcsched._compiler.frontend.values import same_extent
from tcsched._compiler.graph.exprs import as_constant, dims_of
from tcsched._tvm.aliases import Expr


def _nms(_: AtenCall, boxes: Expr, scores: Expr, iou_threshold: float) -> Expr:
    """Unlike ONNX's, it takes the corners as they are, so a box whose corners are flipped overlaps nothing."""
    if not isinstance(iou_threshold, int | float) or not iou_threshold >= 0:
        raise ValueError("its iou_threshold must be a constant, and at least 0")
    (count,) = dims_of(scores)
    if same_extent(count, 0):
        return as_constant(np.zeros(0, np.int64))
    corners = reshaped(with_shape(as_float32(boxes), [count, 4]), [1, count, 4])
    threshold = as_constant(_rounded_down(min(iou_threshold, 1)))
    return suppress(corners, reshaped(as_float32(scores), [1, 1, count]), count, threshold)[1]


def _rounded_down(number: float) -> np.ndarray:
    """On a CPU, torchvision compares a float32 with a double. That is to compare it with this float32."""
    nearest = np.float32(number)
    return np.array(np.nextafter(nearest, np.float32(0)) if float(nearest) > number else nearest)


CONVERTERS_BY_NAME["torchvision.nms.default"] = _nms
