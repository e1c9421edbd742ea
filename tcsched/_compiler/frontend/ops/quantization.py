"""What ONNX's and PyTorch's quantized operators share."""

import numpy as np
from tvm import relax

from tcsched._compiler.frontend.ops.tensors import as_dtype
from tcsched._compiler.graph.exprs import dtype_of, is_constant
from tcsched._tvm.aliases import Expr


def dequantized(x: Expr, scale: Expr, zero_point: Expr, axis: int, dtype: str) -> Expr:
    """Computed in float32, and rounded once. Relax's own operator would saturate where a model's gives an infinity."""
    is_safe = dtype == "float16" and not _may_overflow_float16(x, scale)
    return as_dtype(relax.op.dequantize(x, scale, zero_point, axis, dtype if is_safe else "float32"), dtype)


def _may_overflow_float16(x: Expr, scale: Expr) -> bool:
    if not is_constant(scale) or dtype_of(x) not in ("int8", "uint8"):
        return True
    return 255 * float(abs(scale.value.numpy()).max(initial=0)) > float(np.finfo(np.float16).max)
