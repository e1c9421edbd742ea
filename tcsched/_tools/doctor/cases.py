"""The kernels that between them take each path through the hardware, for every template that a GPU has."""

import math
from collections.abc import Iterator

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.complete import complete_under
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.registry import templates_on
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.pixel_boxes import BY_TMA
from tcsched._workloads.spec import as_workload

# No extent is a multiple of a tile, and K is long enough for the pipeline to wrap around.
_DENSE = "dense:m=200,n=144,k=1104"
_PACKED = "dense:m=13,n=144,k=1104"
_CONV = "conv2d:n=2,h=13,w=11,ci=64,co=80,kernel=3x3,pad=1,kernel_layout=OHWI"
_GROUPED = "conv2d:n=1,h=13,w=11,ci=64,co=64,kernel=3x3,pad=1,groups=8"
_ATTENTION = "attention:b=2,heads=4,seq_q=150,seq_kv=200,head_dim=64"
_DECODING = "attention:b=1,heads=8,kv_heads=2,seq_q=1,seq_kv=700,head_dim=128,dynamic=seq_kv"
_WHOLE_K, _SPLIT_K = {"split_k": 1}, {"split_k": 3}

_CASES = (
    ("dense float16", f"{_DENSE},epilogue=bias+residual+relu", _WHOLE_K),
    ("dense int8", f"{_DENSE},dtype=int8,epilogue=bias+requantize", _WHOLE_K),
    # A tile's last block adds a few partial sums, and a second launch adds many.
    ("split-K", "dense:m=13,n=1040,k=1104,epilogue=bias+gelu", _SPLIT_K),
    ("split-K of large tiles", f"{_DENSE},epilogue=bias+gelu", {"block_m": 128, "block_n": 128, "split_k": 9}),
    ("float16 accumulator", f"{_DENSE},accumulate=float16", _WHOLE_K),
    ("transposed float16", "batch_matmul:b=3,m=136,n=72,k=200,transpose_a=1,transpose_b=0,out=float32", _WHOLE_K),
    ("transposed int8", f"{_DENSE},transpose_b=0,dtype=int8", _WHOLE_K),
    ("unaligned rows", "dense:m=67,n=35,k=131", _WHOLE_K),
    ("run-time extents", "dense:m=70,n=72,k=136,dynamic=m", _WHOLE_K),
    ("run-time pitches and split-K", f"{_DENSE},dynamic=m+n+k", _SPLIT_K),
    ("int4 weights", f"{_PACKED},weight_dtype=uint4,block=32,zero_point=8,epilogue=bias,dynamic=m", _SPLIT_K),
    ("int4 zero points", f"{_DENSE},weight_dtype=int4,block=128,zero_point=packed,offset=1", _WHOLE_K),
    ("int8 weights", f"{_PACKED},weight_dtype=int8,block=1104,scale_dtype=float32", _WHOLE_K),
    ("conv float16", f"{_CONV},epilogue=bias+silu", _WHOLE_K),
    ("conv int8", f"{_CONV},stride=2,dtype=int8", _WHOLE_K),
    ("conv channels first", "conv2d:n=2,h=13,w=11,ci=24,co=40,kernel=3x3,pad=1,layout=NCHW", _WHOLE_K),
    ("grouped conv float16", _GROUPED, _WHOLE_K),
    ("grouped conv int8", f"{_GROUPED},dtype=int8", _WHOLE_K),
    ("attention causal", f"{_ATTENTION},causal=1", _WHOLE_K),
    ("attention masked", f"{_ATTENTION},mask=bool,mask_axes=bk,layout=BSHD", _WHOLE_K),
    ("attention padded", "attention:b=4,heads=1,seq_q=20,seq_kv=600,head_dim=64,mask=float16,mask_axes=bk", _WHOLE_K),
    (
        "attention with a window",
        "attention:b=1,heads=6,kv_heads=2,seq_q=99,seq_kv=400,head_dim=256,causal=bottom_right,window=150,soft_cap=30",
        _WHOLE_K,
    ),
    # There are more tiles than a B200 has SMs, and whole numbers give scores that keep raising the maximum.
    (
        "attention of many tiles",
        "attention:b=41,heads=4,seq_q=8,seq_kv=330,head_dim=24,scale=8,layout=BSHD,pitch=288,offset=0x96x192",
        {"block_m": 128, "block_n": 64, "split_k": 1},
    ),
    ("attention split-K", _DECODING, _SPLIT_K),
    ("attention split-K in many parts", _DECODING, {"split_k": 11}),
    ("attention over a cache", f"{_ATTENTION},causal=bottom_right,lengths=1,starts=1", _WHOLE_K),
    (
        "attention over a cache, split-K",
        "attention:b=3,heads=8,kv_heads=2,seq_q=1,seq_kv=700,head_dim=128,lengths=1",
        {"block_n": 32, "split_k": 11},
    ),
)
# For the templates that have these knobs. The last cluster's second tile is wholly past the edge.
_ODD_TILES, _CLUSTER = "m=600,n=400,k=1104", {"block_m": 128, "cluster_m": 2}
_STRIDED_CONV = "conv2d:n=3,h=14,w=22,ci=128,co=80,kernel=3x3,stride=2,pad=1,kernel_layout=OHWI"
_BY_TMA = {"window_copy": BY_TMA, "split_k": 1}
_CASES_OF_KNOBS = (
    ("cluster float16", f"dense:{_ODD_TILES},epilogue=bias+residual", _CLUSTER),
    ("cluster transposed", f"dense:{_ODD_TILES},transpose_b=0", _CLUSTER),
    ("cluster int8", f"dense:{_ODD_TILES},dtype=int8", _CLUSTER),
    ("conv by TMA float16", f"{_CONV},epilogue=bias+residual+gelu", _BY_TMA),
    ("conv by TMA int8", f"{_STRIDED_CONV},dtype=int8,epilogue=bias+requantize,dynamic=n", _BY_TMA),
    ("conv by TMA with split-K", _STRIDED_CONV, {**_BY_TMA, "split_k": 4}),
    ("conv by TMA in a cluster", _CONV, {**_BY_TMA, **_CLUSTER}),
)


