"""The smooth activations as CUDA functions: of one value, or of two at once with Blackwell's f32x2 instructions.

Each formula is written once, so both forms give the same bits. Each stays within the step's error bound even where
`ex2.approx` and `rcp.approx` are as far off as the PTX ISA allows, and gives the same NaNs and infinities.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

# P(x) ≈ log2 Φ(−x), highest power first, where Φ is the normal distribution function. It is the minimax fit of
# 2^P(x) to Φ(−x) for x ≥ 0, and is off by 1.2e-7 at most.
_LOG2_TAIL = (1.91780309e-05, -0.000658627192, 0.0077544637, -0.052965451, -0.459060222, -1.15112209, -0.999999702)
_TAIL_END = 13.0  # from here on, 2^P is flushed to zero

_LOG2_E = math.log2(math.e)
_TANH_FACTOR = -2 * math.sqrt(2 / math.pi) * _LOG2_E

_Value: TypeAlias = tuple[str, ...] | float  # a C expression for each value of the pair, or a constant
_SCALAR_FORMS = {"add": "{} + {}", "mul": "{} * {}", "fma": "fmaf({}, {}, {})"}


class _Body:
    """The statements of a function of `count` values."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.statements: list[str] = []

    def each(self, statement: str, *operands: _Value) -> tuple[str, ...]:
        """A statement for each value, in which `{0}` is the result and the operands follow."""
        results = self._declare()
        self.statements += (statement.format(*row) for row in zip(results, *map(self._texts, operands), strict=True))
        return results

    def arithmetic(self, opcode: str, *operands: _Value) -> tuple[str, ...]:
        if self.count == 1:
            return self.each("{} = " + _SCALAR_FORMS[opcode] + ";", *operands)
        results, pairs = self._declare(), [f"pair{index}" for index in range(1 + len(operands))]
        moves = "".join(f"mov.b64 {pair}, {{%{2 * at}, %{2 * at + 1}}}; " for at, pair in enumerate(pairs) if at)
        names = ", ".join(pairs)
        code = f"{{ .reg .b64 {names}; {moves}{opcode}.rn.f32x2 {names}; mov.b64 {{%0, %1}}, pair0; }}"
        inputs = ", ".join(f'"f"({text})' for operand in operands for text in self._texts(operand))
        self.statements.append(f'asm("{code}" : "=f"({results[0]}), "=f"({results[1]}) : {inputs});')
        return results

    def approximate(self, function: str, value: _Value) -> tuple[str, ...]:
        return self.each(f'asm("{function}.approx.ftz.f32 %0, %1;" : "=f"({{}}) : "f"({{}}));', value)

    def _declare(self) -> tuple[str, ...]:
        results = tuple(f"t{len(self.statements)}_{index}" for index in range(self.count))
        self.statements.append(f"float {', '.join(results)};")
        return results

    def _texts(self, value: _Value) -> tuple[str, ...]:
        return value if isinstance(value, tuple) else (f"{value:.9e}f",) * self.count


def _negated(value: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"-{text}" for text in value)


def _gelu(body: _Body, v: tuple[str, ...]) -> tuple[str, ...]:
    """max(v, 0) − |v| Φ(−|v|). The absolute values, the signs and the saturation cost no instruction."""
    # The bound keeps +∞ from being multiplied by zero. −∞ is, and gives a NaN as it does in PyTorch.
    distance = body.each("{} = fabsf(fminf({}, {}));", v, _TAIL_END)
    horner: _Value = _LOG2_TAIL[0]
    for coefficient in _LOG2_TAIL[1:3]:
        horner = body.arithmetic("fma", horner, distance, coefficient)
    # The four highest terms sum to less than zero wherever the fit matters. Held there, P never rises again.
    saturating = 'asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"({}) : "f"({}), "f"({}), "f"({}));'
    horner = body.each(saturating, horner, _negated(distance), -_LOG2_TAIL[3])
    horner = body.arithmetic("fma", horner, _negated(distance), _LOG2_TAIL[4])
    for coefficient in _LOG2_TAIL[5:]:
        horner = body.arithmetic("fma", horner, distance, coefficient)
    relu = body.each(
        '\n#if __CUDA_ARCH__ >= 800\n  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"({0}) : "f"({1}));\n'
        "#else\n  {0} = {1} < 0.0f ? 0.0f : {1};\n#endif",
        v,
    )
    return body.arithmetic("fma", body.approximate("ex2", horner), _negated(distance), relu)


def _logistic(body: _Body, x: _Value) -> tuple[str, ...]:
    """1 / (1 + 2^x)."""
    return body.approximate("rcp", body.arithmetic("add", body.approximate("ex2", x), 1.0))


def _gelu_tanh(body: _Body, v: tuple[str, ...]) -> tuple[str, ...]:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    factor = body.arithmetic("fma", body.arithmetic("mul", v, v), _TANH_FACTOR * 0.044715, _TANH_FACTOR)
    return body.arithmetic("mul", v, _logistic(body, body.arithmetic("mul", v, factor)))


def _sigmoid(body: _Body, v: tuple[str, ...]) -> tuple[str, ...]:
    return _logistic(body, body.arithmetic("mul", v, -_LOG2_E))


ACTIVATIONS: dict[str, Callable[[_Body, tuple[str, ...]], tuple[str, ...]]] = {
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda body, v: body.arithmetic("mul", v, _sigmoid(body, v)),
    "sigmoid": _sigmoid,
}


def function_name(step: str) -> str:
    return f"tcsched_{step}"


@functools.cache
def scalar_function(step: str) -> tuple[str, str]:
    """The name and the source of `float f(float v)`."""
    body, name = _Body(1), function_name(step)
    (result,) = ACTIVATIONS[step](body, ("v",))
    return name, _source(f"float {name}(float v)", [*body.statements, f"return {result};"])


@functools.cache
def pair_function(step: str) -> tuple[str, str]:
    """The name and the source of a function that sets its first two arguments from the pairs after them.

    `step` may also be "add", which takes two pairs.
    """
    body, name = _Body(2), f"{function_name(step)}_pair"
    operands = [("v0", "v1"), ("w0", "w1")][: 2 if step == "add" else 1]
    low, high = body.arithmetic(step, *operands) if step == "add" else ACTIVATIONS[step](body, *operands)
    parameters = ", ".join(f"float {text}" for pair in operands for text in pair)
    statements = [*body.statements, f"low = {low};", f"high = {high};"]
    return name, _source(f"void {name}(float& low, float& high, {parameters})", statements)


def _source(signature: str, statements: list[str]) -> str:
    return f"__device__ __forceinline__ {signature} {{\n  " + "\n  ".join(statements) + "\n}\n"
