"""The one rule that says what may run on tensor cores. Every entrance calls it."""

from tcsched._base.dtypes import is_integer
from tcsched._base.errors import IllegalWorkload
from tcsched._cuda.gpus import OLDEST_CAPABILITY, Gpu
from tcsched._workloads.gemm.packed import PACKED_DTYPES
from tcsched._workloads.records import Workload

_ACCUMULATORS = {"float16": ("float32", "float16"), "int8": ("int32",)}


def why_illegal(workload: Workload, gpu: Gpu | None = None) -> str | None:
    """Why `workload` may not run on the tensor cores of `gpu`, or of any GPU; None if it may."""
    if gpu is not None and gpu.capability < OLDEST_CAPABILITY:
        return f"{gpu.arch} is too old: tcsched needs sm_{OLDEST_CAPABILITY} (Turing) or later."
    return _check_operands(workload) or workload.check_legality()


def require_legal(workload: Workload, gpu: Gpu | None = None) -> None:
    if reason := why_illegal(workload, gpu):
        raise IllegalWorkload(f"{workload.op}: {reason}")


def _check_operands(workload: Workload) -> str | None:
    dtypes = workload.operand_dtypes
    if dtypes[0] != dtypes[1] or dtypes[0] not in _ACCUMULATORS:
        if all(map(is_integer, dtypes)):
            way_out = "Shift or requantize both operands to int8 yourself; in a model, the pass shifts uint8 exactly."
        elif dtypes[0] == "float16" and dtypes[1] in PACKED_DTYPES:
            way_out = "Widen the weights yourself, or give dense the key block, for packed weights with scales."
        else:
            way_out = (
                "If the loss is acceptable, cast both operands to float16 yourself, or a model with --cast float16."
            )
        return (
            f"{dtypes[0]} × {dtypes[1]} does not run on tensor cores: tcsched takes float16 × float16 and "
            f"int8 × int8 only, and never narrows a value unasked. {way_out}"
        )
    allowed = _ACCUMULATORS[dtypes[0]]
    if workload.accumulate not in allowed:
        return f"{dtypes[0]} operands accumulate in {' or '.join(allowed)}, not accumulate={workload.accumulate}."
    return None
