"""tcsched.hpp, built against the pip packages and run on the mock driver. `tests/test_docs.py` runs its tutorial."""

import json
import random
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser
import pytest
import torch
from click.testing import CliRunner

import tcsched
from tcsched._runtime.model.safetensors import write_safetensors
from tcsched._tools.cli.cpp import command
from tcsched.emulator._driver import run_on_mock_driver
from tests.compiler.frontend.support import run_onnxruntime
from tests.compiler.frontend.test_onnx_branches import ON_DATA, ON_SIZES, one_or_two_kernels
from tests.compiler.frontend.test_onnx_loops import until_small
from tests.compiler.passes.models import integers, model, op

pytestmark = pytest.mark.slow

WEIGHTS = {"first": integers(64, 64, limit=1), "second": integers(64, 16, seed=1, limit=1)}


def cpp(*options):
    return CliRunner().invoke(command, options, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the program, and one model as `whole.so` and as `code.so` with `weights`."""
    folder = tmp_path_factory.mktemp("cpp")
    source = Path(__file__).with_name("cpp_calls.cpp")
    subprocess.run(
        ["c++", "-Wall", "-Werror", "-MD", source, *shlex.split(cpp()), "-o", "calls"], cwd=folder, check=True
    )
    layers = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        layers (float16[rows, 64] x) => (float16[rows, 16] y) {
            product = MatMul(x, first)
            hidden = Relu(product)
            y = MatMul(hidden, second)
        }
    """)
    layers.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    tcsched.compile(layers, "a100", folder / "whole.so", shapes={"x": "1..32x64"})
    tcsched.compile(layers, "a100", folder / "code.so", shapes={"x": "1..32x64"}, weights=folder / "weights")
    return folder


def right(x, weights=WEIGHTS):
    return np.maximum(x.astype(float) @ weights["first"], 0) @ weights["second"]


