"""`tcsched.attention`, in the emulator and on the mock driver."""

import numpy as np
import pytest

import tcsched
from tcsched._runtime.launcher import LoadedKernel
from tcsched.emulator._driver import call_on_mock_driver
from tests.kernels.attention.support import assert_close, attend, normal
from tests.tools.operators import producers
from tests.tools.operators.test_on_a_gpu import watch

B, H, L, S, E = 2, 4, 5, 11, 16


def run(*args, **options):
    return tcsched.attention(*args, device="emulator", **options)


def operands(*leading):
    shapes = leading or [(B, H)] * 3
    return [
        normal(*shape, length, E, seed=seed) for seed, (shape, length) in enumerate(zip(shapes, (L, S, S), strict=True))
    ]


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(H,), (), ()],
        [(B, H), (B, 2), (B, 2)],
        [(B, H), (1, 1), (1,)],
        [(H,), (B, H), (1, H)],
        [(3, B, H), (3, B, H), (3, B, H)],
    ],
)
def test_leading_axes_broadcast_in_place(leading):
    q, k, v = operands(*leading)
    assert_close(run(q, k, v), *attend(q, k, v))


@pytest.mark.parametrize(
    "leading", [[(), (H,), (H,)], [(B, 1), (B, H), (B, H)], [(B, H), (B, H), ()], [(3, B, H), (3, 1, H), (B, H)]]
)
def test_other_broadcasts_take_a_copy(leading):
    q, k, v = operands(*leading)
    with pytest.raises(tcsched.TcschedError, match="copy=True"):
        run(q, k, v)
    assert_close(run(q, k, v, copy=True), *attend(q, k, v))


@pytest.mark.parametrize(("shape", "dtype"), [((S,), "bool"), ((B, 1, 1, S), "float32"), ((H, L, 1), "float16")])
def test_a_mask_broadcasts_and_may_be_expanded(shape, dtype):
    mask = normal(*shape) > -0.5 if dtype == "bool" else normal(*shape).astype(dtype)
    expected = attend(*operands(), mask, causal="bottom_right", scale=0.3)
    for given in (mask, np.broadcast_to(mask, (B, H, L, S))):
        assert_close(run(*operands(), given, "bottom_right", 0.3), *expected)


def test_it_follows_pytorch_and_reads_its_views_in_place():
    torch = pytest.importorskip("torch")
    sdpa = torch.nn.functional.scaled_dot_product_attention
    q, k, v = torch.from_numpy(normal(B, S, 3, H, E)).permute(2, 0, 3, 1, 4)
    output = run(q, k, v, causal=True)
    torch.testing.assert_close(
        output.double(), sdpa(q.double(), k.double(), v.double(), is_causal=True), atol=3e-3, rtol=0
    )
    assert output.transpose(1, 2).is_contiguous()

    cache = torch.from_numpy(normal(2, B, 1, 32, E))
    q, (k, v) = q[:, :, -1:].contiguous(), cache[..., :S, :].expand(2, B, H, S, E)
    mask = torch.tensor([True, False]).reshape(B, 1, 1, 1)
    torch.testing.assert_close(
        run(q, k, v, mask).double(), sdpa(q.double(), k.double(), v.double(), mask), atol=3e-3, rtol=0
    )


def test_out_strided_tensors_and_empty_ones():
    q, k, v = operands()
    out = np.empty((B, L, H, E), "float32").swapaxes(1, 2)
    assert run(q, k, v, out=out) is out
    assert_close(out, *attend(q, k, v))
    transposed = np.ascontiguousarray(k.swapaxes(-1, -2)).swapaxes(-1, -2)
    with pytest.raises(tcsched.TcschedError, match="key has strides"):
        run(q, transposed, v)
    with pytest.raises(tcsched.TcschedError, match="out overlaps query"):
        run(q, k, v, out=q)
    expected = attend(q, k, v)
    assert_close(run(q, transposed, v, out=q, copy=True), *expected)
    assert run(q[:, :, :0], k, v).shape == (B, H, 0, E)
    assert run(q[:0], k[:0], v[:0]).shape == (0, H, L, E)
    np.testing.assert_array_equal(run(q, k[:, :, :0], v[:, :, :0], np.ones((L, 0), bool)), np.zeros_like(q))


def test_bad_arguments_are_refused():
    q, k, v = operands()
    for args, options, message in [
        ((q, k, None), {}, "value must be a tensor"),
        ((q, k[:, :3], v[:, :3]), {}, "kv_heads divides heads"),
        ((q, k, v[:, :, 1:]), {}, r"value\[..., kv_heads, S, Ev\]"),
        ((q, k, v, np.ones((L, L), bool)), {}, "mask has shape"),
        ((q, k, v), {"causal": "upper"}, "causal='upper'"),
        ((q, k, v), {"scale": "1"}, "scale is a number"),
        ((q, k, v), {"out": np.empty((B, H, L, 8), "float16")}, "out is float16"),
    ]:
        with pytest.raises(tcsched.TcschedError, match=message):
            run(*args, **options)
    for args, message in [
        ([x.astype("float32") for x in (q, k, v)], "never narrows"),
        ((q, k, v.astype("float32")), "must all be float16"),
        ((q, k, v, np.ones((L, S))), "not float64"),
        ([x[..., :12] for x in (q, k, v)], "multiple of 8"),
    ]:
        with pytest.raises(tcsched.IllegalWorkload, match=message):
            run(*args)
    with pytest.raises(tcsched.TcschedError, match="query is on the CPU"):
        tcsched.attention(q, k, v)


def child_decodes_from_a_merged_projection():
    launches, kind = watch(LoadedKernel, "launch"), producers.jax_like()
    q, merged = kind(normal(1, H, 1, E)), kind(normal(1, 100, 2, 2, E))
    k, v = (merged.viewed(lambda view, index=index: view[:, :, index].swapaxes(1, 2)) for index in (0, 1))
    with tcsched.strategy.register("attention", "split", {"block_n": 16, "split_k": 3}):
        output = tcsched.attention(q, k, v)
    assert launches[-1][1][:4] == [tensor._address + tensor._offset for tensor in (q, k, v, output)]
    assert launches[-1][0].kernel.program.counters
    assert_close(output.host(), *attend(q.host(), k.host(), v.host()))


def test_device_tensors_are_read_in_place():
    call_on_mock_driver("a100", child_decodes_from_a_merged_projection)


def test_a_window_and_a_soft_cap():
    options = {"causal": "bottom_right", "window": 3, "soft_cap": 1.5}
    assert_close(run(*operands(), **options), *attend(*operands(), **options))


@pytest.mark.parametrize(
    "options",
    [{"window": 0}, {"window": 2.5}, {"window": True}, {"window": (3, 0)}, {"soft_cap": -1}, {"soft_cap": "1"}],
)
def test_a_bad_window_or_soft_cap_is_refused_by_name(options):
    with pytest.raises(tcsched.TcschedError, match=next(iter(options))):
        run(*operands(), **options)
