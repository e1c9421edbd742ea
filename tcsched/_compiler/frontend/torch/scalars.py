"""Python's operators, on numbers that `item()` took out of tensors."""

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from tvm import relax

from tcsched._compiler.frontend.ops import arithmetic
from tcsched._compiler.frontend.ops.tensors import like
from tcsched._compiler.frontend.torch.call import AtenCall
from tcsched._compiler.frontend.torch.extents import SymbolicSizes
from tcsched._compiler.frontend.values import emit

ON_NUMBERS = {
    operator.add: relax.op.add,
    operator.sub: relax.op.subtract,
    operator.mul: relax.op.multiply,
    operator.truediv: relax.op.divide,
    operator.floordiv: arithmetic.floor_divide,
    operator.mod: arithmetic.remainder,
    operator.neg: relax.op.negative,
    operator.eq: relax.op.equal,
    operator.ne: relax.op.not_equal,
    operator.lt: relax.op.less,
    operator.le: relax.op.less_equal,
    operator.gt: relax.op.greater,
    operator.ge: relax.op.greater_equal,
    operator.and_: relax.op.bitwise_and,
    operator.or_: relax.op.bitwise_or,
    torch.sym_not: lambda x: relax.op.equal(x, like(x, 0)),
    torch.sym_max: relax.op.maximum,
    torch.sym_min: relax.op.minimum,
    torch.sym_sum: lambda *terms: functools.reduce(relax.op.add, terms),
}


def on_numbers(extents: SymbolicSizes, node: fx.Node, args: list[Any]) -> Any:
    numbers = pytree.tree_leaves(args)  # a sum takes a list
    if all(isinstance(number, int | float) for number in numbers):
        return node.target(*args)
    examples = pytree.tree_leaves(fx.map_arg((node, *node.args), lambda each: each.meta["val"]))
    dtype = "float64" if any(isinstance(each, float | torch.SymFloat) for each in examples) else "int64"
    operands = AtenCall(extents, node).promoted(*numbers, dtype=dtype)
    return emit(ON_NUMBERS[node.target](*operands))
