"""The language of sizes: its text, and its values in Python, in C and in TVM."""

import ctypes
import itertools
import operator
import random
import subprocess

import pytest
import tvm
from tvm import tirx

from tcsched._base import sizes
from tcsched._base.conditions import holds, parse_condition
from tcsched._base.sizes import as_c, bind, ceil_div, evaluate, known_factor, names_in, parse, stored, symbol
from tcsched._runtime.model.old_sizes import sizes_as_text
from tcsched._runtime.model.relations import inequality_text
from tcsched._tvm.codegen import build_host
from tcsched._tvm.sizes import as_tir, from_tir, truth
from tcsched._tvm.statements import require

NAMES = ("m", "n")
POINTS = list(itertools.product((-7, -2, 0, 1, 3, 64), repeat=2))
# What builds a size, and what it means for numbers.
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    (operator.floordiv, lambda a, b: a // b if b else 0),
    (operator.mod, lambda a, b: a % b if b else 0),
    (lambda a, b: ceil_div(a, sizes.maximum(b, 1)), lambda a, b: -(-a // max(b, 1))),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


def random_size(rng, depth=3):
    """A size, and its value at each of the points, worked out apart."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.4:
            number = rng.choice([-4, -1, 0, 1, 2, 3, 8])
            return number, [number] * len(POINTS)
        axis = rng.randrange(len(NAMES))
        return symbol(NAMES[axis]), [point[axis] for point in POINTS]
    build, meaning = rng.choice(OPERATIONS)
    (left, lefts), (right, rights) = random_size(rng, depth - 1), random_size(rng, depth - 1)
    size = meaning(left, right) if isinstance(left, int) and isinstance(right, int) else build(left, right)
    return size, list(map(meaning, lefts, rights))


def random_sizes(count):
    return [random_size(random.Random(seed)) for seed in range(count)]


def values_of(size):
    return [bind(size, dict(zip(NAMES, point, strict=True))) for point in POINTS]


def random_condition(rng, depth=3):
    """As text, with every bracket."""
    if depth == 0:
        return rng.choice([*NAMES, *NAMES, "2", "(-3)", "1.5"])
    form = rng.choice(
        [
            *(f"({{}} {op} {{}})" for op in ("+", "-", "*", "/", "//", "%", "==", "!=", "<", ">=", "and", "or")),
            *("(not {})", "(-{})", "abs({})", "round({})", "min({}, {}, 2)", "({} ** 2)"),
        ]
    )
    return form.format(*(random_condition(rng, depth - 1) for _ in range(2)))


def tvm_function(body_of):
    """Compiled for the host. It takes the extents and an expected value."""
    params = [tirx.Var(name, "int64") for name in (*NAMES, "which", "expected")]
    body = body_of(dict(zip(NAMES, params, strict=False)), *params[len(NAMES) :])
    function = tirx.PrimFunc(params, body).with_attr("global_symbol", "check")
    return build_host({"check": function}, tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm"))["check"]


def assert_tvm_gives(cases, convert):
    def body_of(extents, which, expected):
        checks = [require(convert(size, extents) == expected, f"{size} differs") for size, _ in cases]
        return tirx.SeqStmt([tirx.IfThenElse(which == index, check, None) for index, check in enumerate(checks)])

    check = tvm_function(body_of)
    for which, (_, values) in enumerate(cases):
        for point, value in zip(POINTS, values, strict=True):
            check(*point, which, value)
        with pytest.raises(ValueError, match="differs"):
            check(*POINTS[0], which, values[0] + 1)


def test_a_size_has_the_value_of_the_arithmetic_that_built_it():
    for size, values in random_sizes(500):
        assert values_of(size) == values, size
        assert all(value % known_factor(size) == 0 for value in values if value), size


def test_a_size_survives_being_stored():
    for size, _ in random_sizes(500):
        assert parse(stored(size)) == size


def test_a_condition_survives_being_stored():
    for seed in range(1000):
        condition = parse(random_condition(random.Random(seed)))
        assert parse(str(condition)) == condition


@pytest.mark.parametrize("name", ["2d", "in", "None", "past + 1", "it's", "ﬁ", "min", "a\nb"])
def test_any_name_survives_being_stored(name):
    text = stored(sizes.minimum(symbol(name), 9) * 2)
    assert names_in(parse(text)) == [name]
    assert evaluate(text, {name: 4}) == 8


def test_compiled_c_gives_the_same_values(tmp_path):
    cases = random_sizes(300)
    stores = "".join(
        f"  out[{index}] = {as_c(size, {name: name for name in NAMES})};\n" for index, (size, _) in enumerate(cases)
    )
    source = f"#include <stdint.h>\n{sizes.C_FUNCTIONS}void run(int64_t m, int64_t n, int64_t* out) {{\n{stores}}}\n"
    (tmp_path / "sizes.c").write_text(source)
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-shared", "-fPIC", "sizes.c", "-o", "sizes.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    run, out = ctypes.CDLL(str(tmp_path / "sizes.so")).run, (ctypes.c_int64 * len(cases))()
    for index, point in enumerate(POINTS):
        run(*map(ctypes.c_int64, point), out)
        assert list(out) == [values[index] for _, values in cases]


def test_compiled_tvm_gives_the_same_values():
    assert_tvm_gives(random_sizes(60), as_tir)


def test_compiled_tvm_decides_conditions_as_python_does():
    texts = [random_condition(random.Random(seed), 2) for seed in range(100)]
    cases = [(text, [int(holds(text, dict(zip(NAMES, point, strict=True)))) for point in POINTS]) for text in texts]
    assert_tvm_gives(cases, lambda text, extents: truth(as_tir(parse_condition(text), extents)).astype("int64"))


def test_tvm_lowers_a_divisor_that_is_itself_a_quotient():
    tiles, sms = (sizes.maximum(symbol(name), 1) for name in NAMES)
    grids = [ceil_div(tiles, ceil_div(tiles, sms)), symbol("m") % (symbol("m") // symbol("n")) // symbol("n")]
    assert_tvm_gives([(size, values_of(size)) for size in grids], as_tir)


def test_a_size_comes_back_from_tvm():
    extents = {name: tirx.Var(name, "int64") for name in NAMES}
    size = sizes.maximum((symbol("m") * 3 - symbol("n")) // 4, sizes.minimum(symbol("n") % 5, 2))
    assert from_tir(as_tir(size, extents)) == size
    with pytest.raises(ValueError, match="not integer arithmetic"):
        from_tir(extents["m"].astype("float64") * 1.5)


def test_products_of_the_same_factors_are_equal():
    m, n = map(symbol, NAMES)
    assert (m * 4) * ((n + 1) // 2) * 3 == 2 * ((n + 1) // 2) * (m * 6)
    assert (m * 12 // 4, m * 0, m * 1 + 0) == (3 * m, 0, m)


@pytest.mark.parametrize(
    "text",
    ["", "n +", "open('x')", "n.real", "[n]", "abs()", "min(n)", "1 < n < 3", "n\0", "-" * 100_000 + "1"],
    ids=len,
)
def test_what_is_not_arithmetic_is_refused(text):
    with pytest.raises(ValueError, match="is not arithmetic on sizes"):
        parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4 % n == 0", False),
        ("not 4 // n > 1", False),
        ("n == 0 or 4 % n == 0", True),
        ("not (n != 0 and 4 % n == 0)", True),
        ("n < 3 or torch._sym_sqrt(n - 3) > 1", True),
    ],
)
def test_a_comparison_that_cannot_be_computed_is_false(text, expected):
    assert holds(text, {"n": 0}) is expected


def test_the_sizes_of_format_2_are_read():
    call = {"function": "dense", "moved_bytes": 8}
    fields = sizes_as_text(
        {
            "calls": [{**call, "extents": {"m": ["Mul", "2d", ["Add", "n", 1]]}, "flops": ["Min", "n", 3]}],
            "variants": {"dense": [{"up_to": 32}, {"up_to": None}]},
            "storages": [["FloorDiv", ["Sub", 7, "n"], ["FloorMod", "n", 2]]],
            "derived_axes": {"total": {"": 1, "past": 2}},
            "not_negative": [{"": -1, "n": -2, "past": 1}],
            "conditions": ["axis_2d % 2 == 0 or axis_my_axis_0 > 1"],
        }
    )
    assert fields == {
        "calls": [{**call, "extents": {"m": "'2d' * (n + 1)"}, "flops": "min(n, 3)"}],
        "variants": {"dense": [{"when": "m <= 32"}, {"when": "1"}]},
        "storages": ["(7 - n) // (n % 2)"],
        "derived_axes": {"total": "2 * past + 1"},
        "not_negative": ["past - 2 * n - 1"],
        "conditions": ["'2d' % 2 == 0 or my_axis_0 > 1"],
    }
    assert inequality_text(fields["not_negative"][0]) == "past to be at least 2 * n + 1"
