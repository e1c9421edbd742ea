"""ONNX's operators of one tensor, in every dtype that they take, at special values."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.onnx_support import compiled
from tests.compiler.frontend.support import Net, normal, run_onnxruntime

TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2e-6, "float64": 1e-7}
REALS = [-np.inf, -100, -2.5, -1.5, -1, -0.5, -0.0, 0.01, 0.5, 0.75, 1, 1.5, 2.5, 9, np.inf, np.nan]
SETTINGS = {
    "DepthToSpace": [{"blocksize": 2}, {"blocksize": 2, "mode": "CRD"}],
    "Gelu": [{}, {"approximate": "tanh"}],
    "LeakyRelu": [{}, {"alpha": 1.3}],
    "MaxRoiPool": [{"pooled_shape": [2, 2]}, {"pooled_shape": [1, 3], "spatial_scale": 0.5}],
}
FLOATS = tuple(TOLERANCES)
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = tuple(f"u{dtype}" for dtype in SIGNED)
DTYPES = ("bool", *SIGNED, *UNSIGNED, *FLOATS)
ON_FLOATS = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Gelu IsNaN LeakyRelu Log Reciprocal Round
Sigmoid Sin Sinh Softsign Sqrt Tan Tanh"""
OPERATORS = {
    **dict.fromkeys(ON_FLOATS.split(), FLOATS),
    "BitwiseNot": SIGNED + UNSIGNED,
    "DepthToSpace": DTYPES,
    "MaxRoiPool": ("float16", "float32"),
    "Neg": SIGNED + FLOATS,
    "Not": ("bool",),
    "Relu": SIGNED + FLOATS,
    "Sign": SIGNED + UNSIGNED + FLOATS,
}


def numpy_dtype(name):
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16) if name == "bfloat16" else np.dtype(name)


def operands(op, dtype):
    if op == "MaxRoiPool":
        arrays = [normal(2, 2, 6, 7), np.array([[0, 1, 0, 5, 4], [1, 2.5, 1.5, 11, 9]])]
    elif "float" in dtype:
        arrays = [np.reshape(REALS, (1, 8, 1, 2))]
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min + 1, np.iinfo(dtype).max)
        arrays = [np.array([low, high, 0, 1, high // 3, 0, low // 2, 1] * 2, dtype).reshape(1, 8, 1, 2)]
    return [array.astype(numpy_dtype(dtype)) for array in arrays]


def expected(op, arrays, settings):
    """ONNX's reference in float64. It has no MaxRoiPool, and its Erf rounds to float32."""
    net, wide = Net(opset=21), "float32" if op == "MaxRoiPool" else "float64"
    arrays = [array.astype(wide) if "float" in str(array.dtype) else array for array in arrays]
    model = net.model(net.op(op, net.input("x", arrays[0]), *arrays[1:], **settings))
    with np.errstate(all="ignore"):
        return (
            run_onnxruntime(model, net.feeds) if wide == "float32" else ReferenceEvaluator(model).run(None, net.feeds)
        )[0]


def test_a_function_of_floats_refuses_integers():
    net = Net()
    with pytest.raises(Refused, match=r"\(Erf\) with inputs int32\[2\]: it takes only floats"):
        load_model(net.model(net.op("Erf", net.input("x", np.int32([1, 2])))))


@pytest.mark.conformance
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_operator_in_each_dtype(tmp_path, dtype):
    """A library's inputs and outputs cannot be bfloat16, so the model casts them."""
    net, outputs = Net(opset=22), []
    cases = [(op, each) for op in OPERATORS if dtype in OPERATORS[op] for each in SETTINGS.get(op, [{}])]
    for number, (op, settings) in enumerate(cases):
        x, *rest = operands(op, dtype)
        if dtype == "bfloat16":
            x = net.op("Cast", net.input(f"x{number}", x.astype(np.float32)), to=onnx.TensorProto.BFLOAT16)
            outputs.append(net.op("Cast", net.op(op, x, *rest, **settings), to=onnx.TensorProto.FLOAT))
        else:
            outputs.append(net.op(op, net.input(f"x{number}", x), *rest, **settings))
    for (op, settings), found in zip(cases, compiled(net.model(*outputs), tmp_path)(net.feeds), strict=True):
        wanted = expected(op, operands(op, dtype), settings)
        if wanted.dtype.kind == "f":
            with np.errstate(over="ignore"):
                wanted = wanted.astype(numpy_dtype(dtype)).astype(np.float64)
            np.testing.assert_allclose(found, wanted, TOLERANCES[dtype], 1e-7, err_msg=f"{op} {settings}")
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=f"{op} {settings}")
