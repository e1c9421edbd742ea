"""Strided views, against NumPy moving real elements."""

import math

import numpy as np
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._compiler.graph.exprs import dims_of, op_name, with_axes
from tcsched._compiler.graph.products import Product
from tcsched._compiler.graph.rewrite import inspect
from tcsched._compiler.graph.views import views_into
from tests.compiler.passes.models import model, named, op

SHAPES = [(2, 3, 4), (6, 4), (4, 6), (2, 12), (24,), (2, 2, 6), (1, 3, 8)]


def moved(random, x, array):
    axis = random.randrange(array.ndim)
    kind = random.choice(["reshape", "permute", "slice", "repeat", "broadcast"])
    if kind == "reshape":
        factor = random.choice([size for size in range(1, array.size + 1) if array.size % size == 0])
        return op.reshape(x, (factor, array.size // factor)), array.reshape(factor, -1)
    if kind == "permute":
        order = random.sample(range(array.ndim), array.ndim)
        return op.permute_dims(x, order), array.transpose(order)
    if kind == "slice":
        start, step = random.randrange(array.shape[axis]), random.choice([1, 2])
        return op.strided_slice(x, [axis], [start], [99], [step]), array.take(
            range(start, min(array.shape[axis], 99), step), axis
        )
    if kind == "repeat":
        return op.repeat(x, 2, axis), array.repeat(2, axis)
    return op.broadcast_to(x, (2, *array.shape)), np.broadcast_to(array, (2, *array.shape))


def value_of(product, factors):
    return product.coefficient * math.prod(factors[key] ** power for key, power in product.powers)


def offsets(view, factors=None):
    found = np.array(view.offset)
    for extent, stride in (pair for axis in view.axes for pair in axis):
        found = np.add.outer(found, np.arange(value_of(extent, factors)) * value_of(stride, factors))
    return found.reshape([value_of(extent, factors) for extent in view.shape])


def views_of_operand(mod):
    """Of the model's last operator, which is a negation."""
    found = []

    def look(graph, var, call):
        if op_name(call) == "negative":
            found.extend(views_into(graph, call.args[0]))

    inspect(mod, look)
    return found


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_a_view_reaches_the_elements_that_the_operators_would(random):
    shape = random.choice(SHAPES)
    arrays = [np.arange(24).reshape(shape)]

    def body(x):
        for _ in range(random.randint(1, 4)):
            call, array = moved(random, x, arrays[-1])
            x = named(call)
            arrays.append(array)
        return op.negative(x)

    found = [view for _, view in views_of_operand(model(body, (shape, "int64")))]
    assert len(found) == len(arrays)
    assert found[-1].is_dense
    assert found[-2] is not None  # one operator on a dense tensor is always a view
    for view, source in zip(found, arrays, strict=True):
        if view is not None:
            np.testing.assert_array_equal(source.ravel()[offsets(view)], arrays[-1])


def random_size(random, axes, depth=3):
    if not depth or random.random() < 0.2:
        return random.choice([*axes, *axes, *(tvm.tirx.IntImm("int64", number) for number in (1, 2, 4, 8))])
    left, right = (random_size(random, axes, depth - 1) for _ in range(2))
    divisor = random.choice([*axes, 2, 8])
    return random.choice([left * right, left * right, left + right, left - right, left // divisor, left % divisor])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_a_static_quotient_holds_at_every_size(random):
    axes = [tvm.tirx.Var(name, "int64") for name in "mn"]
    first, second, third = (random_size(random, axes) for _ in range(3))
    for whole, part in [(first, second), (first * second * 6, second * first), (first * third + first, first)]:
        quotient = Product.of(whole).divided_by(Product.of(part))
        for sizes in ({"m": m, "n": n} for m, n in [(1, 1), (2, 9), (10, 16), (17, 3)]) if quotient else ():
            dividend, divisor = with_axes(whole, sizes), with_axes(part, sizes)
            assert dividend % divisor == 0 if divisor else dividend == 0
            assert quotient.static is None or dividend == quotient.static * divisor


def test_products_are_equal_however_they_are_spelt():
    b, n = (tvm.tirx.Var(name, "int64") for name in "bn")
    assert Product.of(12 * n + 12, b) == Product.of(b * n + b, 12) == Product.of(b * (n + 1) * 768 // 64)
    assert Product.of(b * n * 768 // (b * 64)) == Product.of(n, 12)
    assert Product.of(n % 8) not in (Product.of(1), Product.of(n))
    assert Product.of(n) != Product.of(tvm.tirx.Var("n", "int64"))
    assert Product.of(n).divided_by(Product.of(2)) is None


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_a_view_of_dynamic_axes_holds_at_every_size(random):
    """The tensors hold b × n × 6 elements, whose factors are regrouped and reordered."""
    steps = []

    def body(x):
        factors = [*dims_of(x)[:2], 2, 3]
        for _ in range(random.randint(1, 3)):
            if random.random() < 0.3:
                random.shuffle(factors)
            cut, order = random.randint(0, 2), random.sample(range(3), 3)
            groups = [factors[:cut], factors[cut : cut + 1], factors[cut + 1 :]]
            x = named(op.permute_dims(op.reshape(x, [math.prod(group) for group in groups]), order))
            factors = [factor for axis in order for factor in groups[axis]]
            steps.append(([math.prod(group) for group in groups], order))
        return op.negative(x)

    mod = model(body, (("b", "n", 6), "int64"))
    found, axes = views_of_operand(mod), dims_of(mod["main"].params[0])[:2]
    assert found[-3][1] is not None
    for sizes in ({"b": b, "n": n} for b, n in [(1, 1), (2, 3), (3, 2), (1, 6), (5, 5)]):
        arrays = [np.arange(sizes["b"] * sizes["n"] * 6)]
        for shape, order in steps:
            arrays.append(arrays[-1].reshape([with_axes(dim, sizes) for dim in shape]))
            arrays.append(arrays[-1].transpose(order))
        factors = {key: sizes[axis.name] for axis in axes for key, _ in Product.of(axis).powers}
        for (_, view), source in zip(found, arrays, strict=True):
            if view is not None:
                np.testing.assert_array_equal(source.ravel()[offsets(view, factors)], arrays[-1])
