"""Each `quantized_decomposed` operator gives PyTorch's own bits, also next to a tie."""

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import prepare
from tests.compiler.frontend.support import normal, on_cpu
from tests.compiler.int8.support import integers

torch = pytest.importorskip("torch")

from tests.compiler.frontend.torch_support import compiled, exported, in_pytorch  # noqa: E402
from tests.compiler.pt2e.support import INT8, REDUCED, UINT8, ops  # noqa: E402

SCALE = 0.0123
INT16, INT32 = (-(2**15), 2**15 - 1, torch.int16), (-(2**30), 2**30, torch.int32)


def around_ties(scale=SCALE):
    """The 7 floats nearest to each point halfway between two steps, in 24 rows."""
    ties = ((np.arange(-300, 300) + 0.5) * scale).astype(np.float32)
    return (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32).reshape(24, -1)


def assert_same_bits(folder, function, *arrays, dynamic=None, others=()):
    run = compiled(exported(function, *arrays, dynamic=dynamic), folder)
    for inputs in (arrays, *others):
        for at, pair in enumerate(zip(run(*inputs), in_pytorch(function, *inputs), strict=True)):
            np.testing.assert_array_equal(*pair, f"output {at}", strict=True)


def test_quantize_multiplies_by_the_inverse_scale(tmp_path):
    def function(x, scale, zero_point):
        known = torch.tensor([SCALE], dtype=torch.float64), torch.tensor([3])
        return [
            *(ops.quantize_per_tensor(x, SCALE, 3, *limits) for limits in (INT8, UINT8, REDUCED, INT16, INT32)),
            ops.quantize_per_tensor(x, SCALE, 200, *INT8),
            ops.quantize_per_tensor(x.half(), SCALE, -5, -127, 127, torch.int8),
            ops.quantize_per_tensor.tensor(x, *known, *UINT8),
            ops.quantize_per_tensor.tensor(x, scale, zero_point, *REDUCED),
            ops.quantize_per_tensor.tensor2(x, scale.float(), zero_point, zero_point - 9, known[1], torch.int8),
        ]

    x = around_ties()
    assert (np.rint(x / np.float32(SCALE)) != np.rint(x * np.float32(1 / SCALE))).any()
    assert_same_bits(tmp_path, function, x, np.array([SCALE]), np.array([-7]))


@pytest.mark.slow
def test_quantize_by_channel_token_and_group(tmp_path):
    def function(x, scales, zero_points):
        by_row = scales[:, None], zero_points[:, None]
        by_group = (each.expand(-1, 7).contiguous() for each in by_row)
        return [
            ops.quantize_per_channel(x, scales, zero_points, 0, *INT8),
            ops.quantize_per_channel(x.T.half(), scales.float(), zero_points, -1, *REDUCED),
            ops.quantize_per_token(x, *by_row, *INT8),
            ops.quantize_per_token(x, *(each.float() for each in by_row), *INT8),
            ops.quantize_per_channel_group(x, *by_group, -8, 7, torch.int8, 25),
            ops.fake_quant_per_channel(x, scales, zero_points, 0, -128, 127),
        ]

    assert_same_bits(tmp_path, function, around_ties(), np.full(24, SCALE), np.arange(-11, 13))


@pytest.mark.slow
def test_dequantize(tmp_path):
    def function(x, unsigned, wide, scales, zero_points):
        known = torch.linspace(0.01, 900, 6), torch.arange(-3, 3)
        by_row = scales[:, None], zero_points[:, None]
        return [
            *(ops.dequantize_per_tensor(x, scale, 3, *INT8, out_dtype=torch.float16) for scale in (SCALE, 900.0)),
            ops.dequantize_per_tensor(x, SCALE, 3, *INT8, out_dtype=torch.bfloat16).float(),
            ops.dequantize_per_tensor(x, SCALE, 3, *INT8, out_dtype=torch.float64),
            ops.dequantize_per_tensor(x, SCALE, 300, *INT8),
            ops.dequantize_per_tensor(unsigned, SCALE, 131, *UINT8),
            ops.dequantize_per_tensor(wide, SCALE, 77, *INT32),
            ops.dequantize_per_tensor.tensor(unsigned, scales[:1], zero_points[:1], *UINT8),
            ops.dequantize_per_tensor.tensor(unsigned, scales[0], zero_points[0].char(), *UINT8),
            ops.dequantize_per_channel(x, *known, 0, *INT8),
            ops.dequantize_per_channel(x, *known, 0, *INT8, out_dtype=torch.float16),
            ops.dequantize_per_channel(x, scales.half(), known[1], 0, *INT8),
            ops.dequantize_per_channel(x, scales, known[1].char(), 0, *INT8),  # the difference wraps around
            ops.dequantize_per_channel(unsigned.T, scales.double(), None, -1, *UINT8),
            ops.dequantize_per_channel(unsigned, scales, zero_points / 3, 0, *UINT8),
            ops.dequantize_per_channel(wide, scales, zero_points, 0, *INT32),
            ops.dequantize_per_token(x, *by_row, *INT8, torch.float32),
            ops.convert_element_type.no_fuse(scales, torch.float16),
        ]

    tensors = (integers(dtype, 6, 40) for dtype in ("int8", "uint8", "int32"))
    assert_same_bits(tmp_path, function, *tensors, abs(normal(6)), np.array([-200, -1, 0, 1, 127, 300]))


@pytest.mark.slow
def test_scales_that_are_chosen_at_run_time(tmp_path):
    def function(x):
        results = []
        for choose, limits in ((ops.choose_qparams, REDUCED), (ops.choose_qparams, INT8), (symmetric, UINT8)):
            chosen = choose.tensor(x, *limits[:2], 2**-12, limits[2])
            steps = ops.quantize_per_tensor.tensor(x, *chosen, *limits)
            results += [*chosen, ops.dequantize_per_tensor.tensor(steps, *chosen, *limits)]
        for choose in (ops.choose_qparams_per_token, ops.choose_qparams_per_token_asymmetric):
            chosen = choose(x, torch.int8)
            steps = ops.quantize_per_token(x, *chosen, *INT8)
            results += [chosen[0], ops.dequantize_per_token(steps, *chosen, *INT8, torch.float32)]
        return [*results, *ops.choose_qparams.tensor(x.half(), *INT8[:2], 1e-7, torch.int8)]

    symmetric, x = ops.choose_qparams_symmetric, normal(3, 5, 40)
    others = [[each] for each in (abs(x) + 1, -abs(x[:1]), 0 * x, x * 1e-6)]
    assert_same_bits(tmp_path, function, x, dynamic=[{0: torch.export.Dim.DYNAMIC}], others=others)


def test_a_weight_that_was_left_in_floats_is_quantized_on_import():
    weight, scales = torch.from_numpy(around_ties()), torch.full((24,), SCALE, dtype=torch.float64)

    def function(x):
        by_channel = ops.quantize_per_channel(weight, scales, torch.zeros(24).long(), 0, *INT8)
        return x + ops.quantize_per_tensor(weight, SCALE, 0, *INT8), x + by_channel

    x = np.zeros(weight.shape, np.int8)
    np.testing.assert_array_equal(on_cpu(prepare(load_model(exported(function, x))))(x), in_pytorch(function, x))


def test_a_model_that_was_prepared_but_not_converted_is_told_so():
    with pytest.raises(Refused, match=r"fake_quantize.*convert_pt2e"):
        load_model(exported(lambda x: torch.fake_quantize_per_tensor_affine(x, SCALE, 0, -128, 127), normal(3)))
