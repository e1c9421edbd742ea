"""The calls of dense, batch_matmul and conv2d: their dtypes, and their epilogues' tensors."""

from collections.abc import Mapping

from tcsched._base.dtypes import BITS
from tcsched._base.errors import Refused
from tcsched._cuda.tensors.frameworks import Framework
from tcsched._cuda.tensors.layout import Layout
from tcsched._tools.operators.plan import Family, LegalCall, Options, dtype_name, out_dtype_of
from tcsched._tools.operators.shapes import Reading, from_text_keys, stored_order
from tcsched._workloads.epilogue import BIAS, STEP_KINDS, Step, parse_epilogue
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.legality import require_legal

_OPERANDS = {
    kind.operand.argument: kind.operand for kind in STEP_KINDS.values() if kind.operand and kind.operand.argument
}


def _check_call(options: Options, layouts: Mapping[str, Layout], _: Framework) -> LegalCall:
    read, window, epilogue, accumulate = options.arguments
    for name in ("x", "w"):
        if layouts[name].dtype not in BITS:
            raise Refused(f"{name} is {layouts[name].dtype}: tcsched takes float16 × float16 and int8 × int8 only.")
    reading = read(layouts["x"], layouts["w"], *window)
    steps = _epilogue(epilogue, layouts)
    out_dtype = out_dtype_of(options, layouts)
    dtypes = {"dtype": layouts["x"].dtype, "weight_dtype": layouts["w"].dtype, "out": out_dtype}
    dtypes = {key: dtype_name(dtype) for key, dtype in {**dtypes, "accumulate": accumulate}.items() if dtype}
    workload = from_text_keys(reading.op, {**reading.keys, **dtypes, "epilogue": "+".join(map(str, steps))})
    assert isinstance(workload, GemmWorkload)
    require_legal(workload)
    names = ("x", "w", *(str(step.operand.argument) for step in steps if step.operand))
    for name, tensor in zip((*names[2:], "out"), (*workload.inputs[2:], workload.output), strict=True):
        if name in layouts:
            _check_tensor(name, layouts[name], tensor.dtype, reading, workload)
    zeros = dict(zip(("x", "w"), reading.zero_operands or (), strict=False))
    return LegalCall(workload, names, reading.out_shape, reading.out_order, zeros)


GEMM = Family(("x", "w", "bias", "residual", "scale", "out"), 2, _check_call)


def _epilogue(text: str | None, layouts: Mapping[str, Layout]) -> tuple[Step, ...]:
    if not isinstance(text, str | None):
        raise Refused(f"epilogue is a string, such as 'bias+relu', not {text!r}.")
    steps = parse_epilogue(text or "")
    if BIAS.argument in layouts and not any(step.operand is BIAS for step in steps):
        steps = (Step("bias"), *steps)
    for step in steps:
        if step.operand and step.operand.argument is None:
            raise Refused(f"a call has no argument for the tensors of {step}. Use tcsched.build for it.")
    taken = [step.operand.argument for step in steps if step.operand]
    for name in _OPERANDS:
        if taken.count(name) > 1:
            raise Refused(f"epilogue={text!r} takes {name} twice, and a call has one. Use tcsched.build for it.")
        if name in taken and name not in layouts:
            raise Refused(f"epilogue={text!r} needs the tensor {name}=.")
        if name in layouts and name not in taken:
            raise Refused(f"{name}= was given, but no step takes it. Say where it goes, as in epilogue='{name}+relu'.")
    return steps


def _check_tensor(name: str, layout: Layout, dtype: str, reading: Reading, workload: GemmWorkload) -> None:
    shape, order = reading.out_shape, reading.out_order
    if name in _OPERANDS and _OPERANDS[name].per_channel:
        # The workload counts axes in the order of memory, and may have merged the leading ones.
        shape, order = (shape[order[workload.channel_axis - len(workload.output_shape)]],), (0,)
    if (layout.dtype, layout.shape) != (dtype, shape):
        raise Refused(f"{name} is {layout}, and must be {dtype}{list(shape)} for {workload}.")
    wanted = "contiguous" if order == tuple(sorted(order)) else f"contiguous with its axes in the order {list(order)}"
    stored_order(name, layout, [order], wanted)
