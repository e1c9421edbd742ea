"""Constant folding, against float64 NumPy rounded once."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, te

from tcsched._compiler.graph.bit_fields import PACK, UNPACK, pack, unpack
from tcsched._compiler.graph.exprs import as_constant, is_constant
from tcsched._compiler.transform.constants import fold_constants
from tcsched._compiler.transform.numpy_operators import EXACT, FLOAT_ONLY, MOVES
from tests.compiler.frontend.support import normal, on_cpu, operators

R = relax.op


def module_of(make, *params):
    builder = relax.BlockBuilder()
    with builder.function("main", list(params)):
        with builder.dataflow():
            result = builder.emit_output(make(builder))
        builder.emit_func_output(result)
    return builder.get()


def folded(make):
    body = fold_constants(module_of(make))["main"].body
    values = {binding.var: binding.value for block in body.blocks for binding in block.bindings}
    result = values.get(body.body, body.body)
    assert is_constant(result), result
    return result.value.numpy()


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("make", "right"),
    [
        (lambda ones: R.sum(ones, 1), 8192),
        (lambda ones: R.mean(ones, 1), 1),
        (lambda ones: R.matmul(ones, R.permute_dims(ones)), 8192),
        (lambda ones: R.max(R.cumsum(ones, 1)), 8192),
        (lambda ones: R.nn.softmax(ones, 1), 2**-13),
        (lambda ones: R.nn.conv1d(*[R.expand_dims(ones, 1)] * 2), 8192),
    ],
    ids=["sum", "mean", "matmul", "cumsum", "softmax", "conv"],
)
def test_a_long_half_precision_sum_does_not_stall(dtype, make, right):
    result = folded(lambda _: make(as_constant(np.ones((2, 8192), dtype))))
    assert result.dtype == dtype
    assert (result.astype(np.float64) == right).all()


def test_variance_does_not_cancel():
    x = (1000 + normal(1, 2, 64, scale=0.1)).astype(np.float32)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(folded(lambda _: R.variance(as_constant(x), 2)), wide.var(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "right"),
    [
        (R.nn.relu, [np.nan, 0]),
        (lambda x: R.clip(x, -1, 1), [np.nan, -1]),
        (lambda x: R.maximum(x, R.flip(x, 0)), [np.nan, np.nan]),
        (R.sign, [np.nan, -1]),
        (R.min, np.nan),
        (lambda x: R.max(R.strided_slice(x, [0], [1], [2])), -np.inf),
    ],
)
def test_nan_and_infinities_pass_through(make, right):
    np.testing.assert_array_equal(folded(lambda _: make(as_constant(np.array([np.nan, -np.inf], "f")))), right)


def test_arithmetic_is_not_simplified():
    x, large = as_constant(np.array([1], "f")), as_constant(np.array(2**25, "f"))
    assert folded(lambda _: (x + large) - large) == 0


_BINARY = "add subtract multiply divide power maximum minimum equal not_equal less less_equal greater greater_equal"
_UNARY = "negative abs square sqrt rsqrt exp log sin cos tanh floor ceil round sigmoid erf flatten sinh cosh atan asinh"
_INDICES = as_constant(np.array([[2, 0]]))
CALLS = {
    **{name: getattr(R, name) for name in _BINARY.split()},
    **{name: lambda x, _, name=name: getattr(R, name)(x) for name in _UNARY.split()},
    **{
        name: lambda x, _, name=name: getattr(R, name)(x, [-1, 0], keepdims=name < "p")
        for name in ("sum", "prod", "max", "min", "mean", "variance", "std")
    },
    **{name: lambda x, y, name=name: getattr(R, name)(x < y, x + x > y) for name in EXACT if "logical_" in name},
    **{name: lambda x, _, name=name: getattr(R, name)(R.sigmoid(-x)) for name in ("tan", "asin", "acos", "atanh")},
    "acosh": lambda x, _: R.acosh(R.exp(x)),
    "atan2": lambda x, y: R.atan2(x - y, y),
    "sign": lambda x, y: R.sign(x - y),
    "logical_not": lambda x, y: R.logical_not(x < y),
    "reshape": lambda x, _: R.reshape(x, (4, -1)),
    "expand_dims": lambda x, _: R.expand_dims(x, [0, -1]),
    "squeeze": lambda x, _: R.squeeze(R.expand_dims(x, 1)),
    "nn.batch_flatten": lambda x, _: R.nn.batch_flatten(x),
    "permute_dims": lambda x, _: R.permute_dims(x, [2, 0, 1]),
    "broadcast_to": lambda _, y: R.broadcast_to(y, (5, 3, 4)),
    "concat": lambda x, y: R.concat([x, x + y], -2),
    "strided_slice": lambda x, _: R.strided_slice(x, [2, 1], [-1, 1], [-9, 99], [-2, 1]),
    "take": lambda x, _: R.take(x, _INDICES, 1),
    "where": lambda x, y: R.where(x < y, x, y),
    "full": lambda x, _: R.full((2, 3), R.max(x), "int32"),
    "zeros": lambda *_: R.zeros((2, 1), "bool"),
    "ones": lambda *_: R.ones((2, 1), "float16"),
    "astype": lambda x, y: R.astype(x - y, "int32"),
    "cumsum": lambda x, _: R.cumsum(x, 1),
    "nn.relu": lambda x, y: R.nn.relu(x - y),
    "clip": lambda x, _: R.clip(x, 0.7, 2),
    "matmul": lambda x, y: R.matmul(x, R.permute_dims(y)),
    "split": lambda x, _: R.split(x, 2, 2)[1],
    "tril": lambda x, _: R.tril(x, 1),
    "argmax": lambda x, _: R.argmax(x, 1),
    "argmin": lambda x, _: R.argmin(x, 1),
}


def test_every_numpy_operator_has_a_case():
    assert {*MOVES, *EXACT, *FLOAT_ONLY} <= {*CALLS, PACK, UNPACK}


def test_bit_fields_are_folded_low_bits_first():
    """TVM has no such operators to compare with."""
    values, octets = np.int8([[1, -2, 7]]), np.uint8([[0xE1, 0x07]])
    assert folded(lambda _: pack(as_constant(values), 4, 2)).tolist() == octets.tolist()
    assert folded(lambda _: unpack(as_constant(octets), 4, 3, is_signed=True)).tolist() == values.tolist()
    assert folded(lambda _: unpack(as_constant(octets), 4, 3)).tolist() == [[1, 14, 7]]


@pytest.mark.slow
@settings(max_examples=2, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_folding_gives_what_running_gives(seed):
    arrays = [abs(normal(*shape, seed=seed)) * 2 + 0.1 for shape in ((2, 3, 4), (3, 4))]
    params = [
        relax.Var(name, relax.TensorType(array.shape, "float32")) for name, array in zip("xy", arrays, strict=True)
    ]
    run = on_cpu(module_of(lambda _: relax.Tuple([call(*params) for call in CALLS.values()]), *params))
    for (name, call), right in zip(CALLS.items(), run(*arrays), strict=True):
        found = folded(lambda _, call=call: call(*map(as_constant, arrays)))
        assert (name, found.dtype, found.shape) == (name, right.dtype, right.shape)
        np.testing.assert_allclose(found, right, rtol=1e-5, atol=1e-6, err_msg=name)


def test_an_importers_own_function_is_folded():
    def doubled(x):
        return te.compute(x.shape, lambda i: x[i] * 2)

    assert folded(lambda builder: builder.emit_te(doubled, as_constant(np.arange(3)))).tolist() == [0, 2, 4]


def test_a_large_mask_does_not_go_into_the_library():
    row = as_constant(np.arange(4096))
    mod = fold_constants(module_of(lambda _: R.less_equal(row, R.expand_dims(row, 1))))
    assert [name for name in operators(mod) if name] == ["less_equal"]
