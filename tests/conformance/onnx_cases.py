"""ONNX's own node tests, as models whose first input is data and whose other inputs are weights."""

import functools
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import tcsched
from tcsched._errors import Refused, TcschedError
from tcsched._frontend.load import load_model

DTYPES = {"float32", "float16", "bool", "int8", "uint8", "int32", "int64"}
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
RIGHT, WRONG, REFUSED, FAILED = "right", "wrong", "refused", "failed after import"
# A case's own absolute tolerance is 1e-7, which no sum that cancels can meet, and its expected values were themselves
# rounded at every step. So an error may also be this many roundings of the output's largest value.
ROUNDINGS = {"float16": 2, "float32": 8}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float
    atol: float

    @property
    def operator(self):
        return self.model.graph.node[-1].op_type


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        from onnx.backend.test.case.node import collect_testcases

        return [case for test in collect_testcases() if (case := _case(test))]


def _case(test):
    nodes = test.model.graph.node
    if "_expanded" in test.name or "training" in test.name:
        return None
    if any(node.domain not in ("", "ai.onnx") or node.op_type in RANDOM for node in nodes):
        return None
    inputs, outputs = (list(map(_array, values)) for values in test.data_sets[0])
    if not all(isinstance(array, np.ndarray) and str(array.dtype) in DTYPES for array in inputs + outputs):
        return None
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    named = list(zip((info.name for info in model.graph.input), inputs, strict=True))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in named[1:])
    if named:
        info, array = model.graph.input[0], inputs[0]
        info.CopyFrom(
            onnx.helper.make_tensor_value_info(
                info.name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
        )
    return Case(test.name, model, dict(named[:1]), outputs, test.rtol, test.atol)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def emulated(case):
    with tempfile.TemporaryDirectory() as folder:
        compiled = tcsched.compile(case.model, "a100", Path(folder, "model.so"))
        return list(compiled(case.feeds, device="emulator").values())


def outcome(case, run=emulated):
    """One of the four outcomes, and why."""
    try:
        load_model(case.model)
    except Refused as error:
        return REFUSED, str(error)
    try:
        outputs = run(case)
    except TcschedError as error:
        return FAILED, str(error)
    if len(outputs) != len(case.expected):
        return WRONG, f"{len(outputs)} outputs for {len(case.expected)}"
    faults = filter(None, (_difference(case, *pair) for pair in zip(outputs, case.expected, strict=True)))
    return next(((WRONG, fault) for fault in faults), (RIGHT, ""))


def _difference(case, found, wanted):
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"{found.dtype}{list(found.shape)} for {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind == "f":
        largest = float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
        atol = case.atol + ROUNDINGS[str(wanted.dtype)] * float(np.finfo(wanted.dtype).eps) * largest
        agrees = np.isclose(found.astype(float), wanted.astype(float), case.rtol, atol, equal_nan=True)
    else:
        agrees = found == wanted
    return None if agrees.all() else f"{found[~agrees][:4]} for {wanted[~agrees][:4]}"
