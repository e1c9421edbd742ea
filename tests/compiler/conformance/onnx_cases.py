"""ONNX's own node tests, compiled for an A100 and run in the emulator.

    python -m tests.compiler.conformance.onnx_cases [--batch N] [--all-inputs] [PATTERN ...]

A case's first input is the model's input, and its others are weights. With `--all-inputs` the others are inputs too,
but for those in `MUST_BE_CONSTANT`.
"""

import argparse
import fnmatch
import functools
import itertools
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.compose

import tcsched
from tcsched._base.errors import Refused, TcschedError
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.onnx.definitions import opset_of

DTYPES = {"float32", "float16", "bool", "int8", "uint8", "int32", "int64"}
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
RIGHT, WRONG, REFUSED, FAILED = "right", "wrong", "refused", "failed after import"
# A case's own absolute tolerance is 1e-7, which no sum that cancels can meet, and its expected values were themselves
# rounded at every step. So an error may also be this many roundings of the output's largest value.
ROUNDINGS = {"float16": 2, "float32": 8}
# By the standard's name for the input: the axes that an operator works along, and the numbers that lay its result out.
MUST_BE_CONSTANT = {
    *("axis", "axes", "steps", "pads", "scales", "image_shape", "block_shape", "frame_step", "frame_length"),
    *("AffineGrid.size", "CenterCropPad.shape"),
}
BATCH = 24  # cases to a model: a library of its own for each takes several times as long


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float
    atol: float

    @property
    def opset(self):
        return opset_of(self.model, 0)


@functools.cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases()


@functools.cache
def all_cases():
    return [case for test in node_tests() if (case := _case(test, lambda _: True))]


@functools.cache
def cases_with_all_inputs():
    """Only those that have more inputs than they have in `all_cases`."""
    cases = (_case(test, functools.partial(_must_be_constant, test.model)) for test in node_tests())
    return [case for case in cases if case and len(case.feeds) > 1]


def _must_be_constant(model, name):
    for node in model.graph.node:
        formals = onnx.defs.get_schema(node.op_type, opset_of(model, 0)).inputs
        roles = {formal.name for formal, given in zip(formals, node.input, strict=False) if given == name}
        keeps_ratio = any(each.name == "keep_aspect_ratio_policy" for each in node.attribute)  # so sizes are scales
        if MUST_BE_CONSTANT & {*roles, *(f"{node.op_type}.{role}" for role in roles)} or (
            keeps_ratio and "sizes" in roles
        ):
            return True
    return False


def _case(test, is_weight):
    nodes = test.model.graph.node
    if "_expanded" in test.name or "training" in test.name:
        return None
    if any(node.domain not in ("", "ai.onnx") or node.op_type in RANDOM for node in nodes):
        return None
    inputs, outputs = (list(map(_array, values)) for values in test.data_sets[0])
    if not all(isinstance(array, np.ndarray) and str(array.dtype) in DTYPES for array in inputs + outputs):
        return None
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    feeds = {}
    for info, array in zip(model.graph.input, inputs, strict=True):
        if feeds and is_weight(info.name):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
        else:
            code, feeds[info.name] = onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array
            info.CopyFrom(onnx.helper.make_tensor_value_info(info.name, code, array.shape))
    return Case(test.name, model, feeds, outputs, test.rtol, test.atol)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def outcomes(cases, batch=BATCH):
    """Yields each case with one of the four outcomes, and why."""
    imported = []
    for case in cases:
        try:
            load_model(case.model)
            imported.append(case)
        except Refused as error:
            yield case, REFUSED, str(error)
    for _, group in itertools.groupby(sorted(imported, key=lambda case: case.opset), lambda case: case.opset):
        while together := list(itertools.islice(group, batch)):
            yield from _judged(together)


def _judged(cases):
    """They are one model if that works, and are halved until it does."""
    feeds = {f"{case.name}/{name}": array for case in cases for name, array in case.feeds.items()}
    try:
        with tempfile.TemporaryDirectory() as folder:
            compiled = tcsched.compile(_side_by_side(cases), "a100", Path(folder, "model.so"))
            with tcsched.load(compiled.path, device="emulator") as model:
                found = model(feeds)
    except TcschedError as error:
        if len(cases) == 1:
            yield cases[0], FAILED, str(error)
        else:
            yield from _judged(cases[: len(cases) // 2])
            yield from _judged(cases[len(cases) // 2 :])
        return
    for case in cases:
        outputs = [found[f"{case.name}/{info.name}"] for info in case.model.graph.output]
        faults = filter(None, (_difference(case, *pair) for pair in zip(outputs, case.expected, strict=True)))
        yield next(((case, WRONG, fault) for fault in faults), (case, RIGHT, ""))


def _side_by_side(cases):
    whole = onnx.helper.make_model(onnx.GraphProto(), opset_imports=cases[0].model.opset_import)
    for case in cases:
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/"))
    return whole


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--batch", type=int, default=BATCH, help="cases to a model")
    parser.add_argument("--all-inputs", action="store_true", help="make no weight of what can be an input")
    options, counts = parser.parse_args(), Counter()
    cases = cases_with_all_inputs() if options.all_inputs else all_cases()
    cases = [case for case in cases if any(fnmatch.fnmatch(case.name, each) for each in options.patterns)]
    for case, outcome, why in outcomes(cases, options.batch):
        counts[outcome] += 1
        if outcome != RIGHT:
            print(f"{outcome}: {case.name}: {why}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
