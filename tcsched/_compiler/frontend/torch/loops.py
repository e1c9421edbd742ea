"""PyTorch's `while_loop`, `scan` and `map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import tvm
from torch import fx

from tcsched._compiler.frontend.ops.conditions import host_number
from tcsched._compiler.frontend.ops.loop_body import row_at
from tcsched._compiler.frontend.ops.loops import Loop, Step, repeat
from tcsched._compiler.frontend.ops.tensors import scalar, with_shape
from tcsched._compiler.frontend.torch.call import is_value
from tcsched._compiler.graph.exprs import dims_of
from tcsched._tvm.aliases import Dim, Expr

# Emits a graph on these inputs. A tensor among its results is Relax's.
Walk: TypeAlias = Callable[[fx.GraphModule, list[Any]], list[Any]]


def _as_tensor(value: Any) -> Expr:
    if is_value(value):
        return value
    if not isinstance(value, int) and not tvm.ir.is_prim_expr(value):
        raise ValueError("it carries something other than tensors and integers")
    return scalar(value, "bool" if isinstance(value, bool) else "int64")


def _as_given(tensors: Sequence[Expr], examples: Sequence[Any]) -> list[Any]:
    """An integer that the host counts is a size. Any other stays on the device, as `item()` leaves one."""
    numbers = [
        None if isinstance(example, torch.Tensor) else host_number(x)
        for x, example in zip(tensors, examples, strict=True)
    ]
    return [x if number is None else number for x, number in zip(tensors, numbers, strict=True)]


def _passed_on(new: Sequence[Any], old: Sequence[Expr]) -> list[Expr]:
    """PyTorch requires each to keep its shape."""
    return [with_shape(_as_tensor(each), dims_of(before)) for each, before in zip(new, old, strict=True)]


def _while_loop(
    walk: Walk, layer: str, test: fx.GraphModule, body: fx.GraphModule, carried: list[Any], operands: list[Any]
) -> list[Any]:
    examples = [each.meta.get("val") for each in body.graph.find_nodes(op="placeholder")][: len(carried)]

    def holds(tensors: Sequence[Expr]) -> Expr:
        (result,) = walk(test, [*_as_given(tensors, examples), *operands])
        return _as_tensor(result) if isinstance(result, int) else result

    def step(_: Dim, tensors: list[Expr]) -> Step:
        new = _passed_on(walk(body, [*_as_given(tensors, examples), *operands]), tensors)
        return Step(new, condition=holds(new))

    initial = list(map(_as_tensor, carried))
    return _as_given(repeat(Loop(layer, step, None, holds(initial)), initial)[0], examples)


def _scan(
    walk: Walk, layer: str, body: fx.GraphModule, initial: list[Expr], inputs: list[Expr], operands: list[Any]
) -> list[Expr]:
    length = dims_of(inputs[0])[0]
    inputs = [with_shape(x, [length, *dims_of(x)[1:]]) for x in inputs]

    def step(number: Dim, tensors: list[Expr]) -> Step:
        results = walk(body, [*tensors, *(row_at(x, 0, number) for x in inputs), *operands])
        return Step(_passed_on(results[: len(tensors)], tensors), list(map(_as_tensor, results[len(tensors) :])))

    last, stacks = repeat(Loop(layer, step, length), initial)
    return [*last, *stacks]


def _map(walk: Walk, layer: str, body: fx.GraphModule, inputs: list[Expr], operands: list[Any]) -> list[Expr]:
    return _scan(walk, layer, body, [], inputs, operands)


# Each takes a `Walk`, the layer's name, and then the operator's arguments.
LOOPS: dict[Any, Callable[..., list[Any]]] = {
    torch.ops.higher_order.while_loop: _while_loop,
    torch.ops.higher_order.scan: _scan,
    torch.ops.higher_order.map_impl: _map,
}
