"""TMA loads and stores against NumPy's indexing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched import TcschedError
from tcsched.emulator._arrays import lazy_zeros
from tcsched.emulator._run import run
from tcsched.emulator._tensor_map import encode_tensor_map
from tests.emulator.support import kernel, wait_for

BARRIER = "%s+65536"


@st.composite
def boxes(draw, stores):
    """A tensor, and a box that may hang over any of its edges. Dimensions go outermost first, as in NumPy."""
    dtype, swizzle = (
        np.dtype(draw(st.sampled_from(["uint8", "uint16", "uint32"]))),
        draw(st.sampled_from([0, 32, 64, 128])),
    )
    outer, chunk = draw(st.integers(0, 4)), 16 // dtype.itemsize

    def each_outer(low, high):
        return draw(st.lists(st.integers(low, high), min_size=outer, max_size=outer))

    padded = lazy_zeros((*each_outer(1, 6), 10 * chunk), dtype)
    padded[...] = np.random.default_rng(0).integers(1, 256, padded.shape)
    width, least = draw(st.integers(1, 10 * chunk)), 0 if stores else -2
    box = [*each_outer(1, 4), (swizzle or 48) // dtype.itemsize]
    corner = [*each_outer(least, 3), draw(st.integers(least, 8)) * chunk]
    return padded, padded[..., :width], box, corner, [*each_outer(1, 2), 1], swizzle


def describe(tensor, box, corner, steps, swizzle):
    """The tensor map, the instruction's operand, each box element's index, and where it lies in shared memory."""
    tensor_map = encode_tensor_map(
        tensor.dtype, tensor.ctypes.data, tensor.shape[::-1], tensor.strides[-2::-1], box[::-1], steps[::-1], swizzle
    )
    axes = [start + np.arange(0, size, step) for start, size, step in zip(corner, box, steps, strict=True)]
    index = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(box), -1)
    line, within = np.divmod(np.arange(index.shape[1]) * tensor.itemsize, 128)
    place = line * 128 + (within // 16 ^ line % max(1, swizzle // 16)) * 16 + within % 16
    inside = ((index.T >= 0) & (tensor.shape > index.T)).all(axis=1)
    operand = f"[%map, {{{', '.join(map(str, corner[::-1]))}}}]"
    return tensor_map, operand, tuple(index[:, inside]), inside, place // tensor.itemsize


def load_then_store(load, store, size, tensor_map, linear, padded):
    body = f"""
        prefetch.tensormap [%map];
        mbarrier.init.shared.b64 [{BARRIER}], 1; fence.mbarrier_init.release.cluster;
        mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {size};
        cp.async.bulk{load[0]}.shared::cluster.global.mbarrier::complete_tx::bytes [%s], {load[1]}, [{BARRIER}];
        {wait_for(BARRIER)}
        cp.async.bulk{store[0]}.global.shared::cta.bulk_group {store[1]};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    run(kernel(body, 1, True), grid=1, block=1, args=[linear, tensor_map], shared_bytes=65544, memory=[padded])


@settings(max_examples=120)
@given(boxes(stores=False))
def test_a_load_swizzles_and_fills_with_zeros(case):
    padded, tensor, *geometry = case
    tensor_map, operand, index, inside, place = describe(tensor, *geometry)
    shared, expected = np.ones(place.size, tensor.dtype), np.zeros(place.size, tensor.dtype)
    load, store = (f".tensor.{tensor.ndim}d", operand), ("", f"[%a0], [%s], {shared.nbytes}")
    load_then_store(load, store, shared.nbytes, tensor_map, shared, padded)
    expected[place[inside]] = tensor[index]
    np.testing.assert_array_equal(shared, expected)


@settings(max_examples=120)
@given(boxes(stores=True))
def test_a_store_writes_only_inside_the_tensor(case):
    padded, tensor, *geometry = case
    tensor_map, operand, index, inside, place = describe(tensor, *geometry)
    shared, expected = np.arange(place.size).astype(tensor.dtype), padded.copy()
    load, store = ("", f"[%a0], {shared.nbytes}"), (f".tensor.{tensor.ndim}d", f"{operand}, [%s]")
    load_then_store(load, store, shared.nbytes, tensor_map, shared, padded)
    expected[index] = shared[place[inside]]
    np.testing.assert_array_equal(padded, expected)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "address must be a multiple of 16"),
        ({"strides": [200]}, "stride must be a multiple of 16"),
        ({"dims": [0, 4]}, "each dimension"),
        ({"box": [64, 257]}, "1 to 256"),
        ({"box": [4, 8]}, "multiple of 16 bytes"),
        ({"swizzle_bytes": 64}, "swizzle's span"),
        ({"dtype": "int8", "nan_fill": True}, "NaN for a float type"),
        ({"box": [64]}, "ranks"),
    ],
)
def test_a_tensor_map_follows_the_drivers_rules(change, rule):
    good = {"dtype": "float16", "address": 256, "dims": [100, 4], "strides": [208], "box": [64, 8]}
    assert len(encode_tensor_map(**good)) == 128
    with pytest.raises(TcschedError, match=rule):
        encode_tensor_map(**good | change)
