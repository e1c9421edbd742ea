"""A workload as PyTorch calls: a step at a time, and by the library's fused call where it has one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.epilogue import Step
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul, rotary_of
from tcsched._workloads.gemm.norm import Norm
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload

Call = Callable[[], Any]
# The calls that a library has for an operator, by the steps that each computes too. It is given those steps' tensors.
_Calls = dict[tuple[str, ...], Callable[..., Any]]


def why_no_vendor(workload: Workload) -> str | None:
    """Why PyTorch has nothing that computes the same; None if it has."""
    if isinstance(workload, Attention):
        if workload.masked_fill:
            return "PyTorch's SDPA adds its mask, and replaces no scores"
        if workload.key_bounds:
            return "PyTorch's SDPA takes no lengths, and would read the whole cache"
        if workload.soft_cap:
            return "PyTorch's SDPA has no soft cap"
        return None if workload.out == workload.dtype else f"PyTorch would round the output to {workload.dtype}"
    if not isinstance(workload, GemmWorkload):
        return f"no PyTorch call is known for {workload.op}"
    if isinstance(workload, PackedDense):
        return "PyTorch has no float16 matmul of packed weights on a GPU"
    if rotary_of(workload):
        return "PyTorch has no call that adds a rotary embedding to a matmul"
    if isinstance(workload, Conv) and workload.accumulate == "float16":
        return "PyTorch has no convolution that accumulates in float16"
    if workload.dtype == "int8":
        if not isinstance(workload, Matmul) or workload.b is not None:
            return "PyTorch's only int8 matmul on a GPU is a 2-D one"
        if workload.m <= 16 or workload.n % 8 or workload.k % 8:
            return "PyTorch's int8 matmul needs m above 16, and n and k in multiples of 8"
    elif workload.out != workload.dtype and (
        isinstance(workload, Conv) or workload.accumulate == "float16" or workload.out == "int8"
    ):
        return f"PyTorch would round the accumulator to {workload.dtype}"
    if isinstance(workload, Conv) and workload.pad[: workload.rank] != workload.pad[workload.rank :]:
        return "PyTorch pads both sides alike"
    return None


def torch_call(workload: Workload, arrays: Sequence[np.ndarray], device: str, *, fused: bool = False) -> Call | None:
    """A call that computes the workload on copies of `arrays`. Layouts are converted before it, not in it.

    With `fused`, it starts with the library's call that computes the most steps, and is None if none computes any.
    """
    import torch

    tensors = [torch.tensor(array, device=device) for array in arrays]
    if isinstance(workload, Attention):
        return None if fused else _attention(workload, tensors)
    assert isinstance(workload, Conv | Matmul)
    x, w, *others = tensors
    norm_tensors, extras = others[: len(workload.norm_tensors)], others[len(workload.norm_tensors) :]
    calls = _conv(workload, x, w) if isinstance(workload, Conv) else _matmul(workload, x, w, norm_tensors)
    names = tuple(step.name for step in workload.epilogue) if fused else ()
    covered = max((steps for steps in calls if steps == names[: len(steps)]), key=len)
    if fused and not covered:
        return None
    taken = sum(step.takes_tensor for step in workload.epilogue[: len(covered)])
    trailing = (1,) * (len(workload.output_shape) - 1 - workload.channel_axis)
    left = (extra.reshape(-1, *trailing) if extra.ndim == 1 else extra for extra in extras[taken:])
    rest = [(step, step.read(left)) for step in workload.epilogue[len(covered) :]]
    out_dtype = getattr(torch, workload.out)

    def call() -> Any:
        value = calls[covered](*extras[:taken])
        for step, tensor in rest:
            value = TORCH_STEPS[step.name](value, tensor, step)
        if workload.gate:
            gate, up = value.chunk(2, -1)[:: -1 if workload.gate_last else 1]
            value = TORCH_STEPS[workload.gate](gate, None, Step(workload.gate)) * up
        return value.to(out_dtype)

    return call


def _matmul(matmul: Matmul, x: Any, w: Any, norm_tensors: Sequence[Any]) -> _Calls:
    import torch

    x, w = x.mT if matmul.transpose_a else x, w.mT if matmul.transpose_b else w
    if matmul.dtype == "int8":
        return {(): lambda: torch._int_mm(x, w)}
    wider = {"out_dtype": torch.float32} if matmul.out == "float32" else {}
    multiply, add = (torch.mm, torch.addmm) if matmul.b is None else (torch.bmm, torch.baddbmm)
    operand = _norm(matmul.norm, x, *norm_tensors) if matmul.norm else lambda: x
    calls: _Calls = {(): lambda: multiply(operand(), w, **wider)}
    calls["bias",] = calls["residual",] = lambda addend: add(addend, operand(), w, **wider)
    if matmul.b is None and not wider:
        calls["bias", "relu"] = lambda bias: torch._addmm_activation(bias, operand(), w)
        # cuBLASLt's gelu is the tanh form. It stands in for the exact one too, to the library's advantage.
        for gelu in ("gelu", "gelu_tanh"):
            calls["bias", gelu] = lambda bias: torch._addmm_activation(bias, operand(), w, use_gelu=True)
    return calls


def _norm(norm: Norm, x: Any, weight: Any, *bias: Any) -> Call:
    """By the library's one call, whose tensors have one dtype. It rounds once, to the library's advantage."""
    tensors = [each.to(x.dtype) for each in (weight.float() + norm.offset, *bias)]
    function = _functional().layer_norm if bias else _functional().rms_norm
    return lambda: function(x, x.shape[-1:], *tensors, eps=norm.epsilon).half()


def _conv(conv: Conv, x: Any, w: Any) -> _Calls:
    import torch

    def as_given(result: Any) -> Any:
        return result.movedim(1, conv.channel_axis)

    order = ("IO" if conv.transposed else "OI") + conv.spatial
    w = conv.window_of(w).permute([conv.kernel_layout.index(letter) for letter in order])
    w = w.movedim(1, -1).contiguous().movedim(-1, 1) if conv.channels_last else w.contiguous()
    x = x.movedim(conv.channel_axis, 1)
    window = {"stride": conv.stride, "padding": conv.pad[: conv.rank], "dilation": conv.dilation, "groups": conv.groups}
    if conv.transposed:
        window["output_padding"] = conv.output_pad
    function = getattr(_functional(), f"conv{'_transpose' if conv.transposed else ''}{conv.rank}d")
    calls: _Calls = {(): lambda: as_given(function(x, w, None, **window))}
    if conv.op == "conv2d":
        calls["bias", "relu"] = lambda bias: as_given(torch.cudnn_convolution_relu(x, w, bias, **window))
        calls["bias", "residual", "relu"] = lambda bias, residual: as_given(
            torch.cudnn_convolution_add_relu(x, w, residual.movedim(conv.channel_axis, 1), 1, bias, **window)
        )
    return calls


def _attention(attention: Attention, tensors: Sequence[Any]) -> Call:
    """SDPA reads the same views in place. What it cannot say by an argument is merged into its mask beforehand."""
    import torch

    views: Any = (operand.view(tensor) for operand, tensor in zip(attention.operands, tensors, strict=False))
    q, k, v = (view.expand(attention.b, *view.shape[1:]) for view in views)
    mask = tensors[3] if attention.mask else None
    first, end = attention.visible_keys(np.arange(attention.seq_q))
    # SDPA's own diagonal runs through the top left corner, and gives NaN unless the scale is positive.
    is_triangle = attention.causal and end[0] == 1 < attention.seq_kv and not first.any()
    is_causal = mask is None and is_triangle and attention.score_scale > 0
    if not is_causal and (first.any() or end[0] < attention.seq_kv):
        keys = np.arange(attention.seq_kv)
        seen = torch.tensor((first[:, None] <= keys) & (keys < end[:, None]), device=q.device)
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
    "quantized_residual": lambda value, residual, step: value.add_((residual.float() - step.args[1]) * step.args[0]),
    "normalized_residual": lambda value, residual, _: value + residual,
    "multiply": lambda value, factor, _: value.mul_(factor),
    "relu": lambda value, *_: value.relu_(),
    "gelu": lambda value, *_: _functional().gelu(value),
    "gelu_tanh": lambda value, *_: _functional().gelu(value, approximate="tanh"),
    "silu": lambda value, *_: _functional().silu(value, inplace=True),
    "sigmoid": lambda value, *_: value.sigmoid_(),
    "tanh": lambda value, *_: value.tanh_(),
    "clip": lambda value, _, step: value.clamp_(*(step.args if value.is_floating_point() else map(int, step.args))),
    "scale": lambda value, factor, step: value * (step.args[0] if factor is None else factor),
    "divide": lambda value, _, step: value.div_(step.args[0]),
    "round": lambda value, *_: value.round_(),
    "requantize": lambda value, factor, step: (value * factor).round_().add_(step.zero_point).clamp_(-128, 127),
}
