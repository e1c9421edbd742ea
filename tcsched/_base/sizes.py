"""Sizes that may be known only at run time: a grid, a stride, a buffer's bytes, or a condition on a model's axes.

A size is a number or a tree of operators over named extents. It is stored as text in Python's syntax, which is parsed
and never run. Division rounds down, as in Python, and dividing by an empty axis gives 0. `_tvm/sizes.py` converts
sizes to TVM's expressions and back.
"""

import ast
import functools
import keyword
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

# An axis counts at this size, or the nearest that its range allows, wherever work is added up.
NOMINAL_AXIS = 64

_NAME = "name"
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _POWER, _ATOM = range(8)  # how tightly each binds


def _zero_if_by_zero(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda dividend, divisor: divide(dividend, divisor) if divisor else 0


class _Operator(NamedTuple):
    function: Callable[..., Any]
    syntax: type[ast.AST] = ast.Call
    precedence: int = _ATOM


_OF_ONE_NUMBER: dict[str, Callable[[Any], Any]] = {
    "abs": abs,
    "round": round,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
}
_OPERATORS = {
    "+": _Operator(operator.add, ast.Add, _SUM),
    "-": _Operator(operator.sub, ast.Sub, _SUM),
    "*": _Operator(operator.mul, ast.Mult, _PRODUCT),
    "//": _Operator(_zero_if_by_zero(operator.floordiv), ast.FloorDiv, _PRODUCT),
    "%": _Operator(_zero_if_by_zero(operator.mod), ast.Mod, _PRODUCT),
    "min": _Operator(lambda *sizes: minimum(*sizes)),
    "max": _Operator(lambda *sizes: maximum(*sizes)),
    "select": _Operator(lambda condition, if_true, if_false: if_true if condition else if_false),
    # The rest are for conditions, which hold whatever PyTorch's guards do.
    "==": _Operator(operator.eq, ast.Eq, _COMPARISON),
    "!=": _Operator(operator.ne, ast.NotEq, _COMPARISON),
    "<": _Operator(operator.lt, ast.Lt, _COMPARISON),
    "<=": _Operator(operator.le, ast.LtE, _COMPARISON),
    ">": _Operator(operator.gt, ast.Gt, _COMPARISON),
    ">=": _Operator(operator.ge, ast.GtE, _COMPARISON),
    "or": _Operator(lambda *truths: any(truths), ast.Or, _OR),
    "and": _Operator(lambda *truths: all(truths), ast.And, _AND),
    "not": _Operator(operator.not_, ast.Not, _NOT),
    "/": _Operator(_zero_if_by_zero(operator.truediv), ast.Div, _PRODUCT),
    "**": _Operator(math.pow, ast.Pow, _POWER),
    **{name: _Operator(function) for name, function in _OF_ONE_NUMBER.items()},
}
_BY_SYNTAX = {each.syntax: op for op, each in _OPERATORS.items() if each.syntax is not ast.Call}


@dataclass(frozen=True)
class Symbolic:
    """An operator and its operands, or a name. Products of the same factors are equal, in whatever order they came."""

    op: str
    operands: tuple[Any, ...]

    def __add__(self, other: "Size") -> "Size":
        if isinstance(other, int) and other <= 0:
            return self - -other
        return Symbolic("+", (self, other))

    __radd__ = __add__

    def __sub__(self, other: "Size") -> "Size":
        return self if other == 0 else Symbolic("-", (self, other))

    def __rsub__(self, other: int) -> "Size":
        return Symbolic("-", (other, self))

    def __mul__(self, other: "Size") -> "Size":
        return _scaled(known_factor(self) * known_factor(other), [*_factors(self), *_factors(other)])

    __rmul__ = __mul__

    def __floordiv__(self, other: "Size") -> "Size":
        if isinstance(other, int) and other and known_factor(self) % other == 0:
            return _scaled(known_factor(self) // other, _factors(self))
        return Symbolic("//", (self, other))

    def __rfloordiv__(self, other: int) -> "Size":
        return Symbolic("//", (other, self))

    def __mod__(self, other: "Size") -> "Size":
        return Symbolic("%", (self, other))

    def __rmod__(self, other: int) -> "Size":
        return Symbolic("%", (other, self))

    def __str__(self) -> str:
        return _text(self)


Size: TypeAlias = int | Symbolic
Stored: TypeAlias = int | str  # a size as JSON holds it


def symbol(name: str) -> Symbolic:
    return Symbolic(_NAME, (name,))


def product(sizes: Iterable[Any]) -> Size:
    return math.prod(sizes)


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """By a denominator that is positive."""
    return (numerator + (denominator - 1)) // denominator


def round_up(value: Any, multiple: int) -> Any:
    return ceil_div(value, multiple) * multiple


def minimum(*sizes: Any) -> Size:
    return Symbolic("min", sizes) if any(isinstance(size, Symbolic) for size in sizes) else min(sizes)


def maximum(*sizes: Any) -> Size:
    return Symbolic("max", sizes) if any(isinstance(size, Symbolic) for size in sizes) else max(sizes)


def known_factor(size: Size) -> int:
    """The constant factor of a product, which is sure to divide it."""
    if not isinstance(size, Symbolic):
        return size
    return math.prod(map(known_factor, size.operands)) if size.op == "*" else 1


def _factors(size: Size) -> list[Symbolic]:
    """Those that `known_factor` leaves."""
    if not isinstance(size, Symbolic):
        return []
    return [factor for operand in size.operands for factor in _factors(operand)] if size.op == "*" else [size]


def _scaled(scale: int, factors: list[Symbolic]) -> Size:
    # Kernels multiply in this order, so another one would change their code.
    ordered = sorted(factors, key=lambda each: (each.op == _NAME, each.op != "//", names_in(each), str(each)))
    operands: list[Any] = ordered if scale == 1 else [scale, *ordered]
    return functools.reduce(lambda left, right: Symbolic("*", (left, right)), operands) if scale else 0


def fold(size: Size, leaf: Callable[[Any], Any], node: Callable[..., Any]) -> Any:
    """From the leaves up: `leaf(name or number)`, then `node(op, *operands)`."""
    if not isinstance(size, Symbolic):
        return leaf(size)
    if size.op == _NAME:
        return leaf(*size.operands)
    return node(size.op, *(fold(operand, leaf, node) for operand in size.operands))


def names_in(size: Size) -> list[str]:
    if not isinstance(size, Symbolic):
        return []
    if size.op == _NAME:
        return list(size.operands)
    return list(dict.fromkeys(name for operand in size.operands for name in names_in(operand)))


def renamed(size: Size, new_name: Callable[[str], str]) -> Size:
    return fold(
        size,
        lambda leaf: symbol(new_name(leaf)) if isinstance(leaf, str) else leaf,
        lambda op, *operands: Symbolic(op, operands),
    )


def linear_size(terms: Mapping[str, int]) -> Size:
    """The sum of each name times its factor, and of the constant under "". What is subtracted comes last."""
    total: Size = 0
    for name, factor in sorted(terms.items(), key=lambda term: (term[1] < 0, not term[0], term[0])):
        term = symbol(name) * abs(factor) if name else abs(factor)
        total = total - term if factor < 0 else total + term
    return total


def bind(size: Size, extents: Mapping[str, Any]) -> Any:
    """The value of `size` at these extents. Unless it is a condition they may be sizes too.

    A tensor's shape only adds, multiplies and divides by numbers, so its extents may also be TVM's expressions.
    """
    if not isinstance(size, Symbolic):
        return size
    if size.op == _NAME:
        return extents[size.operands[0]]
    return _OPERATORS[size.op].function(*[bind(operand, extents) for operand in size.operands])


def evaluate(text: Stored, extents: Mapping[str, int]) -> int:
    return bind(parse(text), extents)


def stored(size: Size) -> Stored:
    return str(size) if isinstance(size, Symbolic) else size


def _text(size: Size, least_precedence: int = _OR) -> str:
    if not isinstance(size, Symbolic):
        return f"({size})" if size < 0 and least_precedence > _POWER else str(size)
    if size.op == _NAME:
        (name,) = size.operands
        return name if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) else repr(name)
    precedence, (first, *rest) = _OPERATORS[size.op].precedence, size.operands
    if size.op == "*" and isinstance(first, int) and first == -1 and isinstance(rest[0], Symbolic):
        negated = f"-{_text(rest[0], _POWER)}"
        return negated if least_precedence <= _POWER else f"({negated})"
    if precedence == _ATOM:
        return f"{size.op}({', '.join(map(_text, size.operands))})"
    # A chain of operators is read from the left, except one of comparisons or of powers.
    left = _text(first, precedence if precedence in (_SUM, _PRODUCT) else precedence + 1)
    text = f" {size.op} ".join([left, *(_text(each, precedence + 1) for each in rest)]) if rest else f"not {left}"
    return text if precedence >= least_precedence else f"({text})"


@functools.lru_cache(maxsize=4096)
def parse(text: Stored) -> Size:
    """The inverse of `stored`. Raises ValueError unless the text is arithmetic on names."""
    try:
        return _from_syntax(ast.parse(str(text), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:  # the last two are how Python refuses deep nesting
        raise ValueError(f"{text!r} is not arithmetic on sizes") from error


def _from_syntax(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) | ast.Constant(str(name)):
            return symbol(name)
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            negated = _from_syntax(operand)
            return Symbolic("*", (-1, negated)) if isinstance(negated, Symbolic) else -negated
        case ast.UnaryOp(ast.Not(), operand):
            return Symbolic("not", (_from_syntax(operand),))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _BY_SYNTAX:
            return Symbolic(_BY_SYNTAX[type(op)], (_from_syntax(left), _from_syntax(right)))
        case ast.BoolOp(op, operands):
            return Symbolic(_BY_SYNTAX[type(op)], tuple(map(_from_syntax, operands)))
        case ast.Call(ast.Name("min" | "max") as function, [_, _, *_] as operands, []) | ast.Call(
            ast.Name("select") as function, [_, _, _] as operands, []
        ):
            return Symbolic(function.id, tuple(map(_from_syntax, operands)))
        case ast.Call(function, [operand], []) if ast.unparse(function) in _OF_ONE_NUMBER:
            return Symbolic(ast.unparse(function), (_from_syntax(operand),))
    raise SyntaxError(ast.unparse(node))


C_FUNCTIONS = """\
/* Sizes divide as Python's numbers do, rounding down. Dividing by an empty axis gives 0. */
static inline int64_t size_div(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
static inline int64_t size_mod(int64_t a, int64_t b) { return b ? a - b * size_div(a, b) : 0; }
static inline int64_t size_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t size_max(int64_t a, int64_t b) { return a > b ? a : b; }
"""
_C_FORMATS = {
    "+": "({} + {})",
    "-": "({} - {})",
    "*": "({} * {})",
    "//": "size_div({}, {})",
    "%": "size_mod({}, {})",
    "min": "size_min({}, {})",
    "max": "size_max({}, {})",
    "==": "({} == {})",
    "<=": "({} <= {})",
    "and": "({} && {})",
}


def as_c(size: Size, extents: Mapping[str, str]) -> str:
    """An expression that may call `C_FUNCTIONS`, given each extent as one of type int64_t."""
    return fold(
        size,
        lambda leaf: extents[leaf] if isinstance(leaf, str) else f"INT64_C({leaf})",
        lambda op, *operands: functools.reduce(_C_FORMATS[op].format, operands),
    )
