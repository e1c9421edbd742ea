"""The epilogue steps that kernels compute in fewer instructions than CUDA's maths library, or with fixed roundings.

A compute definition keeps the portable forms. Each form here stays within the step's error bound, and gives the same
NaNs and infinities.
"""

from collections.abc import Callable

import numpy as np
import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._base.dtypes import is_integer
from tcsched._kernels.templates.gemm.activations import ACTIVATIONS, scalar_function
from tcsched._tvm.aliases import PrimExpr
from tcsched._tvm.floats import opaque
from tcsched._workloads.epilogue import Step

_SATURATE = "tcsched_saturate_int8"


def _call(name: str, signature: tuple[str, str], body: str, value: PrimExpr) -> PrimExpr:
    result, argument = signature
    source = f"__device__ __forceinline__ {result} {name}({argument} v) {{\n  {body}\n}}\n"
    return cuda_func_call(name, value, source_code=source, return_type=f"{result}32")


def _activation(value: PrimExpr, _: None, step: Step) -> PrimExpr:
    name, source = scalar_function(step.name)
    return cuda_func_call(name, value, source_code=source, return_type="float32")


def _scale(value: PrimExpr, factor: PrimExpr | None, step: Step) -> PrimExpr:
    if factor is None:
        constant = tirx.const(step.args[0], "float32")
        factor = constant if step.args[0] else opaque(constant)  # infinity × 0 is NaN
    return tirx.Mul(value, factor)


def _divide(value: PrimExpr, _: None, step: Step) -> PrimExpr:
    """The product with the reciprocal, corrected by its exact remainder, is the correctly rounded quotient.

    `div.rn` would branch for each element. The remainder of an infinite quotient is NaN, and is left out.
    """
    divisor = np.float32(abs(step.args[0]))
    source = (
        "__device__ __forceinline__ float tcsched_divide(float v, float divisor, float reciprocal) {\n"
        "  float rough = __fmul_rn(v, reciprocal), exact = fmaf(-fmaf(rough, divisor, -v), reciprocal, rough);\n"
        "  return exact == exact ? exact : rough;\n}\n"
    )
    constants = (tirx.const(float(each), "float32") for each in (divisor, 1 / divisor))
    quotient = cuda_func_call("tcsched_divide", value, *constants, source_code=source, return_type="float32")
    return quotient if step.args[0] > 0 else -quotient


def _quantized_residual(value: PrimExpr, residual: PrimExpr, step: Step) -> PrimExpr:
    """No multiply may fuse with this add. Sums of quantized values often fall on a tie, so their last bit counts."""
    scale, zero_point = (tirx.const(arg, "float32") for arg in step.args)
    addend = tirx.call_pure_extern("float32", "__fmul_rn", residual - zero_point, scale)
    return tirx.call_pure_extern("float32", "__fadd_rn", value, addend)


def _requantize(value: PrimExpr, factor: PrimExpr, step: Step) -> PrimExpr:
    """Not yet saturated: only clamps may follow, and `saturated_int8` gives the same after them as before."""
    if not step.zero_point:
        return _call("tcsched_round", ("int", "float"), "return __float2int_rn(v);", value * factor)
    # A conversion to 16 bits saturates there, so adding the zero point cannot overflow.
    body = 'int whole; asm("cvt.rni.s16.f32 %0, %1;" : "=r"(whole) : "f"(v)); return whole;'
    return _call("tcsched_round_to_int16", ("int", "float"), body, value * factor) + step.zero_point


def _bounded(value: PrimExpr, opcode: str, limit: float) -> PrimExpr:
    """`max` or `min`. Both keep a NaN, as NumPy and PyTorch do, which takes one instruction from sm_80."""
    dtype = str(value.ty.dtype)
    if is_integer(dtype):
        return getattr(tirx, opcode)(value, int(limit))
    name = f"tcsched_{opcode}"
    source = (
        f"__device__ __forceinline__ float {name}(float v, float limit) {{\n#if __CUDA_ARCH__ >= 800\n"
        f'  asm("{opcode}.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));\n  return v;\n#else\n'
        f"  return v {'<' if opcode == 'max' else '>'} limit ? limit : v;\n#endif\n}}\n"
    )
    return cuda_func_call(name, value, tirx.const(float(limit), dtype), source_code=source, return_type=dtype)


def saturated_int8(value: PrimExpr) -> PrimExpr:
    return _call(_SATURATE, ("int", "int"), "return min(max(v, -128), 127);", value).astype("int8")


def unsaturated(value: PrimExpr) -> PrimExpr:
    """The int32 that `saturated_int8` made `value` of, for a caller that saturates as it packs. Else `value` itself."""
    call = value.value if isinstance(value, tirx.Cast) else None
    is_saturated = isinstance(call, tvm.ir.Call) and call.args and getattr(call.args[0], "value", None) == _SATURATE
    return value.value.args[1] if is_saturated else value


# As in `compute.TIR_STEPS`, which has the other steps.
DEVICE_STEPS: dict[str, Callable[[PrimExpr, PrimExpr, Step], PrimExpr]] = {
    **dict.fromkeys(ACTIVATIONS, _activation),
    "relu": lambda value, *_: _bounded(value, "max", 0),
    "clip": lambda value, _, step: _bounded(_bounded(value, "max", step.args[0]), "min", step.args[1]),
    "scale": _scale,
    "divide": _divide,
    "quantized_residual": _quantized_residual,
    "requantize": _requantize,
}
