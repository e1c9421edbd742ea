"""Whether a quantized model's int8 pays: its estimate beside that of the same layers in float16."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tcsched._base.errors import Refused
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.epilogue.steps import ACTIVATION_OPERATORS
from tcsched._compiler.estimate import call_seconds, overlapped_launches, saved_by_overlap, workload_of
from tcsched._compiler.graph.exprs import with_axes
from tcsched._compiler.partition.attention_quantized import QUANTIZED
from tcsched._compiler.partition.match import Match
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._runtime.model.manifest import Call, Manifest
from tcsched._runtime.model.usage import launches_of, typical_sizes
from tcsched._search.strategy.choice import choose
from tcsched._workloads.epilogue import GATES, Step
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload

_QUANTIZING = {"quantize", "dequantize", "round"}
_IN_AN_EPILOGUE = {*ACTIVATION_OPERATORS, "nn.pad"}
_OF_ATTENTION = {"nn.softmax", "matmul"}


def int8_report(compilation: Compilation) -> dict[str, Any] | None:
    """None unless the model multiplies int8 on tensor cores. The times are at the typical sizes."""
    manifest, gpu = compilation.manifest, compilation.gpu
    if manifest is None or not any(workload.dtype == "int8" for workload in compilation.kernels):
        return None
    sizes = typical_sizes(manifest)
    calls = [call for call in manifest.calls if launches_of(manifest, call, sizes)]
    seconds = sum(call_seconds(manifest, call, sizes, gpu) for call in calls)
    quantized = sum(site.declined == QUANTIZED for site in compilation.emitted)
    unfused = [site.if_fused for site in compilation.emitted if site.if_fused]
    return {
        "seconds": seconds - saved_by_overlap(manifest, gpu, overlapped_launches(manifest, calls, sizes)),
        "float16_seconds": _float16_seconds(compilation, manifest, calls, unfused),
        "quantized_attentions": quantized,
        "float32_attentions": len(unfused) - quantized,
        "is_dynamic": any(map(_finds_a_range, calls)),
    }


def _float16_seconds(
    compilation: Compilation, manifest: Manifest, calls: list[Call], unfused: list[Match[Workload]]
) -> float | None:
    """With each GEMM in float16, each attention fused, and no launch that only quantization needs."""
    gpu, sizes = compilation.gpu, typical_sizes(manifest)
    if not (unfused or any(map(_only_quantizes, calls))):
        return None  # it has the launches of a float16 model, with faster GEMMs
    own_sizes = {own: sizes[shown] for own, shown in compilation.axes.items() if shown in sizes}
    workloads = [workload_of(manifest, call, sizes) for call in calls if not call.schedule]
    others = [call for call in calls if call.schedule and not _only_quantizes(call)]
    if unfused:
        workloads = [workload for workload in workloads if workload.op != "batch_matmul"]
        others = [call for call in others if _OF_ATTENTION.isdisjoint(call.operators)]
    seconds_of = functools.cache(lambda each: estimate_seconds(each, gpu, choose(each, gpu, compilation.log).config))
    try:
        workloads += [_at_sizes(match, own_sizes) for match in unfused]
        kernels = [seconds_of(_in_float16(workload)) for workload in workloads]
    except Refused:  # such as a size of 0, or a shape that only int8 has a kernel for
        return None
    overlap = saved_by_overlap(manifest, gpu, len(kernels) + overlapped_launches(manifest, others, sizes))
    return float(sum(kernels) + sum(call_seconds(manifest, call, sizes, gpu) for call in others) - overlap)


def _at_sizes(match: Match[Workload], sizes: Mapping[str, int]) -> Workload:
    extents = {key: with_axes(dim, sizes) for key, dim in match.extents.items()}
    return match.workload.resized(**{key: size for key, size in extents.items() if isinstance(size, int)})


def _in_float16(workload: Workload) -> Workload:
    if not isinstance(workload, GemmWorkload):
        return replace(workload, out="")
    if workload.dtype != "int8":
        return workload
    steps = (Step("bias"), *(step for step in workload.epilogue if step.name in (*GATES, "residual")))
    return replace(workload, dtype="float16", weight_dtype="", accumulate="", out="", epilogue=steps)


def _finds_a_range(call: Call) -> bool:
    return {"min", "max"} <= set(call.operators)


def _only_quantizes(call: Call) -> bool:
    """Whether a float16 model would do without this launch, or do the rest of its work in an epilogue."""
    operators = set(call.operators)
    layers = {name for name in operators if name.startswith(("nn.", "image.")) or name in ("mean", "matmul")}
    has_rounding = not _QUANTIZING.isdisjoint(operators) or _finds_a_range(call) or operators == {"permute_dims"}
    return has_rounding and layers <= _IN_AN_EPILOGUE
