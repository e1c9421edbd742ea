"""Imported pools, norms and arg-max are operators that the fallback defines, and no TIR function of an importer's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import cast_to_float16, prepare
from tests.compiler.frontend import onnx_support
from tests.compiler.frontend.support import Net, normal, operators
from tests.compiler.frontend.torch_support import check, exported

DYNAMIC = torch.export.Dim.DYNAMIC


def pools(x):
    return (
        *functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        *functional.adaptive_max_pool2d(x, (3, 2), return_indices=True),
        functional.adaptive_avg_pool2d(x, (2, 3)),
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        functional.avg_pool2d(x, 2, divisor_override=3),
    )


@pytest.mark.slow
def test_pools_that_relax_cannot_state_take_any_image_size(tmp_path):
    x, other = normal(1, 2, 8, 7), normal(1, 2, 5, 10).round()  # which has ties
    other[0, 0, 2, 3], other[0, 1] = np.nan, -np.inf
    dynamic = [{2: DYNAMIC, 3: DYNAMIC}]
    assert "call_tir" not in operators(load_model(exported(pools, x, dynamic=dynamic)))
    check(tmp_path, pools, x, dynamic=dynamic, others=[[other]])


def test_such_pools_stay_channels_last_between_convolutions(tmp_path):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 2, 1)

        def forward(self, x):
            maxima, offsets = functional.adaptive_max_pool2d(self.first(x), (4, 3), return_indices=True)
            return self.second(functional.adaptive_avg_pool2d(maxima + offsets, (3, 2)))

    x = normal(1, 2, 7, 5)
    assert operators(prepare(load_model(exported(Network(), x)))).count("permute_dims") == 2
    check(tmp_path, Network(), x)


def test_a_pool_of_an_image_whose_size_is_worked_out_in_floats(tmp_path):
    def body(x):
        return functional.adaptive_max_pool2d(functional.interpolate(x, scale_factor=1.7), (3, 2))[0]

    check(tmp_path, body, normal(1, 2, 6, 7), dynamic=[{2: DYNAMIC}], others=[[normal(1, 2, 11, 7)]])


def test_a_bfloat16_pool_is_widened_with_the_rest_of_its_model():
    program = torch.export.export(nn.AdaptiveMaxPool1d(3), (torch.zeros(1, 2, 7, dtype=torch.bfloat16),))
    assert operators(cast_to_float16(load_model(program)))[:3] == ["astype", "max_pool", "astype"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_norms_of_dynamic_rows_and_of_weights_that_broadcast(tmp_path, dtype):
    net = Net(opset=23)
    x = net.input("x", normal(2, 3, 5, dtype=dtype), [2, "rows", 5])
    weight, shapes = normal(5, dtype=dtype), {"x": "2xrowsx5"}
    outputs = [net.op(op, x, weight, axis=axis) for op in ("RMSNormalization", "LayerNormalization") for axis in (1, 2)]
    names = operators(load_model(net.model(*outputs), shapes))
    assert (names.count("nn.rms_norm"), names.count("nn.layer_norm")) == (2, 2)
    wide = normal(2, 7, 5, dtype=dtype)
    found = onnx_support.compiled(net.model(*outputs), tmp_path, shapes=shapes)({"x": wide})
    for result, (centres, axes) in zip(found, [(c, a) for c in (0, 1) for a in ((1, 2), (2,))], strict=True):
        centred = wide - centres * wide.mean(axes, keepdims=True)
        np.testing.assert_allclose(
            result, centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5) * weight, atol=1e-5
        )


def test_the_first_and_the_last_position_of_an_extreme(tmp_path):
    net = Net()
    x = net.input("x", np.float32([[1, 3, 3, 0, 0], [2, 2, 2, 2, 2]]), [2, "n"])
    outputs = [net.op(op, x, axis=1, select_last_index=last) for op in ("ArgMax", "ArgMin") for last in (0, 1)]
    assert {"argmax", "argmin"} <= set(operators(load_model(net.model(*outputs), {"x": "2xn"})))
    onnx_support.check(tmp_path, net, *outputs, others=[{"x": np.float32([[5], [4]])}], shapes={"x": "2xn"})
