"""Serving uses TVM's runtime libraries alone. Each test needs a process that has imported nothing."""

import sys

import numpy as np
import pytest

import tcsched
from tcsched.emulator._driver import run_on_mock_driver
from tests.compiler.passes.models import integers, model, op
from tests.runtime.serve.models import assert_outputs, inputs_for, two_layers_in_numpy

START = """
import pathlib, sys
import numpy as np
import tcsched

def heavy_parts():
    mapped = pathlib.Path("/proc/self/maps").read_text()
    return [name for name in ("libtvm_compiler", "libtorch") if name in mapped]

library, inputs = sys.argv[1], dict(np.load("inputs.npz"))
"""


@pytest.fixture
def run(tmp_path):
    def run(script, library, inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        command = [sys.executable, "-c", START + script, library]
        done = run_on_mock_driver(command, "h100", cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(), dict(np.load(tmp_path / "outputs.npz"))

    return run


COMMANDS = """
from tcsched._cuda.gpus import resolve_gpu
from tcsched._runtime.serve.emulated import _process_for
from tcsched._tools.cli.main import main

tcsched.load(library)(inputs)
assert not heavy_parts(), heavy_parts()
for command in ("bench", "run --inputs inputs.npz --outputs outputs.npz --device emulator"):
    sys.argv[1:] = [*command.split(), library]
    assert main() == 0
child = _process_for(resolve_gpu("h100")).call(pathlib.Path("/proc/self/maps").read_text)
print(heavy_parts(), "libtvm_runtime_cuda" in child, "libtvm_compiler" in child)
"""


def test_load_run_and_bench_map_neither_the_compiler_nor_pytorch(run, static):
    lines, outputs = run(COMMANDS, static.path, inputs_for(0))
    assert lines[-1] == "[] True False"
    assert_outputs(outputs, two_layers_in_numpy(**inputs_for(0)))


TVM_AFTERWARDS = """
loaded = tcsched.load(library)
loaded(inputs)
sys.modules["torch"] = None  # only to save time
import tvm

on_gpu = {name: tvm.runtime.tensor(array, tvm.cuda()) for name, array in inputs.items()}
outputs = {name: tensor.numpy() for name, tensor in loaded(on_gpu).items()}
plain = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cuda())["main"](*on_gpu.values())
again = tcsched.load(library)(on_gpu)
assert (plain[0].numpy() == outputs["output_0"]).all() and (again["output_0"].numpy() == outputs["output_0"]).all()
loaded.close()
np.savez("outputs.npz", **outputs)
print(heavy_parts())
"""


@pytest.mark.slow
def test_tvm_may_be_imported_after_a_model_has_run(run, static):
    lines, outputs = run(TVM_AFTERWARDS, static.path, inputs_for(1))
    assert lines == ["['libtvm_compiler']"]
    assert_outputs(outputs, two_layers_in_numpy(**inputs_for(1)))


@pytest.mark.slow
def test_a_library_that_calls_one_of_tvms_python_functions_still_gets_it(run, tmp_path):
    mod = model(lambda x: op.shape_to_tensor(op.shape_of(op.unique(x))), ((6,), "int32"))
    library = tcsched.compile(mod, "h100", tmp_path / "unique.so")
    x = integers(6, limit=1).astype("int32")
    script = "np.savez('outputs.npz', **tcsched.load(library)(inputs)); print(heavy_parts()[0])"
    lines, outputs = run(script, library.path, {"x": x})
    assert lines == ["libtvm_compiler"]
    assert list(outputs["output"]) == [len(set(x))]
