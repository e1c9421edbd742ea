"""Weights that a `te.compute` dequantizes, in MLC's layouts, stay packed. Any other formula is left as it is."""

import numpy as np
import pytest
from tvm import relax, te, tirx

import tcsched
from tests.compiler.frontend.support import on_cpu
from tests.compiler.packed.support import fields, in_words, prepared, scales, sites_of
from tests.compiler.passes import models
from tests.compiler.passes.models import const, model, op

N, K = 16, 64


def as_floats(words, bits, axis, shape, place=lambda position: position):
    per_word = 32 // bits

    def element(*at):
        word = words(*(each // per_word if number == axis else each for number, each in enumerate(at)))
        return (
            (word >> (place(at[axis] % per_word) * bits).astype("uint32")) & tirx.const(2**bits - 1, "uint32")
        ).astype("float16")

    return te.compute(shape, element)


def grouped(words, by_block, bits=4, axis=1, k=K, block_of=lambda at: at // 32, zero=None, **options):
    shape = [words.shape[0], k] if axis else [k, words.shape[1]]
    integers = as_floats(words, bits, axis, shape, **options)
    zero = tirx.const(2 ** (bits - 1) - 1 if zero is None else zero, "float16")

    def element(i, j):
        return (integers[i, j] - zero) * (by_block[i, block_of(j)] if axis else by_block[block_of(i), j])

    return te.compute(shape, element, name="dequantize")


def awq(words, zeros, by_block):
    def transposed(tensor):
        fields = as_floats(tensor, 4, 1, [tensor.shape[0], N], lambda place: place % 2 * 4 + place // 2)
        return te.compute([N, tensor.shape[0]], lambda i, j: fields[j, i])

    integers, zero_points = transposed(words), transposed(zeros)
    return te.compute([N, K], lambda i, j: (integers[i, j] - zero_points[i, j // 32]) * by_block[j // 32, i])


def dequantized(function, *tensors, **options):
    return relax.BlockBuilder.current().emit_te(lambda *given: function(*given, **options), *tensors)


def linear(x, function, *tensors, **options):
    weight = dequantized(function, *tensors, **options)
    return op.matmul(x, weight if options.get("axis") == 0 else op.permute_dims(weight))


def spec_of(function, arrays, are_constant=True, **options):
    """The values are those of TVM's own build of the module."""
    x = np.eye(options.get("k", K), dtype="float16")
    inputs = [x] if are_constant else [x, *arrays]
    mod = model(lambda x, *given: linear(x, function, *(given or map(const, arrays)), **options), *inputs)
    rewritten = prepared(mod)
    np.testing.assert_array_equal(on_cpu(rewritten)(*inputs)[0], models.on_cpu(mod, *inputs)[0])
    return sites_of(rewritten)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "axis", "k", "are_constant"), [(4, 1, 64, False), (4, 0, 64, True), (8, 1, 32, True), (4, 1, 40, True)]
)
def test_group_quantization(bits, axis, k, are_constant):
    blocks = -(-k // 32)
    arrays = [in_words(fields(bits, N, 32 * blocks), bits, "uint32"), scales(N, blocks)]
    arrays = [each if axis else each.T.copy() for each in arrays]
    spec = spec_of(grouped, arrays, are_constant, bits=bits, axis=axis, k=k)
    assert f"weight_dtype=uint{bits},block=32,zero_point={2 ** (bits - 1) - 1}" in spec


@pytest.mark.slow
@pytest.mark.parametrize("are_constant", [True, False])
def test_awq(are_constant):
    arrays = [*(in_words(fields(4, rows, N), 4, "uint32") for rows in (K, 2)), scales(2, N)]
    assert "weight_dtype=uint4,block=32,zero_point=packed" in spec_of(awq, arrays, are_constant)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"place": lambda position: 7 - position}, {"block_of": lambda at: at % 2}, {"zero": 7.5}]
)
def test_another_formula_is_not_taken_for_one(change):
    assert "block" not in spec_of(grouped, [in_words(fields(4, N, K), 4, "uint32"), scales(N, 2)], **change)


def test_parameters_are_read_where_they_are(tmp_path):
    """By an embedding and the projection that is tied to it."""

    def body(ids, words, by_block):
        return linear(op.take(dequantized(grouped, words, by_block), ids, axis=0), grouped, words, by_block)

    inputs = {"x": np.array([5, 199], "int32"), "y": in_words(fields(4, 200, K), 4, "uint32"), "z": scales(200, 2)}
    mod = model(body, *inputs.values())
    library = tcsched.compile(mod, "a100", tmp_path / "model.so", check=inputs)
    assert ([each["implementation"] for each in library.report["ops"]], library.report["launches"]) == (
        ["mma_packed"],
        2,
    )
    assert library.report["memory"]["workspace"] < inputs["y"].nbytes / 2
