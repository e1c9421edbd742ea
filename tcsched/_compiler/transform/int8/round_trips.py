"""A `quantize` that gives back the int8 values that were dequantized for it, as around a reshape or a max pool.

PyTorch's `quantize` has a product and perhaps a clip before it, so the whole chain is tried on every value.
"""

import functools
from collections.abc import Callable

import numpy as np

from tcsched._compiler.graph.exprs import dtype_of, is_float, op_name, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

_STEPS: dict[str, Callable[..., np.ndarray]] = {
    "multiply": np.multiply,
    "clip": np.clip,
    "nn.relu": lambda x: np.maximum(x, 0),
    "astype": lambda x: x.astype(np.float32),
}


def quantized(real: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(real / scale) + zero_point, -128, 127)


def source_of_round_trip(
    graph: Graph, real: Expr, scale: float, zero_point: float, origin: Callable[[Expr], Expr]
) -> Expr | None:
    """The int8 tensor that quantizing `real` gives, if the graph has it. A zero or a huge scale loses some values.

    `origin` gives the earliest tensor that a tensor's values are picked from.
    """
    real, steps = steps_before(graph, real)
    call = graph.call(real, "dequantize")
    if call is None or dtype_of(call.args[0]) != "int8" or None in (given := [*map(graph.scalar, call.args[1:])]):
        return None
    values = _possible_values(graph, origin(call.args[0]))
    with np.errstate(all="ignore"):
        dequantized = ((values - np.float32(given[1])) * np.float32(given[0])).astype(dtype_of(call))
        if not np.isfinite(dequantized).all():
            return None
        result = functools.reduce(functools.partial(_applied, graph), steps, dequantized).astype(np.float32)
        is_undone = np.array_equal(quantized(result, np.asarray(scale, "f"), np.asarray(zero_point, "f")), values)
    return call.args[0] if is_undone else None


def steps_before(graph: Graph, real: Expr) -> tuple[Expr, list[Expr]]:
    """The tensor from which float32 steps that never swap two values lead to `real`, and their variables."""
    steps: list[Expr] = []
    while (call := graph.call(real, *_STEPS)) is not None and dtype_of(call) == "float32":
        numbers = [graph.scalar(arg) for arg in call.args[1:]]
        if None in numbers or not is_float(dtype_of(call.args[0])) or any(map(shape_of, call.args[1:])):
            break
        if op_name(call) == "multiply" and not 0 < (numbers[0] or 0) < np.inf:
            break
        steps.insert(0, real)
        real = call.args[0]
    return real, steps


def _applied(graph: Graph, values: np.ndarray, step: Expr) -> np.ndarray:
    call = graph.value(step)
    return _STEPS[op_name(call)](values, *(np.float32(graph.scalar(arg)) for arg in call.args[1:]))


def _possible_values(graph: Graph, data: Expr) -> np.ndarray:
    """Of an int8 tensor, in float32. They are fewer where it was quantized after a clip."""
    low, high = -128, 127
    if (call := graph.call(data, "quantize")) is not None and (clip := graph.call(call.args[0], "clip")) is not None:
        numbers = [graph.scalar(arg) for arg in (*clip.args[1:], *call.args[1:])]
        if None not in numbers and dtype_of(clip) == "float32":
            least, greatest, scale, zero_point = np.array(numbers, np.float32)
            if least <= greatest and 0 < scale < np.inf:
                low, high = quantized(np.array([least, greatest]), scale, zero_point)
    return np.arange(low, high + 1, dtype=np.float32)
