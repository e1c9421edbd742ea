"""PyTorch's quantized weights stay packed. The functions here compute what torchao's tensors do when exported."""

import numpy as np
import pytest

import tcsched
from tests.compiler.frontend.support import normal, on_cpu
from tests.compiler.packed.support import constant_bytes, fields, prepared, scales, sites_of, spread

pytest.importorskip("torch")

import torch

from tests.compiler.frontend.torch_support import exported, in_pytorch

N, K = 24, 64
IDENTITY = np.eye(K, dtype="float16")
aten = torch.ops.aten


def tensor(array, dtype=None):
    return torch.from_numpy(array.astype(dtype or array.dtype))


def affine(integers, by_block, zero_points):
    blocks = integers.view(len(integers), by_block.shape[1], -1).half() - zero_points[..., None].half()
    return (blocks * by_block[..., None]).view(integers.shape).half()


def assert_packed(function, x, keys, tolerance=0):
    mod = prepared(exported(function, x))
    (spec,) = sites_of(mod)
    assert keys in spec
    np.testing.assert_allclose(on_cpu(mod)(x)[0], in_pytorch(function, x)[0], rtol=tolerance, atol=tolerance)
    return mod


@pytest.mark.parametrize(
    ("bits", "dtype", "is_symmetric", "keys"),
    [
        (4, "float16", True, "weight_dtype=int4,block=32"),
        (8, "float32", False, "weight_dtype=int8,block=32,scale_dtype=float32,zero_point=packed"),
    ],
)
def test_affine_dequantization_in_blocks(bits, dtype, is_symmetric, keys):
    integers, by_block = tensor(fields(bits, N, K, signed=True), "int8"), tensor(scales(N, 2, dtype=dtype))
    zero_points = tensor(fields(bits, N, 2, signed=True) * (not is_symmetric), "int8")
    assert_packed(lambda x: torch.nn.functional.linear(x, affine(integers, by_block, zero_points)), IDENTITY, keys)


@pytest.mark.slow
def test_a_scale_after_the_matmul_joins_the_epilogue():
    integers, by_channel = tensor(fields(8, N, K, signed=True), "int8"), tensor(scales(N))
    for function in (
        lambda x: torch.mm(x, integers.t().half()) * by_channel,
        lambda x: aten._weight_int8pack_mm(x, integers, by_channel),
    ):
        assert_packed(function, IDENTITY, f"weight_dtype=int8,block={K},epilogue=")


def test_a_tied_embedding_is_one_copy():
    tensors = tensor(fields(4, 200, K, signed=True), "int8"), tensor(scales(200, 2)), torch.zeros(200, 2).char()

    def function(ids):
        return torch.nn.functional.embedding(ids, affine(*tensors)) @ affine(*tensors).T

    assert constant_bytes(assert_packed(function, np.array([0, 199]), "int4", 1e-3)) < 200 * (K // 2 + 4) + 100


def test_a_subtraction_that_wraps_around_still_does():
    integers, zero_points = (tensor(fields(8, N, size, signed=True), "int8") for size in (K, 1))
    assert_packed(lambda x: x @ ((integers - zero_points) * 0.5).half().T, IDENTITY, "int8")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tensor", "channel", "group"])
def test_quantized_decomposed_from_a_file(tmp_path, form):
    import torch.ao.quantization.fx._decomposed

    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    integers, by_block = tensor(fields(8, N, K, signed=True), "int8"), tensor(scales(N, 2, dtype="float32"))
    zeros = tensor(fields(8, N, 2, signed=True, seed=1))
    weight = {
        "tensor": lambda: ops.dequantize_per_tensor(integers, 0.013, 3, *limits),
        "channel": lambda: ops.dequantize_per_channel(integers, by_block[:, 0], zeros[:, 0], 0, *limits),
        "group": lambda: ops.dequantize_per_channel_group(integers, by_block, zeros, *limits, 32, torch.float32),
    }[form]
    x = IDENTITY.astype("float32")
    torch.export.save(exported(lambda x: x @ weight().T, x), tmp_path / "net.pt2")
    mod = prepared(tmp_path / "net.pt2", cast="float16")
    assert f"weight_dtype=int8,block={32 if form == 'group' else K}" in sites_of(mod)[0]
    np.testing.assert_array_equal(on_cpu(mod)(x)[0], weight().T.half())


def tinygemm_weight(n, k):
    """Its integers, its scales and offsets, and its values."""
    integers, pairs = fields(4, n, k), np.stack([scales(k // 32, n), normal(k // 32, n, dtype="float16")], -1)
    scale, offset = (spread(pairs[..., at].T.astype("float32"), 32, k) for at in range(2))
    return integers, tensor(pairs), ((integers - 8).astype("float32") * scale + offset).astype("float16")


@pytest.mark.slow
@pytest.mark.parametrize("n", [16, 144])
def test_int4_in_the_layout_of_this_cpu(n):
    integers, pairs, _ = tinygemm_weight(n, K)
    octets = aten._convert_weight_to_int4pack_for_cpu(tensor(integers, "int32"), 1)
    keys = "weight_dtype=uint4,block=32,zero_point=8,offset=1"
    assert_packed(lambda x: aten._weight_int4pack_mm_for_cpu(x, octets, 32, pairs), IDENTITY, keys)


@pytest.mark.slow
def test_int4_in_the_layout_of_a_gpu():
    """A lane has elements 2t, 2t + 1, 2t + 8 and 2t + 9 of row g of each B fragment, as the PTX ISA lays them out."""
    integers, pairs, weight = tinygemm_weight(16, 128)
    words = np.zeros((2, 2, 32, 2), np.uint32)
    for tile, step, lane, pair in np.ndindex(words.shape):
        first = 64 * step + 32 * pair + 2 * (lane % 4)
        for at, place in zip((0, 1, 8, 9, 16, 17, 24, 25), (0, 16, 4, 20, 8, 24, 12, 28), strict=True):
            words[tile, step, lane, pair] |= np.uint32(integers[8 * tile + lane // 4, first + at] << place)
    stored, x = tensor(words.view("int32")), np.eye(128, dtype="float16")
    mod = prepared(exported(lambda x: aten._weight_int4pack_mm(x, stored, 32, pairs), x))
    assert "weight_dtype=uint4,block=32,zero_point=8,offset=1" in sites_of(mod)[0]
    np.testing.assert_array_equal(on_cpu(mod)(x)[0], weight.T)


@pytest.mark.full
@pytest.mark.parametrize("form", ["int8", "int8 in groups", "int4"])
@pytest.mark.parametrize(("dtype", "cast"), [(torch.float16, None), (torch.bfloat16, "float16")])
def test_torchao(tmp_path, form, dtype, cast):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int8 in groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    }[form]
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Embedding(8, 128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64)).to(dtype).eval()
    ao.quantize_(module, config)
    program = torch.export.export(module, (torch.zeros(2, 3, dtype=torch.long),))
    report = tcsched.compile(program, "a100", tmp_path / "model.so", cast=cast, check=True).report
    assert [op["implementation"] for op in report["ops"]] == ["mma_packed"] * 2
    assert report["memory"]["weights"] < (0.7 if form == "int4" else 1.25) * 256 * (128 + 64)
