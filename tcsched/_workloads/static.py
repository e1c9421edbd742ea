"""The workload that a static model has, where a dynamic one has run-time extents."""

from dataclasses import replace

from tcsched._workloads.attention.operands import HEADS_FIRST
from tcsched._workloads.attention.workload import MASK_AXES, TOP_LEFT, Attention
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload


def as_in_static_model(workload: Workload) -> Workload:
    """At its typical extents. An axis of size 1 has no stride, so a static model's spec says nothing of it."""
    static = workload.at()
    if isinstance(static, Matmul) and static.b == 1:
        return replace(static, b=None)
    if not isinstance(static, Attention):
        return static
    sizes = dict(zip(MASK_AXES, (static.b, static.heads, static.seq_q, static.seq_kv), strict=True))
    tensors = (*static.operands, static.result)
    has_one_diagonal = static.seq_q == static.seq_kv and not static.lengths
    return replace(
        static,
        causal=TOP_LEFT if static.causal and has_one_diagonal else static.causal,
        mask_axes="".join(axis for axis in static.mask_axes if sizes[axis] > 1 or not static.mask),
        layout=tuple(HEADS_FIRST if each.length == 1 and not each.pitch else each.layout for each in tensors),
        broadcast=static.broadcast if static.b > 1 else (),
    )


def static_spellings(workload: Workload) -> list[Workload]:
    """All that a static model may have. An importer drops a diagonal or a window that hides no key at those sizes."""
    static = as_in_static_model(workload)
    spellings = [workload.at(), static]
    if isinstance(static, Attention) and static.is_banded and not static.key_bounds:
        simpler = static, replace(static, window=0), replace(static, window=0, causal="")
        alike = [each for each in simpler if _band_in_scores(each) == _band_in_scores(static)]
        spellings += alike
        if not static.mask and static.nan_rows == "nan":  # where no mask is left, it has a plain softmax
            spellings += [replace(each, empty_rows="nan") for each in alike]
    return list(dict.fromkeys(spellings))


def _band_in_scores(attention: Attention) -> tuple[int, int]:
    low, high = attention.band
    return max(low, 1 - attention.seq_q), min(high, attention.seq_kv)
