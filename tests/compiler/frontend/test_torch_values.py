"""PyTorch programs of the kinds that importers get wrong in silence, compiled and run in the emulator."""

import numpy as np
import pytest

import tcsched
from tests.compiler.frontend.support import assert_all_close, normal

torch = pytest.importorskip("torch")
functional = torch.nn.functional

from tests.compiler.frontend.torch_support import check, compiled, exported, in_pytorch  # noqa: E402

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.5, 0.5, 1.5, 2.5, -3, 1e-7], "float32")


def test_resizing(tmp_path):
    def function(ramp, image):
        return (
            functional.interpolate(ramp[..., :3], 5),
            functional.interpolate(ramp[..., :8], scale_factor=0.6, mode="linear"),
            functional.interpolate(ramp, 25),
            functional.interpolate(ramp, 25, mode="nearest-exact"),
            functional.interpolate(image, (4, 13), mode="bilinear", antialias=True),
            functional.interpolate(image, scale_factor=0.45, mode="bicubic", antialias=True),
            functional.interpolate(image, (1, 5), mode="bicubic", align_corners=True),
        )

    nearest, linear, *_ = check(tmp_path, function, np.arange(13, dtype="float32")[None, None], normal(1, 2, 11, 9))
    assert nearest.ravel().tolist() == [0, 0, 1, 1, 2]
    np.testing.assert_allclose(linear.ravel(), [1 / 3, 2, 11 / 3, 16 / 3], rtol=1e-6)


def test_a_transposed_convolution_takes_its_output_size(tmp_path):
    layer = torch.nn.ConvTranspose2d(1, 2, 3, stride=2, padding=1).requires_grad_(False)
    (result,) = check(tmp_path, lambda x: layer(x, output_size=(4, 4)), normal(1, 1, 2, 2))
    assert result.shape == (1, 2, 4, 4)


def test_indexing_and_index_assignment(tmp_path):
    fixed = torch.tensor([True, False, True])

    def function(x, at, row):
        columns, cache, masked, summed, counted, sliced = (x.clone() for _ in range(6))
        columns[:, at] = row
        cache[:, :, at[:2]] = x[:, :, :2] * 2
        masked[x > 0] = -1.0
        summed.index_put_((at[:, None] * 0, at), row, accumulate=True)
        counted[fixed] = x[1:] + 1
        sliced[1, ::2, 1:3] *= 3
        return x[torch.arange(3), at], x[at, :, at], x[fixed], columns, cache, masked, summed, counted, sliced

    x = normal(3, 5, 4)
    picked, *_ = check(tmp_path, function, x, np.array([-1, 0, 2]), normal(4))
    np.testing.assert_array_equal(picked[0], x[0, -1])


@pytest.mark.full
def test_an_assignment_through_a_mask_takes_a_value_for_each_true_element(tmp_path):
    def function(x, mask, rows):
        return x.index_put((mask,), rows), x.masked_scatter(mask[:, None], rows)

    check(tmp_path, function, normal(4, 3), np.array([False, True, False, True]), normal(2, 3))


