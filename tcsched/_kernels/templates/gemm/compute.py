"""Compute definitions: the maths of each operator and of each epilogue step, as `te.compute` stages."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te, tirx

from tcsched._base.dtypes import is_integer
from tcsched._base.sizes import bind
from tcsched._kernels.templates.gemm.dequantize import dequantized
from tcsched._kernels.templates.gemm.device_steps import DEVICE_STEPS, saturated_int8
from tcsched._workloads.epilogue import Step
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.views import followed_dims
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload

WORKLOAD_ATTRIBUTE = "tcsched.workload"  # marks the GEMM's stage, with the workload's spec
EPILOGUE_ATTRIBUTE = "tcsched.epilogue"  # marks the stage after it, with the tensors that its steps take


def placeholders(workload: Workload) -> list[Any]:
    extents = {key: tirx.Var(key, "int32") for key in workload.dynamic}
    return [
        te.placeholder([bind(size, extents) for size in tensor.shape], tensor.dtype, tensor.name)
        for tensor in workload.inputs
    ]


def define(workload: Workload, tensors: Sequence[Any]) -> Any:
    """The result of the epilogue, given a tensor for each input. Kernels add a norm before it and a gate after it."""
    assert isinstance(workload, GemmWorkload) and not workload.norm
    x, weights, extras = workload.split_inputs(tensors)
    if isinstance(workload, Matmul):
        shape, term = _matmul(workload, x, weights)
    else:
        assert isinstance(workload, Conv)
        shape, term = _conv(workload, x, weights[0])
    gemm = te.compute(shape, term, name="gemm", attrs={WORKLOAD_ATTRIBUTE: str(workload)})

    def finish(*index: Any) -> Any:
        return _epilogue(workload, gemm, extras, index, TIR_STEPS).astype(_result_dtype(workload))

    return te.compute(shape, finish, name="out", attrs={EPILOGUE_ATTRIBUTE: [gemm, *extras]})


def device_epilogue(workload: GemmWorkload, stage: Any) -> Any:
    """The body of the last stage that `define` made, in the form that kernels compute."""
    gemm, *extras = stage.attrs[EPILOGUE_ATTRIBUTE]
    value = _epilogue(workload, gemm, extras, [axis.var for axis in stage.axis], {**TIR_STEPS, **DEVICE_STEPS})
    return saturated_int8(value) if workload.out == "int8" else value.astype(_result_dtype(workload))


def device_gate(workload: GemmWorkload, first: Any, second: Any) -> Any:
    """An output, from the epilogue's result in each half of the columns."""
    gate, up = (second, first) if workload.gate_last else (first, second)
    activation = {**TIR_STEPS, **DEVICE_STEPS}[workload.gate]
    return (activation(gate, None, Step(workload.gate)) * up).astype(workload.out)


def _result_dtype(workload: GemmWorkload) -> str:
    return "float32" if workload.gate else workload.out


