"""Each framework's own way to read a tensor says what DLPack says."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tcsched._base.errors import Refused
from tcsched._cuda.tensors import frameworks
from tcsched._cuda.tensors.view import read_view


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@st.composite
def strided_arrays(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
    whole = np.arange(np.prod(shape)).astype(draw(st.sampled_from(["float16", "int8", "int64", "bool"]))).reshape(shape)
    return whole[(*(draw(st.slices(side)) for side in shape), ...)].transpose(draw(st.permutations(range(len(shape)))))


@given(strided_arrays())
def test_an_array_is_read_alike_directly_and_through_dlpack(array):
    for view in (read_view("x", array), read_view("x", OnlyDLPack(array))):
        layout = view.layout
        assert (layout.dtype, layout.shape, layout.nbytes) == (array.dtype.name, array.shape, array.nbytes)
        assert (layout.is_contiguous, layout.gpu, layout.read_only) == (array.flags.c_contiguous, None, False)
        for index in np.ndindex(array.shape):
            offset = int(np.dot(index, layout.strides)) * layout.itemsize
            assert view.address + offset == array[(*index, ...)].ctypes.data
    np.testing.assert_array_equal(read_view("x", read_view("x", array).contiguous_copy()).to_array(), array)


def test_the_layouts_that_are_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(frameworks, "REMEMBERED_LAYOUTS", 8)
    for length in range(1000, 1030):
        view = read_view("x", np.empty(length, "int16"))
        assert view.layout.nbytes == 2 * length
    assert len(view.framework.layouts) <= 8


def test_a_tensor_with_no_memory_is_refused():
    torch = pytest.importorskip("torch")
    freed = torch.ones(4)
    read_view("x", freed)
    freed.untyped_storage().resize_(0)
    with pytest.raises(Refused, match="x has no memory"):
        read_view("x", freed)
