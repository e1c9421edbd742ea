"""A U-Net halves its image and doubles it again, which fits the skip connection only at even sizes."""

import numpy as np
import onnx.parser
import pytest

import tcsched

MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
g (float[1, 2, h, w] x) => (float[1, 4, h, w] y)
<float[4] scales = {1, 1, 2, 2}, float[2, 2, 1, 1] identity = {1, 0, 0, 1}> {
    skip = Conv(x, identity)
    small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(skip)
    large = Resize(small, , scales)
    y = Concat<axis = 1>(skip, large)
}
"""


def test_even_sizes_run_and_an_odd_one_is_an_error(tmp_path):
    model = tcsched.compile(onnx.parser.parse_model(MODEL), "a100", tmp_path / "m.so", shapes={"x": "1x2x2..64x2..64"})
    x = np.random.default_rng(0).standard_normal((1, 2, 6, 10), np.float32)
    large = x.reshape(1, 2, 3, 2, 5, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    np.testing.assert_array_equal(model({"x": x}, device="emulator")["y"], np.concatenate([x, large], 1))
    with pytest.raises(tcsched.TcschedError, match="axis_h"):
        model({"x": x[:, :, :5].copy()}, device="emulator")
