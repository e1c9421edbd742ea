"""Relay's strategies, wrapped: ours is added where it is legal, and those that narrow float32 are taken out."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import relay, te, topi
from tvm.relay.backend import te_compiler
from tvm.relay.op.strategy.generic import wrap_compute_conv2d, wrap_topi_schedule

from tcsched._base.errors import Refused
from tcsched._base.sizes import Symbolic, bind
from tcsched._workloads.legality import require_legal
from tcsched._workloads.records import Workload
from tcsched.relay._linking import kernel_call
from tcsched.relay._operators import OPERATORS, workload_of
from tcsched.relay._settings import Settings, logger

# We have no kernel for this one, but its stock tensor-core schedule narrows too.
_WINOGRAD = "nn.contrib_conv2d_winograd_without_weight_transform"
_WIDER_THAN_FLOAT16 = ("float32", "float64", "bfloat16")
IMPLEMENTATION_SUFFIX = ".tcsched"

_active: list[Settings] = []


def active_settings() -> Settings | None:
    return _active[-1] if _active else None


@contextlib.contextmanager
def wrapping_strategies(settings: Settings) -> Iterator[None]:
    adapter = _Adapter(settings)
    with contextlib.ExitStack() as changes:
        _active.append(settings)
        changes.callback(_active.pop)
        for name in (*OPERATORS, _WINOGRAD):
            op = relay.op.get(name)
            strategy = tvm.target.get_native_generic_func(f"tcsched.{name}")
            strategy.set_default(functools.partial(adapter.strategy, name, op.get_attr("FTVMStrategy")), True)
            changes.enter_context(_replacing(op, "FTVMStrategy", strategy))
            if name in OPERATORS and settings.replaces_stock:
                legalize = functools.partial(adapter.legalize, name, op.get_attr("FTVMLegalize"))
                changes.enter_context(_replacing(op, "FTVMLegalize", legalize))
        yield


@contextlib.contextmanager
def _replacing(op: Any, key: str, value: Any) -> Iterator[None]:
    def put(new: Any) -> None:
        op.reset_attr(key)
        op.set_attr(key, new)
        te_compiler.get().clear()  # it remembers what the old strategy chose

    stock = op.get_attr(key)
    put(value)
    try:
        yield
    finally:
        put(stock)


class _Adapter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._said: set[str] = set()

    def legalize(self, op: str, stock: Any, attrs: Any, inputs: Any, types: Any) -> Any:
        """TVM pads shapes to suit its own schedules. Ours need no padding, and it would hide them from the log."""
        target = tvm.target.Target.current(allow_none=True)
        ours = target is not None and self._offer(op, attrs, types[:2], types[2], target)
        return None if ours else stock(attrs, inputs, types)

    def strategy(self, op: str, stock: Any, attrs: Any, inputs: Any, out_type: Any, target: Any) -> Any:
        offer = self._offer(op, attrs, inputs, out_type, target) if op in OPERATORS else None
        if offer is None:
            return self._without_narrowing(op, stock(attrs, inputs, out_type, target), inputs, target)
        try:
            strategy = stock(attrs, inputs, out_type, target)
        except (AssertionError, RuntimeError):  # how TVM says that it has nothing for a layout
            strategy = relay.op.OpStrategy()
        if self._settings.replaces_stock:  # else any AutoTVM record would win, whatever the priorities
            strategy = _filtered(strategy, lambda other: other.plevel > self._settings.plevel)
        workload, gpu = offer
        compute = functools.partial(_compute, workload, gpu)
        name = workload.op + IMPLEMENTATION_SUFFIX
        strategy.add_implementation(compute, _schedule, name=name, plevel=self._settings.plevel)
        return strategy

    def _offer(self, op: str, attrs: Any, operands: Any, out_type: Any, target: Any) -> tuple[Workload, str] | None:
        if not self._settings.handles(target):
            return None
        try:
            workload = workload_of(op, attrs, operands, out_type)
            require_legal(workload)
            return workload, self._settings.gpu_for(target)
        except Refused as reason:
            self._say_once(logger.info, f"{_described(op, operands)} is left to TVM. {reason}")
            return None

    def _without_narrowing(self, op: str, strategy: Any, inputs: Sequence[Any], target: Any) -> Any:
        if target.kind.name != "cuda" or not any(tensor.dtype in _WIDER_THAN_FLOAT16 for tensor in inputs):
            return strategy
        narrowing = [name for name in _names(strategy) if "tensorcore" in name]
        if not narrowing:
            return strategy
        call = _described(op, inputs)
        message = f"tcsched removed the schedules that would multiply {call} in float16: {', '.join(narrowing)}."
        self._say_once(logger.warning, message)
        kept = _filtered(strategy, lambda other: other.name not in narrowing)
        if op == _WINOGRAD:  # TVM offers it the one schedule or the other, never both
            kept.add_implementation(
                wrap_compute_conv2d(topi.cuda.conv2d_nhwc_winograd_direct_without_weight_transform),
                wrap_topi_schedule(topi.cuda.schedule_conv2d_nhwc_winograd_direct_without_weight_transform),
                name="conv2d_nhwc_winograd_direct_without_weight_transform.cuda",
            )
        return kept

    def _say_once(self, log: Callable[[str], None], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log(message)


def _described(op: str, operands: Sequence[Any]) -> str:
    return f"{op}({', '.join(f'{operand.dtype}{list(operand.shape)}' for operand in operands)})"


def _names(strategy: Any) -> list[str]:
    return [str(one.name) for group in strategy.specializations for one in group.implementations]


def _filtered(strategy: Any, keep: Callable[[Any], bool]) -> Any:
    kept = relay.op.OpStrategy()
    for group in strategy.specializations:
        with group.condition or contextlib.nullcontext():
            for one in filter(keep, group.implementations):
                kept.add_implementation(one.compute, one.schedule, name=one.name, plevel=one.plevel)
    return kept


def _compute(workload: Workload, gpu: str, attrs: Any, inputs: Sequence[Any], out_type: Any) -> list[Any]:
    extents = {
        str(size): given
        for spec, tensor in zip(workload.inputs, inputs, strict=True)
        for size, given in zip(spec.shape, tensor.shape, strict=True)
        if isinstance(size, Symbolic)
    }
    shape = [bind(size, extents) for size in workload.output_shape]

    def call(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        return kernel_call(str(workload), gpu, [*ins, *outs])

    return [te.extern([shape], list(inputs), call, dtype=workload.out, name=f"tcsched_{workload.op}")]


def _schedule(attrs: Any, outs: Sequence[Any], target: Any) -> Any:
    with target:
        return topi.generic.schedule_extern(outs)