def run(folder, *steps, gpu="a100"):
    """A step is a line, or a call as (model, stream, inputs). Returns what each printed."""
    lines = []
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            words = ["call", *step[:2]]
            for name, array in step[2].items():
                array.tofile(folder / f"{number}.{name}")
                words += [name, array.dtype, f"{number}.{name}", array.ndim, *array.shape]
            step = " ".join(map(str, words))
        lines.append(step + "\n")
    done = run_on_mock_driver(["./calls"], gpu, cwd=folder, input="".join(lines), capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def result(folder, line, name, dtype="float16"):
    return np.fromfile(folder / f"{line}-{name}.bin", dtype)


def test_every_cuda_header_and_library_is_a_pip_packages(folder):
    headers = [word for word in next(folder.glob("*.d")).read_text().split() if "cuda" in Path(word).name]
    files = json.loads(cpp("--json"))["files"]
    assert headers and files == cpp("--files").splitlines()
    assert all(Path(each).is_relative_to(sysconfig.get_path("platlib")) for each in headers + files)
    assert shlex.split(cpp("--cflags") + cpp("--libs")) == shlex.split(cpp())


def test_models_on_two_streams_keep_their_results_apart_at_any_sizes(folder):
    tuned = {name: -array for name, array in WEIGHTS.items()}
    write_safetensors(folder / "tuned", tuned)
    loads, generator = (
        ["load whole.so", "load whole.so", "load code.so weights", "load code.so tuned"],
        random.Random(0),
    )
    calls = [
        (
            generator.randrange(4),
            generator.randrange(2),
            {"x": integers(generator.randint(1, 32), 64, seed=seed, limit=1)},
        )
        for seed in range(24)
    ]
    assert set(run(folder, *loads, *calls)) == {"ok"}
    for line, (number, _, inputs) in enumerate(calls, len(loads)):
        wanted = right(inputs["x"], tuned if number == 3 else WEIGHTS)
        np.testing.assert_array_equal(result(folder, line, "y"), wanted.ravel())


def test_a_bad_call_is_an_error_and_the_model_stays_usable(folder):
    x = integers(4, 64, limit=1)
    refusals = {
        "axis 1 of the input 'x' must have size 64": {"x": x[:, :32].copy()},
        "the model is compiled for 1 to 32": {"x": integers(33, 64)},
        "the input 'x' has rank 1": {"x": x[0]},
        "the input 'x' is float32": {"x": x.astype("float32")},
        "the input 'x' is missing": {"z": x},
        "has no input 'z'": {"x": x, "z": x},
    }
    _, *printed, last = run(folder, "load whole.so", *((0, 0, each) for each in (*refusals.values(), {"x": x})))
    assert [words in line for words, line in zip(refusals, printed, strict=True)] == [True] * len(refusals), printed
    assert last == "ok"
    np.testing.assert_array_equal(result(folder, len(refusals) + 1, "y"), right(x).ravel())


def test_a_wrong_file_is_an_error(folder):
    write_safetensors(folder / "lacking", {"first": WEIGHTS["first"]})
    write_safetensors(folder / "misshapen", {**WEIGHTS, "second": WEIGHTS["second"].T})
    (folder / "empty").touch()
    refusals = {
        "absent.so": "No such file",
        "empty": "it is empty",
        "weights": "is not a shared library",
        "code.so": "needs its file of weights",
        "whole.so weights": "holds its own weights",
        "code.so absent": "No such file",
        "code.so whole.so": "is damaged",
        "code.so lacking": "lacks the tensor 'second'",
        "code.so misshapen": "'second' in 'misshapen' is F16[16,64], and must be F16[64,16]",
    }
    printed = run(folder, *(f"load {files}" for files in refusals))
    assert [words in line for words, line in zip(refusals.values(), printed, strict=True)] == [True] * 9, printed
    assert run(folder, "load whole.so", gpu="h100") == ["the model is compiled for sm_80, and the GPU is sm_90."]


def test_a_file_that_is_cut_or_a_library_with_a_changed_bit_is_refused(folder):
    generator, steps = random.Random(0), []
    library, weights = (folder / "whole.so").read_bytes(), (folder / "weights").read_bytes()
    for number in range(10):
        (folder / f"cut{number}.so").write_bytes(library[: generator.randrange(len(library))])
        (folder / f"cut{number}").write_bytes(weights[: generator.randrange(len(weights) >> number)])
        changed = bytearray(library)
        changed[library.index(b"mma.sync") + generator.randrange(2000)] ^= 1
        (folder / f"changed{number}.so").write_bytes(changed)
        steps += [f"load cut{number}.so", f"load code.so cut{number}", f"load changed{number}.so"]
    printed = run(folder, *steps)
    assert len(printed) == len(steps) and all("is damaged" in line for line in printed), printed


class Large(torch.nn.Module):
    def forward(self, x, indices):
        return x[indices][x[indices] > 4]


def test_a_shape_that_depends_on_values_is_served_and_an_index_out_of_range_is_an_error(folder):
    x = np.int32([5, 6, 7, 1, 9, 9])
    tcsched.compile(torch.export.export(Large(), (torch.from_numpy(x), torch.arange(4))), "a100", folder / "values.so")
    calls = [(0, 1, {"x": x, "indices": np.int64(indices)}) for indices in ([0, 1, 6, 3], [0, 3, 2, 1])]
    _, refusal, last = run(folder, "load values.so", *calls)
    assert ("index out of range" in refusal, last) == (True, "ok")
    assert result(folder, 2, "output", "int32").tolist() == [5, 7, 6]


@pytest.mark.parametrize("condition", [ON_SIZES, ON_DATA], ids=["sizes", "data"])
def test_a_model_takes_each_of_its_branches(folder, condition):
    source, arrays = one_or_two_kernels("", condition), [np.full((3, 4), 2, "float32"), np.full((2, 4), -2, "float32")]
    tcsched.compile(source, "a100", folder / "branches.so", shapes={"x": "n,4"})
    assert set(run(folder, "load branches.so", *((0, 1, {"x": x}) for x in arrays))) == {"ok"}
    assert [result(folder, line, "y", "float32").tolist() for line in (1, 2)] == [[-2] * 12, [0.5] * 8]


def test_a_loop_takes_any_number_of_steps(folder):
    source = until_small()
    tcsched.compile(source, "a100", folder / "loop.so", shapes={"x": "n"})
    rest = {"rate": np.array(0.5, "float32"), "most": np.array(0)}
    calls = [{"x": np.full(3, size, "float32"), **rest} for size in (40, 1)]
    assert set(run(folder, "load loop.so", *((0, 1, feeds) for feeds in calls))) == {"ok"}
    for line, feeds in enumerate(calls, start=1):
        assert result(folder, line, "rows", "float32").tolist() == run_onnxruntime(source, feeds)[1].ravel().tolist()


def test_a_library_that_needs_python_is_refused(folder):
    tcsched.compile(model(lambda x: op.unique(x), ((6,), "int32")), "a100", folder / "unique.so")
    assert run(folder, "load unique.so") == ["'unique.so' calls relax.run.unique, which TVM has only in Python."]


class Totals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("product", torch.arange(4.0))

    def forward(self, x):
        return self.total.add_(x) + self.product.mul_(x)


def test_a_model_keeps_its_state_until_it_is_reset(folder):
    tcsched.compile(torch.export.export(Totals(), (torch.ones(4),)), "a100", folder / "totals.so")
    x, module = np.float32([1, 2, 3, 4]), Totals()
    first, second = (module(torch.from_numpy(x)).numpy() for _ in range(2))
    steps = ["load totals.so", (0, 0, {"x": x}), (0, 1, {"x": x}), "reset 0 0", (0, 1, {"x": x})]
    assert set(run(folder, *steps)) == {"ok"}
    np.testing.assert_array_equal(
        [result(folder, line, "output", "float32") for line in (1, 2, 4)], [first, second, first]
    )
