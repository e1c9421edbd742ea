"""Single instructions against Python's integers and NumPy's floats, on edge values and seeded ones."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tcsched.emulator import launch
from tests.emulator.support import kernel

INTEGERS = ["u16", "s16", "u32", "s32", "u64", "s64"]
DTYPES = {f"{sign}{bits}": f"{'u' * (sign == 'u')}int{bits}" for sign in "us" for bits in (8, 16, 32, 64)}
DTYPES |= {"f16": "float16", "bf16": ml_dtypes.bfloat16, "f32": "float32", "f64": "float64"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # overflow and NaN are the point


def evaluate(instruction, result, *inputs):
    """Runs one thread for each element. In `instruction`, {0} is the result and {1}... are the inputs."""
    arrays = [np.zeros(len(inputs[0]), DTYPES[result]), *inputs]
    names = [{1: "%h", 2: "%h", 4: "%r", 8: "%d"}[array.itemsize] + str(n) for n, array in enumerate(arrays)]
    lines = [
        "mov.u32 %t, %ctaid.x; mad.lo.u32 %t, %t, 32, %laneid;",
        f"setp.ge.u32 %p0, %t, {len(inputs[0])}; @%p0 ret;",
    ]
    for n, array in enumerate(arrays):
        lines.append(f"mad.wide.u32 %a{n}, %t, {array.itemsize}, %a{n}; ld.b{8 * array.itemsize} {names[n]}, [%a{n}];")
    lines.append(f"{instruction.format(*names)}; st.b{8 * arrays[0].itemsize} [%a0], {names[0]};")
    launch(kernel("\n".join(lines), len(arrays)), grid=-(-len(inputs[0]) // 32), block=32, args=arrays)
    return arrays[0]


def wrap(values, type):
    return np.array([value % 2**64 for value in values], np.uint64).astype(DTYPES[type])


def samples(type, count):
    """`count` arrays: every combination of edge values, then seeded bit patterns."""
    dtype = np.dtype(DTYPES[type])
    if type[0] in "us":
        top = 1 << 8 * dtype.itemsize - 1
        edges = wrap([0, 1, -1, 2, 15, 16, 31, 32, 64, top, top - 1], type)
    else:
        info = ml_dtypes.finfo(dtype)
        edges = np.array([0, -0.0, 1, -1.5, 2.5, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal], dtype)
    generator = np.random.default_rng(count)
    grid = np.array(list(itertools.product(edges, repeat=count)), dtype).T
    near_one = (generator.standard_normal((count, 300)) * 9).astype(np.float64 if "f" in type else np.int64)
    bits = np.frombuffer(generator.bytes(count * 300 * dtype.itemsize), dtype).reshape(count, -1)
    return list(np.ascontiguousarray(np.concatenate([grid, near_one.astype(dtype), bits], axis=1)))


def quotient(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("type", INTEGERS)
def test_integer_arithmetic(type):
    bits = int(type[1:])
    a, b = samples(type, 2)
    references = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda x, y: x * y >> bits,
        "min": min,
        "max": max,
        "div": quotient,
        "rem": lambda x, y: x - quotient(x, y) * y,
    }
    for name, reference in references.items():
        defined = b != 0 if name in ("div", "rem") else slice(None)
        expected = wrap(map(reference, a[defined].tolist(), b[defined].tolist()), type)
        actual = evaluate(f"{name}.{type} {{0}}, {{1}}, {{2}}", type, a, b)
        np.testing.assert_array_equal(actual[defined], expected, name)
    by = b.astype(np.uint32) % 80
    for name, reference in ((f"shr.{type}", operator.rshift), (f"shl.b{bits}", operator.lshift)):
        expected = wrap(map(reference, a.tolist(), by.tolist()), type)
        np.testing.assert_array_equal(evaluate(name + " {0}, {1}, {2}", type, a, by), expected, name)


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def permuted(a, b, c):
    source = (b << 32 | a).to_bytes(8, "little")
    selectors = [c >> 4 * n & 15 for n in range(4)]
    return int.from_bytes(bytes(255 * (source[s & 7] >> 7) if s & 8 else source[s] for s in selectors), "little")


def saturated_byte(value):
    return min(max(signed(value, 32), -128), 127) & 255


@pytest.mark.parametrize(
    ("instruction", "reference"),
    [
        ("prmt.b32 {0}, {1}, {2}, {3}", permuted),
        ("lop3.b32 {0}, {1}, {2}, {3}, 0x6A", lambda a, b, c: (a & b) ^ c),
        ("shf.l.wrap.b32 {0}, {1}, {2}, {3}", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 {0}, {1}, {2}, {3}", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("bfe.s32 {0}, {1}, 5, 9", lambda a, b, c: signed(a >> 5, 9)),
        ("bfe.u32 {0}, {1}, {2}, {3}", lambda a, b, c: (a >> b % 256) % (1 << c % 256)),
        ("bfi.b32 {0}, {1}, {2}, 28, 8", lambda a, b, c: b % (1 << 28) + (a << 28)),
        ("min.relu.s32 {0}, {1}, {2}", lambda a, b, c: max(0, min(signed(a, 32), signed(b, 32)))),
        ("popc.b32 {0}, {1}", lambda a, b, c: a.bit_count()),
        ("clz.b32 {0}, {1}", lambda a, b, c: 32 - a.bit_length()),
        ("bfind.u32 {0}, {1}", lambda a, b, c: a.bit_length() - 1),
        ("brev.b32 {0}, {1}", lambda a, b, c: int(f"{a:032b}"[::-1], 2)),
        ("szext.wrap.s32 {0}, {1}, 11", lambda a, b, c: signed(a, 11)),
        ("mad24.lo.s32 {0}, {1}, {2}, {3}", lambda a, b, c: signed(a, 24) * signed(b, 24) + c),
        ("add.cc.u32 _, {1}, {2}; addc.u32 {0}, {3}, 0", lambda a, b, c: c + (a + b >> 32)),
        ("sub.cc.u32 _, {1}, {2}; subc.u32 {0}, {3}, 0", lambda a, b, c: c - (a < b)),
        (
            "cvt.pack.sat.s8.s32.b32 {0}, {1}, {2}, {3}",
            lambda a, b, c: c << 16 | saturated_byte(a) << 8 | saturated_byte(b),
        ),
        ("mov.b32 {{%h1, %h2}}, {1}; mov.b32 {0}, {{%h2, %h1}}", lambda a, b, c: a >> 16 | a << 16),
        (
            "dp4a.s32.u32 {0}, {1}, {2}, {3}",
            lambda a, b, c: c + sum(signed(a >> n, 8) * (b >> n & 255) for n in (0, 8, 16, 24)),
        ),
        (
            "dp2a.hi.u32.s32 {0}, {1}, {2}, {3}",
            lambda a, b, c: c + a % 65536 * signed(b >> 16, 8) + (a >> 16) * signed(b >> 24, 8),
        ),
    ],
)
def test_bit_operations(instruction, reference):
    inputs = samples("u32", 3)
    expected = wrap(map(reference, *(array.tolist() for array in inputs)), "u32")
    np.testing.assert_array_equal(evaluate(instruction, "u32", *inputs), expected)


def assert_same_floats(actual, expected, message=""):
    actual, expected = actual.astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected, message)


def rounded(exact, type, mode):
    """A fraction as the float that IEEE 754 asks for."""
    info = ml_dtypes.finfo(DTYPES[type])
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    value = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step
    if abs(value) <= float(info.max):
        return float(value)
    limit = math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else float(info.max)
    return limit if exact > 0 else -limit


def finite(arrays):
    keep = np.logical_and.reduce([np.isfinite(array) for array in arrays])
    return [array[keep] for array in arrays]


@pytest.mark.parametrize("type", ["f16", "bf16", "f32", "f64"])
def test_float_arithmetic(type):
    a, b = samples(type, 2)
    references = {"add.rn": np.add, "sub": np.subtract, "mul.rn": np.multiply, "min": np.fmin, "max": np.fmax}
    for name, reference in (references | {"max.NaN": np.maximum}).items():
        quiet = [np.where(np.isnan(x), np.array(np.nan, x.dtype), x) for x in (a, b)]
        assert_same_floats(evaluate(f"{name}.{type} {{0}}, {{1}}, {{2}}", type, a, b), reference(*quiet), name)


@pytest.mark.parametrize(
    ("type", "mode"), [("f16", "rn"), *itertools.product(["f32", "f64"], ["rn", "rz", "rm", "rp"])]
)
def test_fma_rounds_once(type, mode):
    inputs = finite(samples(type, 3))
    exact = [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in zip(*(x.tolist() for x in inputs), strict=True)]
    actual = evaluate(f"fma.{mode}.{type} {{0}}, {{1}}, {{2}}, {{3}}", type, *inputs)
    assert_same_floats(actual, [rounded(value, type, mode) for value in exact])


def test_the_forms_that_came_with_sm_100():
    a, b, c = samples("f32", 3)
    assert_same_floats(evaluate("max.NaN.f32 {0}, {1}, {2}, {3}", "f32", a, b, c), np.maximum.reduce([a, b, c]))
    half = a.astype(np.float16)
    assert_same_floats(evaluate("sub.rn.f32.f16 {0}, {1}, {2}", "f32", half, b), half - b)
    pairs = evaluate("add.rn.f32x2 {0}, {1}, {2}", "u64", a.view(np.uint64), b.view(np.uint64))
    assert_same_floats(pairs.view(np.float32), a + b)
    source, target = np.arange(4), np.zeros(4, np.int64)
    body = "ld.global.v4.b64 {%a0, %d1, %d2, %d3}, [%a0]; st.global.v4.b64 [%a1], {%d3, %d2, %d1, %a0};"
    assert launch(kernel(body), grid=1, block=1, args=[source, target]).global_bytes == 64
    assert target.tolist() == [3, 2, 1, 0]


def test_packed_halves_work_on_each_half():
    a, b = samples("f16", 2)
    actual = evaluate("mul.rn.f16x2 {0}, {1}, {2}", "u32", a.view(np.uint32), b.view(np.uint32))
    assert_same_floats(actual.view(np.float16), a * b)
    a, b = samples("f32", 2)
    actual = evaluate("cvt.rn.f16x2.f32 {0}, {1}, {2}", "u32", a, b).view(np.float16)
    assert_same_floats(actual, np.stack([b, a], axis=1).astype(np.float16).ravel())


def test_every_float16_widens_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_same_floats(evaluate("cvt.f32.f16 {0}, {1}", "f32", halves), halves)


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("to", "source"),
    [("f16", "f32"), ("bf16", "f32"), ("f16", "f64"), ("f32", "f64"), ("f32", "s32"), ("f64", "u64"), ("f16", "s32")],
)
def test_conversion_to_float(to, source, mode):
    (values,) = finite(samples(source, 1))
    expected = [rounded(Fraction(value), to, mode) for value in values.tolist()]
    assert_same_floats(evaluate(f"cvt.{mode}.{to}.{source} {{0}}, {{1}}", to, values), expected)


@pytest.mark.parametrize("to", ["u8", "s8", *INTEGERS])
def test_conversion_to_integer(to):
    info = np.iinfo(DTYPES[to])

    def saturate(values):
        return wrap([min(max(value, info.min), info.max) for value in values], to)

    for source in ["u8", "s8", *INTEGERS]:
        (values,) = samples(source, 1)
        np.testing.assert_array_equal(
            evaluate(f"cvt.{to}.{source} {{0}}, {{1}}", to, values), wrap(values.tolist(), to)
        )
        actual = evaluate(f"cvt.sat.{to}.{source} {{0}}, {{1}}", to, values)
        np.testing.assert_array_equal(actual, saturate(values.tolist()))
    modes = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
    for source, (mode, reference) in itertools.product(["f16", "f32", "f64"], modes.items()):
        (values,) = finite(samples(source, 1))
        actual = evaluate(f"cvt.{mode}.{to}.{source} {{0}}, {{1}}", to, values)
        np.testing.assert_array_equal(actual, saturate(map(reference, values.tolist())))


@pytest.mark.parametrize("type", [*INTEGERS, "f16", "f32", "f64"])
def test_comparisons(type):
    a, b = samples(type, 2)
    tests = {"eq": a == b, "ne": (a < b) | (a > b), "lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b}
    if type[0] == "f":
        unordered = np.isnan(a) | np.isnan(b)
        tests |= {name + "u": truth | unordered for name, truth in tests.items()} | {
            "nan": unordered,
            "num": ~unordered,
        }
    for name, truth in tests.items():
        actual = evaluate(f"setp.{name}.{type} %p1|%p2, {{1}}, {{2}}; selp.u32 {{0}}, 0, 1, %p2", "u32", a, b)
        np.testing.assert_array_equal(actual, truth, name)