def test_integers_and_booleans(tmp_path):
    def function(x, y, small):
        flags = x > 0
        return (
            (x[:4] > -99).cumsum(0),
            *(flags.any(), flags.all(), flags.sum(), flags + (y > 0), flags < (y > 0), flags.int().argmin()),
            *(torch.div(x, 2, rounding_mode="floor"), torch.div(x, y, rounding_mode="trunc"), x % y, x.fmod(y), x / y),
            *(x**5, x ** y.abs(), 2 ** y.abs(), x & y, x | 3, x ^ y, ~x, x << y.abs(), x >> 70, x.clamp(-1.5, 2)),
            *((small + small) // 2, small.sum(), small * 0.5, small.amax(), small.sort(descending=True)[0]),
            *(small.to(torch.uint8) - 1, x.sqrt(), torch.cat([torch.tensor([]), x[None]], -2)),
        )

    x, y = np.array([7, -7, 0, 5, -1, 1001]), np.array([2, 2, -3, -5, 1, 4])
    counts, *_ = check(tmp_path, function, x, y, np.array([100, -128, 127, -3], "int8"))
    assert counts.tolist() == [1, 2, 3, 4]


def test_a_layer_norm_gives_its_statistics(tmp_path):
    x = normal(3, 6)
    _, mean, inverse = check(tmp_path, lambda x: torch.native_layer_norm(x, [6], None, None, 0.0), x)
    np.testing.assert_allclose([mean[:, 0], inverse[:, 0]], [x.mean(1), 1 / x.std(1)], rtol=1e-5)


def test_a_half_batch_norm_whose_statistics_are_inputs(tmp_path):
    arrays = normal(2, 3, 4), normal(3), abs(normal(3, seed=1)), normal(3, seed=2), normal(3, seed=3)
    check(tmp_path, functional.batch_norm, *(array.astype("float16") for array in arrays), tolerance=2e-3)


def test_attention_within_a_window(tmp_path):
    distance = torch.arange(8)[:, None] - torch.arange(8)

    def function(x):
        return functional.scaled_dot_product_attention(x, x, x, (distance >= 0) & (distance < 3))

    check(tmp_path, function, normal(1, 2, 8, 4))


def test_halves_are_computed_in_float32_and_rounded_once(tmp_path):
    weight = torch.ones(1, 8192, dtype=torch.float16)

    def function(x):
        return (
            *(x * 0 + weight.sum(1), functional.normalize(x, dim=0), x.norm(), x.var(), x.logsumexp(0)),
            *(x * 1e-8 * 1e3, x / 1e5, (x + 2048) - 2048, torch.add(x, x, alpha=1e-3), x**-2, x.lerp(-x, 0.3)),
        )

    total, unit, norm, *_ = check(tmp_path, function, np.array([300, 400, 0.5], "float16"), tolerance=1e-3)
    assert (total[0], unit[0], norm) == (8192, np.float16(0.6), 500)


def test_variance_does_not_cancel(tmp_path):
    def function(x):
        return functional.group_norm(x, 2), functional.instance_norm(x), functional.layer_norm(x, [6]), x.std(2)

    x = 1000 + normal(2, 4, 6, scale=0.1)
    exact = [each.astype("float32") for each in in_pytorch(function, x.astype("float64"))]
    assert_all_close(compiled(exported(function, x), tmp_path)(x), exact, 5e-3)  # float32 steps by 6e-5 at 1000


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.full), "float16"])
def test_nan_and_infinities_pass_through(tmp_path, dtype):
    def function(x):
        pairs = x.view(1, 5, 2)
        return (
            *(x.relu(), x.clamp(-1, 1), x.maximum(x.flip(0)), x.sign(), x.round(), x.bool(), x != x, x.isfinite()),
            *(x - x, x * 0, x.expm1(), x.log1p(), x % 2, x // 0.5, functional.elu(x), functional.leaky_relu(x)),
            *(*pairs.max(2), *pairs.min(2), *x.sort(stable=True), *x.cummax(0), x.median(), x.nan_to_num()),
            *(*functional.max_pool1d(pairs, 2, return_indices=True), functional.adaptive_max_pool1d(x[None], 3)),
            *(x[2:3].amax(), pairs.softmax(2), functional.pad(x, (1, 1), value=-torch.inf)),
        )

    check(tmp_path, function, SPECIAL.astype(dtype), tolerance=1e-3 if dtype == "float16" else 1e-6)


def test_an_overflow_under_cast_shows_as_nan(tmp_path):
    identity = torch.eye(8)
    program = exported(lambda x: functional.layer_norm(x @ identity, [8]).relu(), normal(1, 8))
    (result,) = compiled(program, tmp_path, cast="float16")(np.array([[1e5, *[1] * 7]], "float32"))
    assert np.isnan(result).all()


def test_a_bfloat16_linear_is_narrowed_under_cast(tmp_path):
    layer, x = torch.nn.Linear(32, 16).bfloat16().requires_grad_(False), normal(4, 32)
    program = exported(lambda x: layer(x.bfloat16()).float(), x)
    for cast, share in ((None, 0), ("float16", 1)):
        model = tcsched.compile(program, "a100", tmp_path / f"{cast}.so", cast=cast, check={"tensors_0": x})
        assert (model.report["tensor_core_share"], model.report["check"]["outputs"][0]["ok"]) == (share, True)


def test_padding_before_a_strided_convolution(tmp_path):
    weight = torch.from_numpy(normal(2, 1, 3, 3))
    check(tmp_path, lambda x: functional.conv2d(functional.pad(x, (0, 1, 0, 1)), weight, stride=2), normal(1, 1, 6, 6))


@pytest.mark.full
def test_numbers_taken_out_of_tensors(tmp_path):
    def function(x, count):
        return x * (x.max().item() + 1), x + count.item() // 2, x[count[0]], x[: torch.tensor(2).item()]

    check(tmp_path, function, normal(4, 2), np.array([3]))


def test_operators_on_weights_alone_need_no_converter(tmp_path):
    weight = torch.tensor([[2.0, 1.0], [0.5, 3.0]])
    check(tmp_path, lambda x: x @ torch.linalg.inv(weight) + weight.lgamma() + torch.hamming_window(2), normal(2, 2))


@pytest.mark.full
def test_recurrent_layers(tmp_path):
    lstm, gru = torch.nn.LSTM(3, 2).requires_grad_(False), torch.nn.GRU(2, 2).requires_grad_(False)
    check(tmp_path, lambda x: gru(lstm(x)[0]), normal(2, 1, 3))


def test_tensors_with_no_elements(tmp_path):
    def function(x, nothing):
        return (
            x[:0],
            torch.cat([nothing, x]),
            nothing.sum(0),
            (nothing > 0).any(),
            nothing.mT @ nothing,
            x[nothing.long()],
        )

    check(tmp_path, function, normal(2, 3), normal(0, 3))


def test_lengths_that_depend_on_data(tmp_path):
    def function(x):
        kept = x[x[:, 0] > 0]
        return x.nonzero(), x.masked_select(x[0] > 0), kept @ x.T, kept.sum(0), x[:, x[0] > 0] * 2, *torch.where(x > 0)

    x = normal(4, 3).round()
    check(tmp_path, function, x, others=[(x * 0,), (abs(x) + 1,)])


def test_a_true_division_that_pytorch_recorded_as_integers_is_refused(tmp_path, monkeypatch):
    class Half(torch.nn.Module):
        def forward(self, x):
            return x / 2

    program = torch.export.export(Half(), (torch.arange(4),))
    (division,) = (node for node in program.graph.nodes if node.op == "call_function")
    division.meta["val"] = division.meta["val"].long()  # as PyTorch 2.6 does, each time that it traces
    monkeypatch.setattr(type(program), "run_decompositions", lambda self, *_, **__: self)
    with pytest.raises(tcsched.TcschedError, match="true division as int64"):
        tcsched.compile(program, "a100", tmp_path / "half.so")
