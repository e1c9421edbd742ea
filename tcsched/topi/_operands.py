"""Reading a user's tensors and options as a workload."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from tcsched._base.dtypes import canonical_dtype
from tcsched._base.errors import IllegalWorkload, Refused
from tcsched._kernels.templates.gemm.compute import define
from tcsched._workloads.epilogue import Step, parse_epilogue
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.legality import require_legal
from tcsched._workloads.spec import from_keys

# A config is chosen for these values of an extent that is a variable. The kernel serves any value.
_TYPICAL_BATCH, _TYPICAL_SIDE = 8, 1024
# Each converts exactly to the running value, which is float32 or int32.
_BIAS_DTYPES = {"float16": ("float16", "float32"), "int8": ("int8", "int16", "int32")}


def matmul_of(op: str, data: Any, weight: Any, transpose_a: bool, transpose_b: bool) -> GemmWorkload:
    batch = "" if op == "dense" else "b"
    extents = _named_shape(op, "data", data, batch + ("km" if transpose_a else "mk"))
    for key, extent in _named_shape(op, "weight", weight, batch + ("nk" if transpose_b else "kn")).items():
        if not _same(extents.setdefault(key, extent), extent):
            raise Refused(f"{op}: data has {key}={extents[key]}, and weight has {key}={extent}.")
    typical = {key: _TYPICAL_BATCH if key == "b" else _TYPICAL_SIDE for key in extents}
    keys = {**_extent_keys(op, extents, typical), "transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return _workload(op, keys, data, weight)


def conv_of(
    op: str, data: Any, weight: Any, layout: str, kernel_layout: str | None, window: Mapping[str, Any]
) -> GemmWorkload:
    # The smallest conv of this kind checks the layouts and fills in their defaults.
    layouts = {"layout": layout, "kernel_layout": kernel_layout or ""}
    ones = dict.fromkeys(("n", "ci", "co", "kernel", *"dhw"[-int(op[len("conv")]) :]), "1")
    kind = from_keys(op, {**ones, **{key: str(value) for key, value in layouts.items()}})
    assert isinstance(kind, Conv)

    image = _named_shape(op, "data", data, kind.layout)
    taps = _extent_keys(op, _named_shape(op, "weight", weight, kind.kernel_layout), {})
    keys = _extent_keys(op, {"ci" if key == "C" else key.lower(): image[key] for key in image}, {"n": _TYPICAL_BATCH})
    keys.update(layouts, **window, kernel=[taps[letter] for letter in kind.spatial])
    groups = window["groups"] if isinstance(window["groups"], int) and window["groups"] > 0 else 1
    keys["co"] = taps["O"] * (groups if kind.transposed else 1)
    conv = _workload(op, keys, data, weight)
    if conv.operand_shapes[1] != tuple(taps.values()):
        raise Refused(
            f"{op}: data has {keys['ci']} channels and groups={groups}, so the {kind.kernel_layout} weight "
            f"must be {list(conv.operand_shapes[1])}, not {list(taps.values())}."
        )
    return conv


def _named_shape(op: str, role: str, tensor: Any, letters: str) -> dict[str, Any]:
    if not isinstance(tensor, te.Tensor):
        raise Refused(f"{op}: {role} must be a te.Tensor, such as te.placeholder gives, not {type(tensor).__name__}.")
    if len(tensor.shape) != len(letters):
        raise Refused(f"{op}: {role} must have the axes [{', '.join(letters)}], and its shape is {tensor.shape}.")
    return dict(zip(letters, tensor.shape, strict=True))


def _same(a: Any, b: Any) -> bool:
    return a.value == b.value if isinstance(a, tirx.IntImm) and isinstance(b, tirx.IntImm) else a.same_as(b)


def _extent_keys(op: str, extents: Mapping[str, Any], typical: Mapping[str, int]) -> dict[str, Any]:
    """A spec's keys for these extents. Those that have a typical value may be variables."""
    keys: dict[str, Any] = {}
    for key, extent in extents.items():
        if not isinstance(extent, tirx.IntImm | tirx.Var if key in typical else tirx.IntImm):
            allowed = "a number or one variable" if key in typical else "a number"
            raise Refused(f"{op}: the extent {key} must be {allowed}, not {extent}.")
        keys[key] = typical[key] if isinstance(extent, tirx.Var) else extent.value
    if dynamic := [key for key, extent in extents.items() if isinstance(extent, tirx.Var)]:
        keys["dynamic"] = "+".join(dynamic)
    return keys


def _workload(op: str, keys: Mapping[str, Any], data: Any, weight: Any) -> GemmWorkload:
    def text(value: Any) -> str:
        return "x".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)

    dtypes = {"dtype": data.dtype, "weight_dtype": weight.dtype}
    workload = from_keys(op, {**{key: text(keys[key]) for key in keys}, **{key: str(dtypes[key]) for key in dtypes}})
    assert isinstance(workload, GemmWorkload)
    return workload


def defined(
    workload: GemmWorkload, data: Any, weight: Any, bias: Any, out_dtype: str | None, activation: str | None
) -> Any:
    steps = (*([] if bias is None else [Step("bias")]), *_activation_steps(workload.op, activation))
    workload = replace(workload, epilogue=steps, out=canonical_dtype(str(out_dtype)) if out_dtype else workload.out)
    require_legal(workload)
    if bias is None:
        return define(workload, [data, weight])
    (length,) = _named_shape(workload.op, "bias", bias, "c").values()
    if str(bias.dtype) not in _BIAS_DTYPES[workload.dtype]:
        allowed = " or ".join(_BIAS_DTYPES[workload.dtype])
        raise IllegalWorkload(f"{workload.op}: a bias for {workload.dtype} operands is {allowed}, not {bias.dtype}.")
    output = define(workload, [data, weight, bias])
    if not _same(length, channels := output.shape[workload.channel_axis]):
        raise Refused(f"{workload.op}: the output has {channels} channels, and bias has {length} values.")
    return output


def _activation_steps(op: str, activation: str | None) -> Sequence[Step]:
    if not isinstance(activation, str | None):
        raise Refused(f'{op}: activation is a name, such as "relu", not {activation!r}.')
    steps = parse_epilogue(activation or "")
    for step in steps:
        if step.takes_tensor:
            raise Refused(f"{op}: {step} needs a tensor, so it is no activation. Write it as a stage after the result.")
    return steps
