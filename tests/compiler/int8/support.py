"""Quantized ONNX models, and their results after the int8 rewrites."""

import numpy as np
import onnx
from onnxruntime import quantization

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import run_stages
from tests.compiler.frontend.support import gemm_dtypes, on_cpu

INT8_GEMM = ("int8", "int8", "int32")


def integers(dtype, *shape, seed=0):
    """Random values that include both ends of the dtype's range."""
    limits = np.iinfo(dtype)
    values = np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)
    if values.size > 1:
        values.flat[0], values.flat[-1] = limits.min, limits.max
    return values


def rewritten(model, shapes=None):
    mod = run_stages(load_model(model, shapes), "int8")
    assert set(gemm_dtypes(mod)) == {INT8_GEMM}
    return mod


def run_rewritten(model, feeds, shapes=None):
    return on_cpu(rewritten(model, shapes))(*feeds.values())


def exact_convolution(x, w, x_zero, w_zero, *, pads, strides, dilations, group):
    """ConvInteger by its definition: the zero points are taken out first, and only then is the image padded."""
    rank = x.ndim - 2
    x = np.pad(x.astype(np.int64) - x_zero, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    w = w.astype(np.int64) - np.reshape(w_zero, (-1, *[1] * (rank + 1)))
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, rank + 2))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    taps = "tuv"[:rank]
    pairs = zip(np.split(windows, group, axis=1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum(f"nc...{taps},oc{taps}->no...", *pair) for pair in pairs], 1).astype(np.int32)


def quantize_statically(model, feeds, folder, form, **options):
    """The model as onnxruntime's quantizer writes it, calibrated on `feeds`."""

    class Calibration(quantization.CalibrationDataReader):
        remaining = iter([feeds])

        def get_next(self):
            return next(self.remaining, None)

    onnx.save(typed(model), folder / "float.onnx")
    paths = (folder / "float.onnx", folder / "int8.onnx")
    quantization.quantize_static(*paths, Calibration(), quant_format=quantization.QuantFormat[form], **options)
    return onnx.load(paths[1])


def typed(model):
    """The model with its outputs' types, which the quantizer needs."""

    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return onnx.shape_inference.infer_shapes(model)
