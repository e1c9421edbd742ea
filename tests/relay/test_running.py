"""Relay graphs that run our kernels on the mock driver, and the rest on the host."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tcsched.relay
from tcsched.emulator._driver import launch_counts, mock_driver_environment, run_on_mock_driver
from tcsched.emulator._driver.environment import FOLDER

pytestmark = pytest.mark.relay

HOST = tvm.target.Target("llvm -mtriple=x86_64-linux-gnu")
DENSE = "dense:m=2,n=10,k=1024,out=float32"

# A deployment: TVM's runtime and the library, with no tcsched.
DEPLOYED = """
import ctypes, sys
import numpy as np, tvm
from tvm.contrib import graph_executor
sys.modules["tcsched"] = None
model = graph_executor.GraphModule(tvm.runtime.load_module("model.so")["default"](tvm.cpu()))
model.run(x=np.load("x.npy"))
np.save("y.npy", model.get_output(0).numpy())
launches = ctypes.CDLL("libcuda.so.1").tcsched_mock_driver_launches
launches.restype = ctypes.c_char_p
print(launches().decode())
"""


@pytest.fixture(scope="module", autouse=True)
def on_mock_driver():
    """This TVM has no CUDA of its own, so the mock driver can join this very process."""
    os.environ.update(
        (key, value) for key, value in mock_driver_environment("h100").items() if key.startswith("TCSCHED")
    )
    ctypes.CDLL(str(FOLDER / "libcuda.so.1"))


def whole_numbers(shape, dtype, seed):
    reach = 127 if dtype == "int8" else 1
    return np.random.default_rng(seed).integers(-reach, reach + 1, shape).astype(dtype)


def small_network():
    """conv2d, relu and dense; an input; and NumPy's answer."""
    shapes = (2, 8, 8, 8), (16, 8, 3, 3), (10, 1024)
    x, filters, weights = (whole_numbers(shape, "float16", seed) for seed, shape in enumerate(shapes))
    features = relay.nn.conv2d(relay.var("x", shape=x.shape, dtype="float16"), relay.const(filters), padding=(1, 1))
    scores = relay.nn.dense(relay.nn.batch_flatten(relay.nn.relu(features)), relay.const(weights), out_dtype="float32")
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    expected = np.maximum(np.einsum("nchwij,ocij->nohw", windows, filters), 0).reshape(2, -1) @ weights.T
    return tvm.IRModule.from_expr(scores), x, expected


def logged(path, **knobs):
    """Writes a log that favours a config, and gives the names of the launches that this config has."""
    config = {"template": "mma", "block_m": 32, "block_n": 32, "block_k": 32, "warps_m": 1, "warps_n": 1, **knobs}
    record = {"format": 1, "workload": DENSE, "gpu": "h100", "arch": "sm_90a", "config": config}
    path.write_text(json.dumps({**record, "origin": "measured", "status": "ok", "seconds": 1e-6}) + "\n")
    others = [folder for folder in os.get_exec_path() if folder != sysconfig.get_path("scripts")]
    command = [shutil.which("tcsched", path=os.pathsep.join(others)), "export", DENSE, "--gpu=h100", f"--log={path}"]
    (kernel,) = json.loads(subprocess.check_output([*command, f"--output={path.parent}", "--json"]))["kernels"]
    assert kernel["config"] == config
    return kernel["launches"]


def run_here(library, **inputs):
    model, before = graph_executor.GraphModule(library["default"](tvm.cpu())), launch_counts()
    model.run(**inputs)
    return model.get_output(0).numpy(), launch_counts() - before


def test_an_exported_library_holds_the_logged_kernel_and_matches_numpy(tmp_path):
    module, x, expected = small_network()
    launches = logged(tmp_path / "log.jsonl", stages=3, split_k=4)
    registration = tcsched.relay.register(gpu="h100", log=tmp_path / "log.jsonl", from_cpu=True)
    with registration, tvm.transform.PassContext(opt_level=3):
        library = relay.build(module, HOST)
    library.export_library(tmp_path / "model.so")
    np.save(tmp_path / "x.npy", x)

    done = run_on_mock_driver(
        [sys.executable, "-c", DEPLOYED], "h100", cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)
    ran = dict(line.split() for line in done.stdout.decode().strip().splitlines())
    assert [ran.pop(name) for name in launches] == ["1"]
    assert {name.split("_")[1] for name in ran} == {"conv2d"}

    failed = run_on_mock_driver([sys.executable, "-c", DEPLOYED], "t4", cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1 and "built for another arch" in failed.stderr


def test_a_library_built_with_cuda_12_runs_on_driver_535(tmp_path):
    module, x, expected = small_network()
    np.save(tmp_path / "x.npy", x)
    environment = mock_driver_environment("h100", driver_version=12020)

    def deployed(cuda):
        with tcsched.relay.register(gpu="h100", from_cpu=True, cuda=cuda):
            relay.build(module, HOST).export_library(tmp_path / "model.so")
        command = [sys.executable, "-c", DEPLOYED]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    assert "no CUDA 13 driver" in deployed(13).stderr
    assert deployed(12).returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def test_each_build_reads_the_log_again_and_runs_without_an_export(tmp_path):
    module, x, expected = small_network()
    log = tmp_path / "log.jsonl"
    log.touch()
    with tcsched.relay.register(gpu="h100", log=log, from_cpu=True):
        builds = [(logged(log, stages=3, split_k=split_k), relay.build(module, HOST)) for split_k in (4, 1)]
    for launches, library in builds:
        output, ran = run_here(library, x=x)
        np.testing.assert_array_equal(output, expected)
        assert [name for name in ran if "dense" in name] == launches


def test_transposes_and_int8_are_exact():
    a, b, c = (whole_numbers(shape, "int8", 1) for shape in [(2, 40, 16), (2, 40, 24), (24, 7)])
    left, right = relay.var("a", shape=a.shape, dtype="int8"), relay.var("b", shape=b.shape, dtype="int8")
    batched = relay.nn.batch_matmul(left, right, "int32", transpose_a=True, transpose_b=False)
    rows = relay.reshape(relay.cast(relay.right_shift(batched, relay.const(12)), "int8"), (32, 24))
    module = tvm.IRModule.from_expr(relay.nn.matmul(rows, relay.const(c), out_dtype="int32"))
    with tcsched.relay.register(gpu="h100", from_cpu=True):
        output, ran = run_here(relay.build(module, HOST), a=a, b=b)
    accumulator = a.astype("int32").transpose(0, 2, 1) @ b
    np.testing.assert_array_equal(output, (accumulator >> 12).astype("int8").reshape(32, 24).astype("int32") @ c)
    assert {name.split("_")[1] for name in ran} == {"batch", "dense"}


def test_an_open_batch_is_one_kernel_in_the_virtual_machine():
    w = whole_numbers((24, 64), "float16", 0)
    module = tvm.IRModule.from_expr(
        relay.nn.dense(relay.var("x", shape=(relay.Any(), 64), dtype="float16"), relay.const(w))
    )
    with tcsched.relay.register(gpu="h100", from_cpu=True):
        machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(module, HOST), tvm.cpu())
    before = launch_counts()
    for rows in (1, 300):
        x = whole_numbers((rows, 64), "float16", rows)
        np.testing.assert_array_equal(machine.run(x).numpy(), x.astype("float32") @ w.T)
    assert list((launch_counts() - before).values()) == [2]


def test_a_cpu_target_is_left_alone_unless_asked():
    module, *_ = small_network()
    with tcsched.relay.register(gpu="h100"):
        library = relay.build(module, HOST)
    assert not library.get_lib().imported_modules
