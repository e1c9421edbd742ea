"""The mock driver's own rules. Functions named `child_...` run in a process on it."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Failed
from tcsched._cuda.driver import MOCK_DRIVER_VARIABLE, checked
from tcsched._cuda.fatbin import fatbin
from tcsched._runtime.gpu import open_device
from tcsched._workloads.samples import sample_inputs
from tcsched.emulator._driver import call_on_mock_driver, driver_counts, launch_counts, mock_driver_environment
from tcsched.emulator._driver.child import call_in_environment
from tests.runtime.kernels import assert_right, inputs_of, kernel_of
from tests.runtime.on_mock import STORE_SEVEN, launch, status_of


def child_breaks_rules(cubin, hopper_fatbin):
    from cuda.bindings import driver as cuda

    assert status_of(cuda.cuDeviceGetCount()) == "NOT_INITIALIZED"
    device = open_device()
    assert status_of(cuda.cuMemAlloc(4)) == "INVALID_CONTEXT"
    cuda.cuCtxSetCurrent(device.context)

    address, host = device.allocate(4), np.zeros(8, "uint8")
    assert address % 256 == 0 and device.download(address, (4,), "uint8").tolist() == [255] * 4
    assert status_of(cuda.cuMemAlloc(0)) == "INVALID_VALUE"
    assert status_of(cuda.cuMemAlloc(2**60)) == "OUT_OF_MEMORY"
    assert status_of(cuda.cuMemcpyHtoD(address, host, 5)) == "INVALID_VALUE"
    assert status_of(cuda.cuMemcpyDtoH(host, host.ctypes.data, 4)) == "INVALID_VALUE"
    assert status_of(cuda.cuMemFree(address + 1)) == "INVALID_VALUE"

    assert status_of(cuda.cuModuleLoadData(b"hello\0")) == "INVALID_IMAGE"
    for image in (cubin, hopper_fatbin):
        assert status_of(cuda.cuModuleLoadData(image)) == "NO_BINARY_FOR_GPU"
    odd = checked(cuda.cuModuleLoadData(STORE_SEVEN.replace(b"mov.u32", b"frob.u32")), "loading")
    with pytest.raises(Failed, match=r"INVALID_PTX.*frob"):
        checked(cuda.cuModuleGetFunction(odd, b"store"), "finding")
    module = checked(cuda.cuModuleLoadData(STORE_SEVEN), "loading")
    assert status_of(cuda.cuModuleGetFunction(module, b"other")) == "NOT_FOUND"
    function = checked(cuda.cuModuleGetFunction(module, b"store"), "finding")

    for shape in ({"grid": (0, 1, 1)}, {"grid": (1, 65536, 1)}, {"block": (1, 1, 65)}, {"block": (33, 32, 1)}):
        assert status_of(launch(cuda, function, address, **shape)) == "INVALID_VALUE"
    assert status_of(launch(cuda, function, address, stream=12345)) == "INVALID_HANDLE"
    assert status_of(launch(cuda, function, address, shared_bytes=49153)) == "INVALID_VALUE"
    opt_in = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert status_of(cuda.cuFuncSetAttribute(function, opt_in, 163 * 1024 + 1)) == "INVALID_VALUE"
    assert status_of(cuda.cuFuncSetAttribute(function, opt_in, 163 * 1024)) == "SUCCESS"
    assert not launch_counts()

    stream = device.stream
    cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    checked(launch(cuda, function, address, shared_bytes=49153, stream=stream), "capturing")
    graph = checked(cuda.cuStreamEndCapture(stream), "capturing")
    assert not launch_counts()
    runnable = checked(cuda.cuGraphInstantiate(graph, 0), "building")
    cuda.cuGraphLaunch(runnable, stream)
    cuda.cuGraphExecDestroy(runnable)  # while it is in flight
    assert status_of(cuda.cuMemcpyDtoDAsync(address + 1, address, 2, stream)) == "INVALID_VALUE"
    assert device.download(address, (1,), "int32") == 7 and launch_counts() == {"store": 1}

    cuda.cuModuleUnload(module)
    assert status_of(launch(cuda, function, address)) == "INVALID_HANDLE"


def test_calls_that_the_driver_documents_as_errors_are_errors():
    hopper = kernel_of("tensor_maps")
    call_on_mock_driver(
        "a100", child_breaks_rules, kernel_of("plain").cubin, fatbin(hopper.ptx, hopper.cubin, "sm_90a")
    )


def child_uses_tvm():
    import tvm
    from tvm import s_tir, te

    from tcsched._cuda.nvrtc import compile_cuda

    @tvm.register_global_func("tvm_callback_cuda_compile", override=True)
    def compile_to_fatbin(source, *_):
        binary = compile_cuda(source, "sm_80")
        return bytearray(fatbin(binary.ptx, binary.cubin, "sm_80"))

    x = te.placeholder((96,), "float32")
    schedule = s_tir.Schedule(te.create_prim_func([x, te.compute((96,), lambda i: 2 * x[i], name="twice")]))
    schedule.bind(*schedule.get_loops("twice"), "threadIdx.x")
    twice = tvm.compile(schedule.mod, {"kind": "cuda", "arch": "sm_80"}).jit()
    device = tvm.cuda(0)
    tensors = [tvm.runtime.tensor(np.arange(96, dtype="float32"), device) for _ in range(2)]
    twice(*tensors)
    with pytest.raises(RuntimeError, match="gives no times"):
        twice.time_evaluator(twice.entry_name, device, number=1)(*tensors)
    return tensors[1].numpy(), device.device_name, device.compute_version


def test_tvms_runtime_runs_a_fatbin_and_gets_no_time():
    output, name, version = call_on_mock_driver("a100", child_uses_tvm)
    np.testing.assert_array_equal(output, 2 * np.arange(96))
    assert (name, version) == ("A100 (tcsched mock driver)", "8.0")


def test_it_plays_no_gpu_unless_asked_and_is_never_silent():
    environment = mock_driver_environment("a100")
    del environment[MOCK_DRIVER_VARIABLE]
    program = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    no_device = "100"
    assert done.stdout.strip() == no_device and "mock CUDA driver" in done.stderr


def child_calls(kernel, inputs):
    return kernel(*inputs), launch_counts().total()


def test_launches_can_be_counted_without_being_run_or_run_without_checks():
    call = child_calls, kernel_of("plain"), inputs_of("plain")
    output, launches = call_in_environment(mock_driver_environment("a100", execute=False), *call)
    assert np.isnan(output).all() and launches == 1
    assert_right("plain", call_in_environment(mock_driver_environment("a100", checks=False), *call)[0])


def test_files_in_the_working_folder_are_not_imported(tmp_path, monkeypatch):
    call = child_calls, kernel_of("plain"), inputs_of("plain")
    (tmp_path / "dataclasses.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    assert_right("plain", call_on_mock_driver("a100", *call)[0])


def test_a_child_that_dies_is_reported():
    with pytest.raises(Failed, match="the process on the mock driver exited with 3"):
        call_on_mock_driver("t4", os._exit, 3)


def tvm_finds_the_gpu():
    import tvm

    return tvm.cuda().exist


def test_pytorch_is_kept_from_loading_the_real_cuda_runtime_first(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    assert call_on_mock_driver("a100", tvm_finds_the_gpu)


def child_counts_touched_bytes(kernel):
    kernel(*sample_inputs(kernel.workload, exact=True))
    return driver_counts()["touched_bytes"]


def test_a_sector_that_many_blocks_read_is_touched_once():
    kernel = tcsched.build("dense:m=64,n=128,k=64", "a100", {"block_m": 16, "block_n": 16, "split_k": 1})
    environment = mock_driver_environment("a100", count_touched=True)
    assert call_in_environment(environment, child_counts_touched_bytes, kernel) == kernel.workload.tensor_bytes
