"""A kernel multiplies by the very float16 values that PyTorch's arithmetic gives, whatever the scales' bits."""

import numpy as np
import pytest
import torch

import tcsched
from benchmarks.packed_weights import MOST_INSTRUCTIONS, count
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.emulated import emulate
from tcsched._search.strategy.choice import choose
from tcsched._workloads.gemm.packed_reference import dequantized, pack
from tcsched._workloads.spec import as_workload

TILE = {"block_m": 16, "block_n": 64, "block_k": 64, "warps_n": 2, "stages": 2}
SPECIAL = [0, -0.0, 2.0**-24, -(2.0**-24), 2.0**-14, 65504, -65504, 4367, np.inf, -np.inf, np.nan, 1e-40]
QUICK = ["weight_dtype=uint4,zero_point=7", "weight_dtype=int8,zero_point=packed,scale_dtype=float32"]
SLOW = [
    "weight_dtype=int4,zero_point=packed",
    "weight_dtype=uint8,zero_point=128",
    "weight_dtype=uint4,zero_point=float",
    "weight_dtype=uint4,zero_point=float,dequantize=float32",
    "weight_dtype=uint4,zero_point=8,offset=1",
    "weight_dtype=int8,zero_point=float,offset=1,scale_dtype=float32",
]


def any_floats(rng, count, dtype):
    """Of every exponent that float16 has, and a little beyond, after the special ones."""
    with np.errstate(over="ignore"):
        values = rng.uniform(-2, 2, count) * 2.0 ** rng.integers(-28, 15, count)
        values[: len(SPECIAL)] = SPECIAL
        return rng.permutation(values.astype(dtype))[:, None]


def padded(rows, workload, filler):
    return np.pad(rows, [(0, 0), (0, workload.row_bytes - rows.shape[1])], constant_values=filler)


@pytest.mark.parametrize(
    ("gpu", "keys"),
    [
        *(("a100", keys) for keys in QUICK),
        *(pytest.param("a100", keys, marks=pytest.mark.slow) for keys in SLOW),
        *(pytest.param(gpu, keys, marks=pytest.mark.slow) for gpu in ("t4", "h100") for keys in QUICK),
        *(pytest.param(gpu, keys, marks=pytest.mark.full) for gpu in ("t4", "h100") for keys in SLOW),
    ],
)
def test_each_weight_is_rounded_as_written(gpu, keys):
    config = {"template": "wgmma"} if gpu == "h100" else TILE
    kernel = tcsched.build(f"dense:m=16,n=4096,k=16,block=16,out=float32,{keys}", gpu, config)
    workload, n, rng = kernel.workload, kernel.workload.n, np.random.default_rng(0)
    q, zero_points = (rng.choice(workload.integers, (n, width)) for width in (16, 1))
    scales, offsets, float_zeros = (any_floats(rng, n, workload.scale_dtype) for _ in range(3))
    weights = [padded(pack(q, workload.bits), workload, 0xA5), scales]
    if workload.zero_point == "packed":
        weights.append(pack(zero_points, workload.bits))
    elif workload.zero_point == "float":
        weights.append(zero_points := float_zeros)
    else:
        zero_points = np.full((n, 1), workload.zero_point)
    weights += [offsets] * workload.offset

    def tensor(array):
        return torch.from_numpy(array).to(getattr(torch, workload.dequantize))

    expected = (tensor(q) - tensor(zero_points)) * tensor(scales)
    expected = (expected + tensor(offsets) if workload.offset else expected).half()
    np.testing.assert_array_equal(dequantized(workload, weights), expected.numpy())
    assert expected.isinf().any()
    assert ((expected != 0) & (expected.abs() < 2.0**-14)).any()

    products = torch.eye(16)[:, None, :] * expected.float()  # zero times an infinity is NaN
    output = emulate(kernel, [np.eye(16, dtype="float16"), *weights]).output
    np.testing.assert_array_equal(output, products.sum(-1).numpy())


@pytest.mark.parametrize(
    ("k", "block", "split"),
    [
        (70, 32, 1),
        (80, 32, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((96, 32, 1), (192, 128, 2), (37, 37, 3), (144, 144, 2))
        ),
    ],
)
def test_what_lies_past_the_end_of_k_makes_no_nan(k, block, split):
    """There an integer less its zero point is zero or large, and the next row's scale is infinite."""
    spec = f"dense:m=1,n=4,k={k},weight_dtype=uint4,block={block},zero_point=8,out=float32"
    kernel = tcsched.build(spec, "a100", {**TILE, "split_k": split})
    workload = kernel.workload
    scales = np.repeat(np.float16([[40000], [np.inf], [-40000], [-np.inf]]), workload.blocks, axis=1)
    for filler in (0x00, 0x88):
        w = padded(pack(np.full((4, k), 9), 4), workload, filler)
        output = emulate(kernel, [np.ones((1, k), "float16"), w, scales]).output
        assert output.tolist() == [[40000 * k, np.inf, -40000 * k, -np.inf]]


@pytest.mark.parametrize(
    ("gpu", "keys"),
    [("a100", "zero_point=8"), pytest.param("h100", "zero_point=packed,dynamic=m", marks=pytest.mark.slow)],
)
def test_the_default_for_16_rows_is_one_launch_with_a_short_loop(gpu, keys):
    kernel = tcsched.build(f"dense:m=16,n=4096,k=4096,weight_dtype=uint4,block=32,{keys}", gpu)
    counts = count(kernel)
    assert (len(kernel.launches), counts.local_accesses, counts.bank_conflicts) == (1, 0, 0)
    assert counts.instructions_per_weight <= MOST_INSTRUCTIONS
    assert kernel.launches[0].grid[0] >= kernel.gpu.sms


@pytest.mark.parametrize(
    ("keys", "template"),
    [
        ("m=16,n=8192", "mma_packed"),
        ("m=4096,n=8192", "wgmma"),
        ("m=4096,n=8192,epilogue=residual", "mma_packed"),  # which would take a decoder's layer above eight launches
        ("m=4096,n=128256", "mma_packed"),  # whose float16 matrix would take a gigabyte
    ],
)
def test_many_rows_widen_first_by_default(keys, template):
    workload = as_workload(f"dense:{keys},k=4096,weight_dtype=uint4,block=32,zero_point=8")
    assert choose(workload, GPUS["h100"]).implementation == template
