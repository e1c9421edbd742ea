"""Every host on GPU 1, while GPU 0 is of an arch that runs none of the code.

Functions named `child_...` run in a process on the mock driver.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._runtime.call import call_kernel
from tcsched._runtime.gpu import open_device
from tcsched._runtime.serve.model import why_no_gpu
from tcsched._tools.export.source import function_name
from tcsched._tools.export.write import write_kernels
from tcsched.emulator._driver import mock_driver_environment
from tests.runtime.kernels import assert_right, inputs_of, kernel_of
from tests.runtime.on_mock import current_context, new_stream, on_mock
from tests.tools.export.test_functions import WRONG_GPU, PlainCall, compile_library
from tests.tools.operators import producers
from tests.tools.operators.support import K, M, N, integers, matmul


def from_every_kind_of_thread(run):
    """One that has no context, and this one while it is on each GPU. None may find its context changed."""

    def keeps_its_context():
        before = current_context()
        run()
        assert current_context() == before

    ThreadPoolExecutor().submit(keeps_its_context).result()
    for ordinal in range(2):
        with open_device(ordinal).current():
            keeps_its_context()


def child_calls_kernels(kernel, inputs, library):
    outputs = []
    from_every_kind_of_thread(lambda: outputs.append(call_kernel(kernel, inputs, "gpu", 1)))
    with pytest.raises(Refused, match=r"is for sm_90a, and the T4 .* is sm_75"):
        kernel(*inputs)
    plain = PlainCall(library, kernel, inputs, {}, ordinal=1)
    with open_device(0).current():
        assert plain() == WRONG_GPU
    with open_device(1).current():
        assert plain() == 0
    return [*outputs, plain.output()]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    write_kernels([kernel_of("tensor_maps_split")], folder, "net")
    return compile_library(folder)


def test_kernels_and_plain_c_functions(library):
    job = kernel_of("tensor_maps_split"), inputs_of("tensor_maps_split")
    for output in on_mock(child_calls_kernels, *job, library, gpu="t4", second_gpu="h100"):
        assert_right("tensor_maps_split", output)


def child_calls_packed(kernel, inputs, library):
    import tvm
    import tvm_ffi

    function, outputs = tvm.runtime.load_module(library)[function_name("net", kernel.workload) + "_packed"], []
    arrays = *inputs, np.zeros(kernel.workload.output_shape, kernel.workload.out)
    for ordinal in (1, 0):  # each context gets its own copy of the code

        def call(gpu=tvm.cuda(ordinal), stream=new_stream(ordinal)):  # noqa: B008
            with open_device(gpu.index).current():
                tensors = [tvm.runtime.tensor(array, gpu) for array in arrays]
            with tvm_ffi.use_raw_stream(gpu, stream):
                function(*tensors)
            with open_device(gpu.index).current():
                gpu.sync(stream)
                outputs.append(tensors[-1].numpy())
                tensors.clear()

        from_every_kind_of_thread(call)
    return outputs


@pytest.mark.slow
def test_packed_c_functions(library):
    job = kernel_of("tensor_maps_split"), inputs_of("tensor_maps_split")
    for output in on_mock(child_calls_packed, *job, library, gpu="h100"):
        assert_right("tensor_maps_split", output)


def child_calls_operators():
    import tvm

    stream, values, weights = new_stream(1), integers(M, K), integers(N, K)
    for kind in (producers.torch_like(stream, 1), producers.cupy_like(stream, 1), producers.jax_like(1)):

        def call(kind=kind):
            shifted = kind(np.append(np.float16(0), values)).viewed(lambda view: view[1:].reshape(M, K))
            y = tcsched.dense(shifted, kind(weights), copy=True)
            open_device(1).synchronize(stream)
            np.testing.assert_array_equal(y.host(), matmul(values, weights))

        from_every_kind_of_thread(call)
    for gpu in (tvm.cuda(1), tvm.cuda(0), tvm.cuda(1)):  # each gets a kernel for its own arch
        y = tcsched.dense(tvm.runtime.tensor(values, gpu), tvm.runtime.tensor(weights, gpu))
        assert y.device == gpu
        np.testing.assert_array_equal(y.numpy(), matmul(values, weights))


@pytest.mark.slow
def test_operators():
    on_mock(child_calls_operators, gpu="t4", second_gpu="a100")


@pytest.mark.slow
def test_commands_use_the_gpu_that_is_visible_and_one_process_at_a_time(tmp_path):
    environment = mock_driver_environment("t4", second_gpu="a100", visible="1", exclusive_locks=tmp_path)

    def report_of(*words):
        command = [sys.executable, "-m", "tcsched", *words, "--json"]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    spec = "dense:m=64,n=64,k=64"
    report_of("pack", spec, "--gpu", "local", "--trials", "2", "-o", "pack.pyz")
    assert not list(tmp_path.glob("*.lock")), "compiling must not take the GPU"
    summary = report_of("measure", "pack.pyz", "--out", "results")
    assert (summary["gpu"], summary["trials"], summary["failures"]) == ("a100", 2, {})
    assert report_of("tune", spec, "--gpu", "local", "--trials", "1", "--log", "log.jsonl")["gpu"] == "a100"
    assert report_of("bench", spec, "--gpu", "local")["gpu"] == "a100"
    assert [path.name for path in tmp_path.glob("*.lock")] == ["gpu1.lock"]


def child_tries_both_gpus(jobs):
    """For each kernel and GPU: whether the launcher takes it, and the status of its C function. Models too."""
    assert [bool(why_no_gpu(arch, gpu)) for arch in ("sm_86", "sm_87") for gpu in range(2)] == [True, True, False, True]
    outcomes = []
    for kernel, inputs, library in jobs:
        for ordinal in range(2):
            try:
                runs = np.isfinite(call_kernel(kernel, inputs, "gpu", ordinal)).all()
            except Refused:
                runs = False
            with open_device(ordinal).current():
                outcomes.append((runs, PlainCall(library, kernel, inputs, {}, ordinal=ordinal)()))
    return outcomes


def test_orin_shares_no_code_with_other_gpus_of_its_major_version(tmp_path):
    jobs = []
    for kernel in (kernel_of("plain"), tcsched.build(str(kernel_of("plain").workload), "sm_87", {"template": "mma"})):
        write_kernels([kernel], tmp_path / kernel.arch, "net")
        jobs.append((kernel, inputs_of("plain"), compile_library(tmp_path / kernel.arch)))
    refused, runs = (False, WRONG_GPU), (True, 0)
    assert on_mock(child_tries_both_gpus, jobs, gpu="sm_87", second_gpu="sm_89") == [refused, runs, runs, refused]
