"""A `quantize` that gives back the int8 values that were dequantized for it, as around a reshape or a max pool.

PyTorch's `quantize` has a product and perhaps a clip before it, so the whole chain is tried on every value.
"""

import functools
from collections.abc import Callable, Collection

import numpy as np

from tcsched._compiler.graph.exprs import dtype_of, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

_Step = Callable[[np.ndarray], np.ndarray]


def quantized(real: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(real / scale) + zero_point, -128, 127)


def source_of_round_trip(
    graph: Graph, real: Expr, scale: float, zero_point: float, selections: Collection[str]
) -> Expr | None:
    """The int8 tensor that quantizing `real` gives, if the graph has it. A zero or a huge scale loses some values."""
    steps: list[_Step] = []
    while (found := _last_step(graph, real)) is not None:
        real = found[0]
        steps.insert(0, found[1])
    call = graph.call(real, "dequantize")
    if call is None or dtype_of(call.args[0]) != "int8" or None in (given := [*map(graph.scalar, call.args[1:])]):
        return None
    values = _possible_values(graph, graph.before(call.args[0], *selections))
    with np.errstate(all="ignore"):
        dequantized = ((values - np.float32(given[1])) * np.float32(given[0])).astype(dtype_of(call))
        if not np.isfinite(dequantized).all():
            return None
        result = functools.reduce(lambda each, step: step(each), steps, dequantized).astype(np.float32)
        is_undone = np.array_equal(quantized(result, np.asarray(scale, "f"), np.asarray(zero_point, "f")), values)
    return call.args[0] if is_undone else None


def _last_step(graph: Graph, real: Expr) -> tuple[Expr, _Step] | None:
    """What a float32 tensor is made of, and how, if that is by constants that are the same for each element."""
    call = graph.call(real, "multiply", "clip", "nn.relu", "astype")
    if call is None or dtype_of(call) != "float32" or not same_shape(shape_of(call), shape_of(call.args[0])):
        return None
    if None in (numbers := [graph.scalar(arg) for arg in call.args[1:]]):
        return None
    constants = [np.float32(number) for number in numbers]
    step: _Step = {
        "multiply": lambda x: x * constants[0],
        "clip": lambda x: np.clip(x, constants[0], constants[1]),
        "nn.relu": lambda x: np.maximum(x, 0),
        "astype": lambda x: x.astype(np.float32),
    }[op_name(call)]
    return call.args[0], step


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
