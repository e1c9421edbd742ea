"""With its weights apart, a library refuses at loading the overflows that compiling would have refused."""

import numpy as np
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import Net, normal
from tests.compiler.frontend.test_cast import bfloat16_block
from tests.compiler.packed.support import in_words


def n_bits(net, x):
    """Its two products merge. 9 - 8 times the scale fits, and 15 - 8 times it does not."""
    sizes = {"K": 48, "N": 8, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    fitting, scales = in_words(np.full((8, 2, 32), 9), 4), np.full(16, 2e4, "float32")
    pairs = [(net.weight(fitting, name), net.weight(scales, f"{name}_scales")) for name in ("other", "w")]
    overflowing = fitting.copy()
    overflowing[5, 1, 7] = 0xF9
    return net.op("Add", *(net.op("Tanh", net.op("MatMulNBits", x, *pair, **sizes)) for pair in pairs)), overflowing


def dequantized(net, x, reshaped=False):
    fitting = np.ones((16, 24) if reshaped else (48, 8), "int8")
    w = net.op("DequantizeLinear", net.weight(fitting, "w"), net.weight(np.float32(2e4), "scale"))
    overflowing = fitting.copy()
    overflowing[3, 5] = -4
    return net.op("MatMul", x, net.op("Reshape", w, [48, 8]) if reshaped else w), overflowing


LAYERS = [
    pytest.param(n_bits, marks=pytest.mark.slow),
    dequantized,
    pytest.param(lambda net, x: dequantized(net, x, reshaped=True), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_quantized_weight_is_refused_only_if_its_values_overflow(layer, tmp_path):
    net = Net(21)
    output, overflowing = layer(net, net.input("x", normal(3, 48) * 1e-5))
    options = {"cast": "float16", "weights": tmp_path / "own.safetensors", "check": True}
    compiled = tcsched.compile(net.model(output), "a100", tmp_path / "model.so", **options)
    tensors = {each.name: numpy_helper.to_array(each) for each in net.weights} | {"w": overflowing}
    save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(Refused, match=r"cannot load .*'w'.* would overflow float16"):
        tcsched.load(compiled.path, "emulator", weights=tmp_path / "other.safetensors")
    net.weights = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    with pytest.raises(Refused, match="would overflow the weight"):
        load_model(net.model(output), cast="float16")


@pytest.mark.slow
def test_a_bfloat16_weight_is_refused_too(tmp_path):
    weights = tmp_path / "own.safetensors"
    tcsched.compile(bfloat16_block(largest=1e5), "a100", tmp_path / "model.so", cast="float16", weights=weights)
    with pytest.raises(Refused, match=r"'down.weight'.* would overflow float16"):
        tcsched.load(tmp_path / "model.so", "emulator", weights=weights)
