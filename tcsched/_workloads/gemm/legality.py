"""The part of the legality rule that all GEMM workloads share. Each check gives its reason to refuse, or None."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.epilogue import STEP_KINDS, Domain

if TYPE_CHECKING:
    from tcsched._workloads.gemm.workload import GemmWorkload

# The longest int8 reduction that fits an int32 accumulator whatever the values: each term can be (−128)².
MAX_INT8_REDUCTION = (2**31 - 1) // 128**2
_INTEGER_LIMITS = {Domain.INT32: 2**31, Domain.INT8: 128}


def check_epilogue(workload: GemmWorkload) -> str | None:
    for step, domain in zip(workload.epilogue, workload.domains, strict=False):
        kind = step.kind
        if kind.gives == Domain.INT8 and not is_integer(workload.dtype):
            return f"{step.name} needs int8 operands; float16 ones give float16 or float32."
        if domain not in kind.accepts:
            if domain == Domain.INT32:
                return f"{step} needs real numbers, and the accumulator is int32. Put a scale step before it."
            allowed = " and ".join(name for name, other in STEP_KINDS.items() if domain in other.accepts)
            return f"only {allowed} may follow requantize, not {step}. Put it before."
        limit = _INTEGER_LIMITS.get(domain) if kind.constants_are_bounds else None
        if limit and not all(bound.is_integer() and -limit <= bound < limit for bound in step.args):
            return f"{step} clamps integers here, so its bounds must be whole numbers from {-limit} to {limit - 1}."
    return None


def check_output(workload: GemmWorkload) -> str | None:
    domain, out = workload.domains[-1], workload.out
    if domain == Domain.INT8 and out != "int8":
        return f"requantize gives int8, not out={out}."
    if domain == Domain.INT32 and out != "int32":
        return (
            f"int8 × int8 accumulates in int32, and out={out} would narrow it. "
            "Add epilogue=requantize for int8, or epilogue=scale for float16 or float32."
        )
    if domain == Domain.FLOAT32 and out not in ("float16", "float32"):
        return f"{workload.dtype} × {workload.weight_dtype} gives float16 or float32 here, not out={out}."
    return None


def check_overflow(workload: GemmWorkload) -> str | None:
    if not is_integer(workload.dtype):
        return None
    if "k" in workload.dynamic:
        return "an int8 reduction could overflow int32 if its length is read at run time. Give k a fixed value."
    if workload.reduction_length > MAX_INT8_REDUCTION:
        return (
            f"an int8 reduction of length {workload.reduction_length:,} could overflow int32; "
            f"the limit is {MAX_INT8_REDUCTION:,}. Divide it among several GEMMs."
        )
    return None
