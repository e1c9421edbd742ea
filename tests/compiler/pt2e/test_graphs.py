"""Graphs in the forms that `convert_pt2e` writes run in int8, with each `quantize` in the kernel before it."""

import numpy as np
import pytest

import tcsched
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import run_stages
from tcsched._runtime.model.run import run_model
from tests.compiler.frontend.support import gemm_dtypes, normal, on_cpu, operators
from tests.compiler.int8.support import INT8_GEMM, integers

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tests.compiler.frontend.torch_support import exported, in_pytorch  # noqa: E402
from tests.compiler.pt2e.support import INT8, REDUCED, UINT8, ops, through_8_bits  # noqa: E402
from tests.compiler.weights.support import saved  # noqa: E402


def weight(*shape):
    """A function that dequantizes it by channel. Its scales are powers of two, so PyTorch's float sums are exact."""
    steps = torch.from_numpy(integers("int8", *shape))
    scales, zero_points = 2.0 ** -(10 + torch.arange(shape[0]) % 3), torch.zeros(shape[0], dtype=torch.int64)
    return lambda: ops.dequantize_per_channel(steps, scales, zero_points, 0, *INT8)


@pytest.mark.parametrize("limits", [REDUCED, pytest.param(INT8, marks=pytest.mark.slow)])
def test_a_residual_block_from_a_file_has_no_launch_between_its_convolutions(tmp_path, limits):
    filters, bias = weight(16, 16, 3, 3), torch.from_numpy(normal(16))

    def function(x):
        x = through_8_bits(functional.conv2d(through_8_bits(x, 2.0**-5, 60, limits), filters()), 2.0**-5, 60, limits)
        y = through_8_bits(functional.conv2d(x, filters(), bias, padding=1), 0.03, 50, limits)
        y = through_8_bits((y + x).relu(), 0.02, 0, limits)
        return through_8_bits(y.flatten(2), 0.02, 0, limits)

    x = normal(2, 16, 7, 7)
    torch.export.save(exported(function, x), tmp_path / "net.pt2")
    model = tcsched.compile(tmp_path / "net.pt2", "a100", tmp_path / "model.so")
    _, workload = [op["workload"] for op in model.report["ops"]]
    assert "dtype=int8" in workload and "+quantized_residual(" in workload and "+requantize" in workload
    assert len(model.report["fallback"]) == 2
    (found,) = model({"tensors_0": x}, device="emulator").values()
    np.testing.assert_array_equal(found, *in_pytorch(function, x))


@pytest.mark.parametrize(
    ("first", "between", "second", "quantizes"),
    [
        ((0.0123, 7, UINT8), lambda x: functional.max_pool2d(x, 2), (0.0123, 7, UINT8), 1),
        ((0.0123, 7, REDUCED), lambda x: x.transpose(1, 2), (0.0123, 7, REDUCED), 1),
        ((0.0123, 0, UINT8), torch.relu, (0.0123, 0, UINT8), 1),
        ((0.0123, 7, UINT8), torch.relu, (0.0123, 7, UINT8), 2),
        ((0.0123, 7, UINT8), torch.clone, (0.0123, 7, REDUCED), 2),
        ((0.0123, 7, UINT8), torch.clone, (0.0124, 7, UINT8), 2),
    ],
)
def test_a_second_quantize_goes_only_if_it_changes_no_value(first, between, second, quantizes):
    def function(x):
        return through_8_bits(between(through_8_bits(x, *first)), *second)

    x = np.linspace(-1, 4, 2048, dtype=np.float32).reshape(1, 32, 32, 2)
    mod = run_stages(load_model(exported(function, x)), "int8")
    assert operators(mod).count("round") == quantizes
    if quantizes == 1:
        np.testing.assert_array_equal(on_cpu(mod)(x), in_pytorch(function, x))


def by_tensor(x):
    chosen = ops.choose_qparams.tensor(x, 0, 255, 2**-12, torch.uint8)
    return ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *chosen, *UINT8), *chosen, *UINT8)


