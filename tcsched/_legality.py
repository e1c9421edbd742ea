"""The one rule that says what may run on tensor cores. Every entrance calls it."""

import math

from tcsched._errors import IllegalWorkload
from tcsched._gpus import OLDEST_CAPABILITY, Gpu
from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.epilogue import SMOOTH_ACTIVATIONS
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.records import Workload

_ACCUMULATORS = {"float16": ("float32", "float16"), "int8": ("int32",)}
# The longest int8 reduction whose sum fits int32 whatever the values: each product can be (−128)².
MAX_INT8_REDUCTION = (2**31 - 1) // 128**2


def why_illegal(workload: Workload, gpu: Gpu | None = None) -> str | None:
    """Why `workload` may not run on the tensor cores of `gpu`, or of any GPU; None if it may."""
    if gpu is not None and gpu.capability < OLDEST_CAPABILITY:
        return f"{gpu.arch} is too old: tcsched needs sm_{OLDEST_CAPABILITY} (Turing) or later."
    return _operand_fault(workload) or _epilogue_fault(workload) or _output_fault(workload) or _shape_fault(workload)


def require_legal(workload: Workload, gpu: Gpu | None = None) -> None:
    if reason := why_illegal(workload, gpu):
        raise IllegalWorkload(f"{workload.op}: {reason}")


def _operand_fault(workload: Workload) -> str | None:
    dtypes = (workload.dtype, workload.weight_dtype)
    if dtypes[0] != dtypes[1] or dtypes[0] not in _ACCUMULATORS:
        if all(map(is_integer, dtypes)):
            way_out = "Shift or requantize both operands to int8 yourself; in a model, the pass shifts uint8 exactly."
        else:
            way_out = (
                "If the loss is acceptable, cast both operands to float16 yourself, or a model with --cast float16."
            )
        return (
            f"{dtypes[0]} × {dtypes[1]} does not run on tensor cores: tcsched takes float16 × float16 and "
            f"int8 × int8 only, and never narrows a value unasked. {way_out}"
        )
    allowed = _ACCUMULATORS[workload.dtype]
    if workload.accumulate not in allowed:
        return f"{workload.dtype} products are summed in {' or '.join(allowed)}, not accumulate={workload.accumulate}."
    return None


def _epilogue_fault(workload: Workload) -> str | None:
    in_integers, requantized = is_integer(workload.dtype), False
    for step in workload.epilogue:
        if step.name == "requantize" and not is_integer(workload.dtype):
            return "requantize needs int8 operands; float16 ones give float16 or float32."
        if requantized and step.name not in ("relu", "clip"):
            return f"only relu and clip may follow requantize, not {step}. Put it before."
        if in_integers and step.name in SMOOTH_ACTIVATIONS:
            return f"{step} needs real numbers, and the sum is int32. Put a scale step before it."
        if step.name == "clip" and (in_integers or requantized):
            limit = 128 if requantized else 2**31
            if not all(bound.is_integer() and -limit <= bound < limit for bound in step.args):
                return f"{step} clamps integers here, so its bounds must be whole numbers from {-limit} to {limit - 1}."
        in_integers = in_integers and not step.leaves_integers
        requantized = requantized or step.name == "requantize"
    return None


def _output_fault(workload: Workload) -> str | None:
    steps = {step.name for step in workload.epilogue}
    if "requantize" in steps:
        return None if workload.out == "int8" else f"requantize gives int8, not out={workload.out}."
    if is_integer(workload.dtype) and "scale" not in steps:
        if workload.out == "int32":
            return None
        return (
            f"int8 × int8 sums to int32, and out={workload.out} would narrow it. "
            "Add epilogue=requantize for int8, or epilogue=scale for float16 or float32."
        )
    if workload.out not in ("float16", "float32"):
        return f"{workload.dtype} × {workload.weight_dtype} gives float16 or float32 here, not out={workload.out}."
    return None


def _shape_fault(workload: Workload) -> str | None:
    if is_integer(workload.dtype):
        if "k" in workload.dynamic:
            return "an int8 sum could overflow int32 if its length is read at run time. Give k a fixed value."
        if workload.reduction_length > MAX_INT8_REDUCTION:
            return (
                f"a sum of {workload.reduction_length:,} int8 products could overflow int32; "
                f"the limit is {MAX_INT8_REDUCTION:,}. Split the reduction."
            )
    if isinstance(workload, Conv):
        if workload.groups > 1 and workload.ci == workload.groups:
            return (
                f"a depthwise convolution (ci = groups = {workload.groups}) sums no channels, so it would leave "
                "tensor cores almost idle. In a model it runs on TVM's ordinary path."
            )
        if workload.transposed and max(map(math.gcd, workload.stride, workload.dilation)) > 1:
            return (
                f"stride {workload.stride} and dilation {workload.dilation} share a factor, so most outputs "
                "would sum nothing. In a model it runs on TVM's ordinary path."
            )
    return None