def _matmul(matmul: Matmul, x: Any, weights: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
    w: Any = functools.partial(dequantized, matmul, weights) if isinstance(matmul, PackedDense) else weights[0]
    *batch, rows, depth = x.shape
    if matmul.transpose_a:
        rows, depth = depth, rows
    k = te.reduce_axis((0, depth), "k")

    def term(*index: Any) -> Any:
        *b, i, j = index
        left = x(*b, k, i) if matmul.transpose_a else x(*b, i, k)
        right = w(*b, j, k) if matmul.transpose_b else w(*b, k, j)
        return te.sum(left.astype(matmul.accumulate) * right.astype(matmul.accumulate), axis=k)

    return [*batch, rows, weights[0].shape[-2 if matmul.transpose_b else -1]], term


def _conv(conv: Conv, x: Any, w: Any) -> tuple[list[Any], Callable[..., Any]]:
    taps = [te.reduce_axis((0, size), f"tap_{letter}") for size, letter in zip(conv.kernel, conv.spatial, strict=True)]
    group_ci, group_co = conv.ci // conv.groups, conv.co // conv.groups
    c = te.reduce_axis((0, group_ci), "channel")
    extents = dict(zip(conv.layout.lower(), x.shape, strict=True))

    def term(*index: Any) -> Any:
        out = dict(zip(conv.layout, index, strict=True))
        pixel = {"N": out["N"], "C": out["C"] // group_co * group_ci + c}
        inside = []
        for dim, letter in enumerate(conv.spatial):
            shift = taps[dim] * conv.dilation[dim] - conv.pad[dim]
            if conv.transposed:
                inside.append(tirx.EQ((out[letter] - shift) % conv.stride[dim], 0))
                pixel[letter] = (out[letter] - shift) // conv.stride[dim]
            else:
                pixel[letter] = out[letter] * conv.stride[dim] + shift
            inside += [pixel[letter] >= 0, pixel[letter] < bind(conv.image_sizes[dim], extents)]
        weight = dict(zip(conv.spatial, taps, strict=True))
        weight.update({"I": pixel["C"], "O": out["C"] % group_co} if conv.transposed else {"I": c, "O": out["C"]})
        left = tirx.if_then_else(tirx.all(*inside), x(*map(pixel.get, conv.layout)), tirx.const(0, conv.dtype))
        right = w(*map(weight.get, conv.kernel_layout))
        return te.sum(left.astype(conv.accumulate) * right.astype(conv.accumulate), axis=[*taps, c])

    return [x.shape[0], *(bind(size, extents) for size in conv.output_shape[1:])], term


def _epilogue(
    workload: GemmWorkload,
    gemm: Any,
    extras: Sequence[Any],
    index: Sequence[Any],
    steps: Mapping[str, Callable[..., Any]],
) -> Any:
    tensor_values = (
        extra(*(0 if dim is None else index[dim] for dim in followed_dims(workload, spec)))
        for extra, spec in zip(extras, workload.epilogue_specs, strict=True)
    )
    value = gemm(*index) if is_integer(workload.accumulate) else gemm(*index).astype("float32")
    for step in workload.epilogue:
        if step.kind.gives is not None:  # a step that changes the domain computes in float32
            value = value.astype("float32")
        operand = step.read(tensor_values).astype(value.ty.dtype) if step.takes_tensor else None
        value = steps[step.name](value, operand, step)
    return value


def _scale(value: Any, factor: Any, step: Step) -> Any:
    # TVM's `*` would fold a factor of zero, and the GEMM would vanish with it.
    return tirx.Mul(value, tirx.const(step.args[0], "float32") if factor is None else factor)


def _quantized_residual(value: Any, residual: Any, step: Step) -> Any:
    scale, zero_point = (tirx.const(arg, "float32") for arg in step.args)
    return value + (residual - zero_point) * scale


def _requantize(value: Any, factor: Any, step: Step) -> Any:
    # Saturating first keeps the conversion defined, whatever the multiplier.
    zero = step.zero_point
    saturated = tirx.min(tirx.max(value * factor, -128.0 - zero), 127.0 - zero)
    return tirx.nearbyint(saturated).astype("int32") + zero


def _clamped(value: Any, low: float, high: float | None) -> Any:
    dtype = str(value.ty.dtype)
    if is_integer(dtype):
        value = tirx.max(value, int(low))
        return value if high is None else tirx.min(value, int(high))
    # Comparisons keep a NaN, as NumPy and PyTorch do; CUDA's max and min would hide it.
    floor = tirx.const(float(low), dtype)
    ceiling = None if high is None else tirx.const(high, dtype)
    return tirx.Select(value < floor, floor, value if high is None else tirx.Select(value > ceiling, ceiling, value))


def _sigmoid(value: Any) -> Any:
    return 1.0 / (1.0 + tirx.exp(-value))


# Each takes the running value, the element of the step's tensor or None, and the step.
TIR_STEPS: dict[str, Callable[[Any, Any, Step], Any]] = {
    "bias": lambda v, bias, _: v + bias,
    "residual": lambda v, residual, _: v + residual,
    "normalized_residual": lambda v, residual, _: v + residual,
    "multiply": lambda v, factor, _: v * factor,
    "quantized_residual": _quantized_residual,
    "relu": lambda v, *_: _clamped(v, 0, None),
    "gelu": lambda v, *_: 0.5 * v * (1.0 + tirx.erf(v * math.sqrt(0.5))),
    "gelu_tanh": lambda v, *_: 0.5 * v * (1.0 + tirx.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))),
    "silu": lambda v, *_: v * _sigmoid(v),
    "sigmoid": lambda v, *_: _sigmoid(v),
    "tanh": lambda v, *_: tirx.tanh(v),
    "clip": lambda v, _, step: _clamped(v, *step.args),
    "scale": _scale,
    "divide": lambda v, _, step: v / tirx.const(step.args[0], "float32"),
    "round": lambda v, *_: tirx.nearbyint(v),
    "dynamic_bias": lambda v, bias, _: v + bias,
    "dynamic_scale": _scale,
    "requantize": _requantize,
}
