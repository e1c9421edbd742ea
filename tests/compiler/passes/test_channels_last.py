"""Whatever stands between its convolutions, a network changes layout only at its input and its output."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, te

from tcsched._compiler.check.references import execute
from tcsched._compiler.graph.exprs import dims_of
from tcsched._compiler.passes import prepare
from tests.compiler.passes.models import const, model, named, nn, op, operators, reals


def weights(*shape, seed=0):
    return const(reals(*shape, dtype="float32", seed=seed) / 4)


def conv(x, channels=8, **options):
    x = named(x)
    rank = x.ty.ndim - 2
    weight = weights(channels, dims_of(x)[1] // options.get("groups", 1), *[3] * rank)
    return named(getattr(nn, f"conv{rank}d")(x, weight, padding=1, **options))


def spatial(x):
    return list(range(2, x.ty.ndim))


def per_channel(x, seed=0):
    return weights(8, *[1] * len(spatial(x)), seed=seed)


def exported_group_norm(x):
    grouped = op.reshape(x, [dims_of(x)[0], 2, -1])
    return op.reshape(nn.instance_norm(grouped, weights(2), weights(2, seed=1), 1, [2]), dims_of(x)) * per_channel(x)


def layer_norm_of_channels(x):
    centred = named(x - op.mean(x, 1, keepdims=True))
    deviation = op.sqrt(op.mean(op.power(centred, const(2, "float32")), 1, keepdims=True) + const(1e-6, "float32"))
    return per_channel(x) * (centred / deviation) + per_channel(x, 1)


def convnext(x):
    rank = x.ty.ndim
    pixels = op.permute_dims(conv(x, groups=8), [0, *spatial(x), 1])
    pixels = op.matmul(nn.gelu(nn.layer_norm(pixels, weights(8), weights(8, seed=1), -1)), weights(8, 8)) * weights(8)
    return x + op.permute_dims(pixels, [0, rank - 1, *range(1, rank - 1)])


def squeeze_excite(x):
    gate = op.sigmoid(op.matmul(op.mean(x, spatial(x)), weights(8, 8)))
    return x * op.expand_dims(gate, spatial(x))


def split_and_concat(x):
    parts = named(op.split(x, [2, 5], 1))
    return op.concat([parts[2], conv(parts[1]), parts[0]], 1)


def as_tokens(x):
    batch, channels, *image = dims_of(x)
    tokens = op.permute_dims(op.reshape(x, [batch, channels, -1]), [0, 2, 1])
    return op.reshape(op.permute_dims(op.matmul(tokens, weights(8, 8)), [0, 2, 1]), [batch, channels, *image]) + x


def written_in_tir(x):
    def sum_of_neighbours(image):
        tap = te.reduce_axis((0, 2))
        shape = [*image.shape[:-1], image.shape[-1] - 1]
        doubled = te.compute(image.shape, lambda *index: image[index] * 2, name="doubled")
        return te.compute(shape, lambda *index: te.sum(doubled[(*index[:-1], index[-1] + tap)], tap), name="total")

    return relax.BlockBuilder.current().emit_te(sum_of_neighbours, x)


def pool(kind, x, *args, **options):
    return getattr(nn, f"{kind}_pool{x.ty.ndim - 2}d")(x, *args, **options)


def padded(mode):
    return lambda x: nn.pad(x, [0, 0, 0, 0, *[1, 2] * len(spatial(x))], mode, 1.5)


BETWEEN = {
    "group_norm": lambda x: nn.silu(nn.group_norm(x, weights(8), weights(8, seed=1), 4, 1, spatial(x))),
    "instance_norm": lambda x: nn.instance_norm(x, weights(8), weights(8, seed=1), 1, spatial(x)),
    "exported_group_norm": exported_group_norm,
    "layer_norm_of_channels": layer_norm_of_channels,
    "convnext": convnext,
    "squeeze_excite": squeeze_excite,
    "spatial_gate": lambda x: x * op.sigmoid(conv(op.concat([op.mean(x, 1, True), op.max(x, 1, True)], 1), 1)),
    "split_and_concat": split_and_concat,
    "as_tokens": as_tokens,
    "written_in_tir": written_in_tir,
    "slice": lambda x: op.strided_slice(x, [1, spatial(x)[-1]], [1, 0], [7, 4], [1, 2]),
    "take": lambda x: op.take(op.take(x, const([3, 0, 0, 1]), -1), const([7, 1, 2]), 1),
    "flip_repeat_tile": lambda x: op.tile(op.repeat(op.flip(x, 1), 2, 2), [2]),
    "softmax": lambda x: nn.softmax(x, 1),
    "pools": lambda x: pool("avg", named(pool("max", x, 2)), 2, padding=1),
    "pyramid": lambda x: op.concat([x, op.broadcast_to(conv(op.mean(x, spatial(x), True)), dims_of(x))], 1),
    "grouped": lambda x: conv(x, groups=2),
    **{f"{mode}_pad": padded(mode) for mode in ("constant", "reflect", "replicate", "circular")},
}
IMAGE = (2, 4, 5, 6)


def check(body, shape, transposes=2, declared=None):
    x = reals(*shape, dtype="float32")
    mod = model(body, (declared or shape, "float32"))
    moved = prepare(mod)
    assert operators(moved).count("permute_dims") == transposes
    (found,), (right,) = on_cpu(moved, x), on_cpu(mod, x)
    np.testing.assert_allclose(found, right, atol=1e-4 * abs(right).max())


def on_cpu(mod, x):
    return execute(tvm.compile(mod, tvm.target.Target({"kind": "llvm", "opt-level": 0})), tvm.cpu(), [x])


@pytest.mark.parametrize("name", BETWEEN)
def test_an_image_stays_channels_last(name):
    mod = model(lambda x: conv(BETWEEN[name](conv(x))), (IMAGE, "float32"))
    assert operators(prepare(mod)).count("permute_dims") == 2


def test_it_keeps_its_values():
    def network(x):
        for name in ("exported_group_norm", "split_and_concat", "as_tokens", "written_in_tir", "take", "slice"):
            x = BETWEEN[name](conv(x))
        return x

    check(network, IMAGE)


@pytest.mark.full
@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.parametrize(
    ("shape", "declared"),
    [
        (IMAGE, None),
        ((2, 4, 7), None),
        ((2, 4, 3, 4, 5), None),
        ((1, 4, 5, 6), None),
        (IMAGE, ("batch", 4, 5, 6)),
        (IMAGE, ("batch", 4, "height", "width")),
    ],
    ids=["2d", "1d", "3d", "one image", "dynamic batch", "dynamic image"],
)
def test_images_of_any_rank_and_size(name, shape, declared):
    check(lambda x: conv(BETWEEN[name](conv(x))), shape, declared=declared)


def test_a_layer_norm_of_channels_becomes_one_operator():
    assert "nn.layer_norm" in operators(prepare(model(lambda x: layer_norm_of_channels(conv(x)), (IMAGE, "float32"))))


def test_a_layer_norm_of_a_whole_image_has_its_weights_transposed():
    check(lambda x: conv(nn.layer_norm(conv(x), weights(8, 5, 6), weights(8, 5, 6, seed=1), [1, 2, 3])), IMAGE)


def test_an_input_is_transposed_once_for_all_that_read_it():
    check(lambda x: op.concat([conv(x), conv(nn.max_pool2d(x, 3, padding=1)), x], 1), IMAGE)


def test_a_dense_layer_reads_a_flattened_image_as_it_lies():
    check(lambda x: op.matmul(op.reshape(conv(x), [2, 240]), weights(240, 3)), IMAGE, transposes=1)


def channel_shuffle(x):
    return op.reshape(op.permute_dims(op.reshape(x, [2, 2, 4, 5, 6]), [0, 2, 1, 3, 4]), [2, 8, 5, 6])


def depth_to_space(x):
    return op.reshape(op.permute_dims(op.reshape(x, [2, 2, 2, 2, 5, 6]), [0, 3, 4, 1, 5, 2]), [2, 2, 10, 12])


@pytest.mark.parametrize("shuffle", [channel_shuffle, depth_to_space])
def test_a_shuffle_is_the_only_transpose_between_two_convolutions(shuffle):
    check(lambda x: conv(nn.relu(shuffle(conv(x)))), IMAGE, transposes=3)


@settings(max_examples=8)
@given(st.permutations([2, 2, 2, 5, 2, 3, 1, 1]), st.sets(st.integers(1, 7), max_size=4))
def test_any_reshape_of_an_image_keeps_its_order(factors, cuts):
    x = reals(*IMAGE, dtype="float32")
    shape = [int(np.prod(part)) for part in np.split(factors, sorted(cuts))]
    kernel = const(np.eye(4, dtype="float32").reshape(4, 4, 1, 1))
    mod = model(lambda x: op.cumsum(op.reshape(named(nn.conv2d(x, kernel)), shape), -1), x)
    np.testing.assert_allclose(on_cpu(prepare(mod), x)[0], x.reshape(shape).cumsum(-1), atol=1e-5)
