"""Loop and Scan."""

import numpy as np

from tcsched._compiler.frontend.limits import MOST_NESTED_STEPS, MOST_STEPS
from tcsched._compiler.frontend.onnx.converters.sequences import stack, unstack
from tcsched._compiler.frontend.onnx.extents import Value, as_tensor, from_extents
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.graph.exprs import as_constant, dims_of, is_constant
from tcsched._tvm.aliases import Dim


def require_few_steps(node: Node, count: Dim) -> None:
    if not isinstance(count, int):
        raise ValueError("it is unrolled, so its number of steps must be fixed")
    if count > MOST_STEPS:
        raise ValueError(f"it is unrolled, and has more than {MOST_STEPS:,} steps")
    if count * node.repeats > MOST_NESTED_STEPS:
        raise ValueError(
            f"it is unrolled, and its {count:,} steps are inside loops of {node.repeats:,}. "
            f"The limit for nested loops is {MOST_NESTED_STEPS:,} steps in all"
        )


def _loop(node: Node) -> list[Value]:
    (limit,), carried = node.argument("M", 0) or [None], node.inputs[2:]
    if limit is not None and node.value(1) is None:
        require_few_steps(node, limit)
    condition = as_constant(np.array(True)) if node.value(1) is None else node.inputs[1]
    steps: list[list[Value]] = []
    while not (isinstance(limit, int) and len(steps) >= limit):
        if node.value(1) is not None and not is_constant(condition):
            raise ValueError("it is unrolled, so its condition must not depend on the model's data")
        if node.value(1) is not None and not condition.value.numpy().item():
            break
        # Exporters give a `while` loop a huge trip count, so only the steps that it takes are counted.
        count = len(steps) + 1 if limit is None or (isinstance(limit, int) and limit > MOST_STEPS) else limit
        require_few_steps(node, count)
        condition, *results = node.walk(node.attributes["body"], [from_extents(len(steps)), condition, *carried], count)
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return [*carried, *(stack(node, list(values), 0) for values in zip(*steps, strict=True))]


def _scan(node: Node) -> list[Value]:
    if node.opset < 9:
        raise ValueError("it has a batch axis before opset 9, which is not supported")
    states = node.inputs[: -node.attributes["num_scan_inputs"]]

    def setting(key: str, index: int) -> int:
        return node.attributes[key][index] if key in node.attributes else 0

    def ordered(values: list[Value], key: str, index: int) -> list[Value]:
        return values[::-1] if setting(key, index) else values

    rows = []
    for index, value in enumerate(node.inputs[len(states) :]):
        axis = setting("scan_input_axes", index)
        require_few_steps(node, dims_of(as_tensor(value))[axis])
        rows.append(ordered(unstack(node, value, axis), "scan_input_directions", index))
    steps = []
    for elements in zip(*rows, strict=True):
        results = node.walk(node.attributes["body"], [*states, *elements], len(rows[0]))
        states = results[: len(states)]
        steps.append(results[len(states) :])
    stacked = [
        stack(node, ordered(list(values), "scan_output_directions", index), setting("scan_output_axes", index))
        for index, values in enumerate(zip(*steps, strict=True))
    ]
    return [*states, *stacked]


CONVERTERS = {
    "Loop": Converter(_loop, "body"),
    "Scan": Converter(
        _scan, "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions"
    ),
}
