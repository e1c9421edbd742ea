"""Conditions on a model's dynamic axes, such as `axis_n % 2 == 0`. They are written as Python, and never run as it."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    "min": min,
    "max": max,
    "abs": abs,
    "round": round,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
}


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Raises ValueError if the text is not arithmetic on these sizes."""
    try:
        tree = _parsed(condition)
        # PyTorch traces as if no size were 1, and notes what follows from that too. Such a condition is no branch.
        raised = ({name: size if size > 1 else other for name, size in sizes.items()} for other in (2, 3))
        return _is_true(tree, sizes) or all(_is_true(tree, each) for each in raised)
    except (SyntaxError, LookupError, TypeError) as error:
        raise ValueError(f"{condition!r} is not a condition on the inputs' sizes") from error


@functools.lru_cache(maxsize=1024)
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _is_true(tree: ast.expr, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(_value(tree, sizes))
    except ArithmeticError:
        return False


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    def applied(function: Any, *operands: ast.expr) -> Any:
        return _FUNCTIONS[function](*(_value(operand, sizes) for operand in operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(op, operand):
            return applied(type(op), operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return applied(type(op), left, right)
        case ast.BoolOp(op, operands):
            return (all if isinstance(op, ast.And) else any)([_is_true(operand, sizes) for operand in operands])
        case ast.Call(function, operands, []):
            return applied(ast.unparse(function), *operands)
    raise TypeError(ast.unparse(node))
