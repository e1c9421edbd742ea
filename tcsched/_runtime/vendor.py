"""The same workload on cuBLAS, cuDNN or SDPA, through PyTorch, timed by the method that times our kernels.

PyTorch gets the layout that the workload has, accumulates in float32 as we do, and picks its fastest algorithm. What it
cannot fuse runs as further kernels, so the time of the bare GEMM is given as well.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tcsched._errors import Failed
from tcsched._runtime.check import large_inputs
from tcsched._runtime.gpu import Device, open_device
from tcsched._runtime.timing import Call, Timing, time_calls
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.epilogue import BIAS, Step
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload


@dataclass(frozen=True)
class VendorTiming:
    library: str  # "cuBLAS", "cuDNN" or "SDPA"
    torch_version: str
    timing: Timing  # with the epilogue
    gemm_timing: Timing  # without it


def why_no_vendor(workload: Workload) -> str | None:
    """Why PyTorch has nothing that computes the same; None if it has."""
    if isinstance(workload, Attention):
        return None if workload.out == workload.dtype else f"PyTorch would round the output to {workload.dtype}"
    if not isinstance(workload, GemmWorkload):
        return f"no PyTorch call is known for {workload.op}"
    if workload.accumulate == "float16":
        return "PyTorch has no call that accumulates in float16"
    if workload.dtype == "int8":
        if not isinstance(workload, Matmul) or workload.b is not None:
            return "PyTorch's only int8 matmul on a GPU is a 2-D one"
        if workload.m <= 16 or workload.n % 8 or workload.k % 8:
            return "PyTorch's int8 matmul needs m above 16, and n and k in multiples of 8"
    elif workload.out != workload.dtype:
        return f"PyTorch would round the accumulator to {workload.dtype}"
    if isinstance(workload, Conv) and workload.pad[: workload.rank] != workload.pad[workload.rank :]:
        return "PyTorch pads both sides alike"
    return None


def why_no_torch() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def time_vendor(workload: Workload, *, budget_seconds: float = 0.05) -> VendorTiming | None:
    """None if `why_no_vendor` or `why_no_torch` has a reason. Raises Failed if PyTorch fails."""
    workload = workload.at()
    if why_no_vendor(workload) or why_no_torch():
        return None
    import torch

    device = open_device()
    arrays = large_inputs(workload, exact=False)

    def timed(variant: Workload) -> Timing:
        def call_on_copy(_: int) -> Call:
            return torch_call(variant, arrays[: len(variant.inputs)], "cuda")

        return time_calls(device, call_on_copy, budget_seconds=budget_seconds, capture=_captured)

    try:
        with _fair_settings(), torch.no_grad(), torch.cuda.stream(torch.cuda.ExternalStream(device.stream)):
            timing = bare = timed(workload)
            if isinstance(workload, GemmWorkload) and workload.epilogue:
                bare = timed(replace(workload, epilogue=(), out=""))
    except RuntimeError as error:  # the base of PyTorch's errors, out of memory among them
        raise Failed(f"PyTorch could not run {workload}: {str(error).strip().splitlines()[0]}") from error
    finally:
        torch.cuda.empty_cache()
    library = "SDPA" if isinstance(workload, Attention) else "cuDNN" if isinstance(workload, Conv) else "cuBLAS"
    return VendorTiming(library, str(torch.__version__), timing, bare)


def torch_call(workload: Workload, arrays: Sequence[np.ndarray], device: str) -> Callable[[], Any]:
    """A call that computes the workload in PyTorch, on copies of `arrays`. Layouts are converted before, not in it."""
    import torch

    if isinstance(workload, Attention):
        return _attention(workload, [torch.tensor(array, device=device) for array in arrays])
    assert isinstance(workload, GemmWorkload)
    x, w, *extras = (torch.tensor(array, device=device) for array in arrays)
    steps = list(workload.epilogue)
    starts_with_bias = bool(steps) and steps[0].operand is BIAS
    fuses_bias = starts_with_bias and workload.dtype == "float16" and workload.op != "batch_matmul"
    bias = extras.pop(0) if fuses_bias else None
    gemm = _conv(workload, x, w, bias) if isinstance(workload, Conv) else _matmul(workload, x, w, bias)
    trailing = (1,) * (len(workload.output_shape) - 1 - workload.channel_axis)
    tensors = (extra.reshape(-1, *trailing) if extra.ndim == 1 else extra for extra in extras)
    rest = [(step, step.read(tensors)) for step in steps[fuses_bias:]]
    out_dtype = getattr(torch, workload.out)

    def call() -> Any:
        value = gemm()
        for step, tensor in rest:
            value = TORCH_STEPS[step.name](value, tensor, step)
        return value.to(out_dtype)

    return call


def _matmul(matmul: Workload, x: Any, w: Any, bias: Any) -> Callable[[], Any]:
    import torch

    assert isinstance(matmul, Matmul)
    x, w = x.mT if matmul.transpose_a else x, w.mT if matmul.transpose_b else w
    if matmul.dtype == "int8":
        return functools.partial(torch._int_mm, x, w)
    return functools.partial(torch.matmul, x, w) if bias is None else functools.partial(torch.addmm, bias, x, w)


def _conv(conv: Conv, x: Any, w: Any, bias: Any) -> Callable[[], Any]:
    w = conv.window_of(w).permute(
        [conv.kernel_layout.index(letter) for letter in ("IO" if conv.transposed else "OI") + conv.spatial]
    )
    w = w.movedim(1, -1).contiguous().movedim(-1, 1) if conv.channels_last else w.contiguous()
    x = x.movedim(conv.channel_axis, 1)
    window = {"stride": conv.stride, "padding": conv.pad[: conv.rank], "dilation": conv.dilation, "groups": conv.groups}
    if conv.transposed:
        window["output_padding"] = conv.output_pad
    function = getattr(_functional(), f"conv{'_transpose' if conv.transposed else ''}{conv.rank}d")
    return lambda: function(x, w, bias, **window).movedim(1, conv.channel_axis)


def _attention(attention: Attention, tensors: Sequence[Any]) -> Callable[[], Any]:
    """SDPA reads the same views in place. What it cannot say by an argument is merged into its mask beforehand."""
    import torch

    views: Any = (operand.view(tensor) for operand, tensor in zip(attention.operands, tensors, strict=False))
    q, k, v = (view.expand(attention.b, *view.shape[1:]) for view in views)
    mask = tensors[3] if attention.mask else None
    visible = attention.visible_keys(np.arange(attention.seq_q))
    # SDPA's own diagonal runs through the top left corner, and gives NaN unless the scale is positive.
    is_causal = mask is None and visible[0] == 1 < attention.seq_kv and attention.score_scale > 0
    if not is_causal and visible[0] < attention.seq_kv:
        seen = torch.arange(attention.seq_kv, device=q.device) < torch.tensor(visible[:, None], device=q.device)
        mask = seen if mask is None else mask.where(seen, -torch.inf if attention.adds_mask else False)
    options = {"is_causal": bool(is_causal), "scale": attention.scale, "enable_gqa": attention.group > 1}
    sdpa = functools.partial(_functional().scaled_dot_product_attention, q, k, v, mask, **options)
    return lambda: attention.result.view(sdpa())  # exchanging two axes is its own inverse


def _functional() -> Any:
    from torch.nn import functional

    return functional


# Each takes the running value, which it may overwrite, the step's tensor or None, and the step.
TORCH_STEPS: dict[str, Callable[[Any, Any, Step], Any]] = {
    "bias": lambda value, bias, _: value.add_(bias),
    "dynamic_bias": lambda value, bias, _: value.add_(bias),
    "dynamic_scale": lambda value, factor, _: value * factor,
    "residual": lambda value, residual, _: value.add_(residual),
    "relu": lambda value, *_: value.relu_(),
    "gelu": lambda value, *_: _functional().gelu(value),
    "gelu_tanh": lambda value, *_: _functional().gelu(value, approximate="tanh"),
    "silu": lambda value, *_: _functional().silu(value, inplace=True),
    "sigmoid": lambda value, *_: value.sigmoid_(),
    "tanh": lambda value, *_: value.tanh_(),
    "clip": lambda value, _, step: value.clamp_(*(step.args if value.is_floating_point() else map(int, step.args))),
    "scale": lambda value, factor, step: value * (step.args[0] if factor is None else factor),
    "requantize": lambda value, factor, step: (value * factor).round_().add_(step.zero_point).clamp_(-128, 127),
}


@contextlib.contextmanager
def _fair_settings() -> Iterator[None]:
    import torch

    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, matmul.allow_fp16_reduced_precision_reduction
    cudnn.benchmark, matmul.allow_fp16_reduced_precision_reduction = True, False
    try:
        yield
    finally:
        cudnn.benchmark, matmul.allow_fp16_reduced_precision_reduction = before


@contextlib.contextmanager
def _captured(device: Device, calls: Sequence[Call]) -> Iterator[Call]:
    """PyTorch must do the capture itself, so that its allocator knows of it."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(device.stream)):
        results = [call() for call in calls]  # held, so that each call writes an output of its own
    yield graph.replay
    del results