def by_token(choose):
    def function(x):
        chosen = choose(x, torch.int8)
        return ops.dequantize_per_token(ops.quantize_per_token(x, *chosen, *INT8), *chosen, *INT8, torch.float32)

    return function


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantize", [by_tensor, by_token(ops.choose_qparams_per_token), by_token(ops.choose_qparams_per_token_asymmetric)]
)
def test_dynamic_quantization_multiplies_in_int8(tmp_path, quantize):
    matrix, x = weight(24, 48), normal(3, 5, 48) + 0.5

    def function(x):
        return functional.linear(quantize(x), matrix())

    program = exported(function, x, dynamic=[{1: torch.export.Dim("length", max=16)}])
    assert gemm_dtypes(run_stages(load_model(program), "packed", "int8")) == [INT8_GEMM]
    model = tcsched.compile(program, "a100", tmp_path / "model.so")
    assert model.report["tensor_core_share"] == 1 and len(model.report["fallback"]) <= 2
    for each in (x, normal(3, 1, 48), normal(3, 16, 48, scale=30)):
        (found,), (wanted,) = model({"tensors_0": each}, device="emulator").values(), in_pytorch(function, each)
        np.testing.assert_allclose(found, wanted, atol=1e-6 * abs(wanted).max())


@pytest.mark.slow
def test_each_convolution_writes_int8_whatever_comes_before_its_quantize(tmp_path):
    first, wide = weight(16, 16, 1, 1), weight(16, 32, 1, 1)

    def function(x):
        x = through_8_bits(x, 2.0**-5, 60, UINT8)
        x = through_8_bits(functional.max_pool2d(functional.conv2d(x, first()).relu(), 3, 2, 1), 2.0**-7, 0, REDUCED)
        parts = functional.conv2d(x, first()).relu(), x
        x = through_8_bits(torch.cat(parts, 1), 2.0**-8, 3, INT8)
        x = through_8_bits(functional.conv2d(x, wide()), 0.003, 100, UINT8)
        return through_8_bits(functional.hardtanh(x, -0.1, 0.2), 0.001, -20, INT8)

    x = normal(2, 16, 9, 9)
    model = tcsched.compile(exported(function, x), "a100", tmp_path / "model.so")
    workloads = [op["workload"] for op in model.report["ops"]]
    assert ["+requantize" in each for each in workloads] == [True] * 3 and "+clip(-0.1:0.2)" in workloads[2]
    assert len(model.report["fallback"]) == 4  # the two ends, the pool and the concat
    np.testing.assert_array_equal(*model({"tensors_0": x}, device="emulator").values(), *in_pytorch(function, x))


class Quantized(torch.nn.Module):
    def __init__(self, by_channel, by_tensor):
        super().__init__()
        self.register_buffer("by_channel", torch.from_numpy(integers("int8", 16, 16, seed=by_channel)))
        self.register_buffer("scales", torch.linspace(1, 2 + by_channel, 16) / 1000)
        self.register_buffer("zero_points", torch.zeros(16, dtype=torch.int64))
        self.register_buffer("by_tensor", torch.from_numpy(integers("int8", 8, 16, seed=by_tensor)))

    def forward(self, x):
        first = ops.dequantize_per_channel(self.by_channel, self.scales, self.zero_points, 0, *INT8)
        x = through_8_bits(functional.linear(through_8_bits(x, 0.03, 99, UINT8), first), 0.02, 1, INT8)
        return functional.linear(x, ops.dequantize_per_tensor(self.by_tensor, 0.01, 0, *INT8))


@pytest.mark.slow
def test_a_checkpoint_gives_only_the_weights_whose_scales_it_has(tmp_path):
    x = normal(5, 16)
    program = torch.export.export(Quantized(0, 0), (torch.from_numpy(x),))
    model = tcsched.compile(program, "a100", tmp_path / "model.so", weights=tmp_path / "first.safetensors")
    assert ["dtype=int8" in op["workload"] for op in model.report["ops"]] == [True] * 2
    run = run_model(model.path, {"x": x}, "emulator", saved(Quantized(1, 0), tmp_path / "second.safetensors"))
    np.testing.assert_allclose(*run.outputs.values(), *in_pytorch(Quantized(1, 0), x), atol=1e-5)
    with pytest.raises(tcsched.TcschedError, match="by_tensor"):
        run_model(model.path, {"x": x}, "emulator", saved(Quantized(1, 1), tmp_path / "third.safetensors"))