def kernel_cases(gpu: Gpu) -> list[tuple[str, str, Config]]:
    """Each one's name, spec and config. Those of one template stand together."""
    cases = [*_on_each_template(gpu), *_each_knob_value(gpu)]
    return sorted(cases, key=lambda case: case[2]["template"])


def _on_each_template(gpu: Gpu) -> Iterator[tuple[str, str, Config]]:
    for name, spec, knobs in _CASES:
        workload = as_workload(spec)
        for template in templates_on(workload, gpu):
            given = {key: value for key, value in knobs.items() if key in template.keys}
            if isinstance(template, GemmTemplate) and template.widens_first(workload):
                given |= _WHOLE_K
            yield f"{template.name} {name}", spec, complete_under(template, workload, gpu, given)
    for name, spec, knobs in _CASES_OF_KNOBS:
        workload = as_workload(spec)
        for template in templates_on(workload, gpu):
            if knobs.keys() <= {*template.keys}:
                yield f"{template.name} {name}", spec, complete_under(template, workload, gpu, knobs)


def _each_knob_value(gpu: Gpu) -> Iterator[tuple[str, str, Config]]:
    """Few configs that use every arrangement of warps, each with its largest tile and most stages.

    There are more tiles than SMs, so the blocks of a persistent grid take several.
    """
    spec = f"dense:m={128 * gpu.sms - 8},n=264,k=72"
    workload = as_workload(spec)
    for template in templates_on(workload, gpu):
        sizes = [key for key in template.keys if key.startswith("block_") or key == "stages"]
        others = [key for key in template.keys if key not in (*sizes, "split_k")]
        configs = list(template.configs(workload, gpu, shipped_space(template.name).values[workload.dtype]))
        configs.sort(key=lambda config: -math.prod(config[key] for key in sizes))
        unused = {(key, config[key]) for config in configs for key in others}
        number = 0
        while unused:
            config = max(configs, key=lambda config: len(unused & config.items()))
            unused -= config.items()
            number += 1
            yield f"{template.name} large tile {number}", spec, config
