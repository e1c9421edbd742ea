"""The exported functions of every template, plain and packed. Those named `child_...` run on the mock driver."""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tcsched._runtime.gpu import open_device
from tcsched._tools.export.source import function_name, header_text, workspace_for_every_call
from tcsched._tools.export.write import write_kernels
from tcsched.emulator._driver import call_on_mock_driver, driver_counts, launch_counts
from tests.runtime.kernels import CASES, assert_right, inputs_of, kernel_of, names_for
from tests.runtime.on_mock import new_stream, plant_fault, write_later
from tests.tools.operators.producers import cupy_like

BAD_ADDRESS, BAD_EXTENT, OVERLAP, WRONG_GPU, INVALID_CONTEXT, INVALID_HANDLE = -1, -2, -3, -5, 201, 400
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def compile_library(folder):
    command = ["cc", "-std=c99", *STRICT, "-shared", "-fPIC", "net.c", "-o", "net.so", "-ldl", "-pthread"]
    subprocess.run(command, cwd=folder, check=True)
    return str(folder / "net.so")


@pytest.fixture(scope="module")
def library_for(tmp_path_factory):
    @functools.cache
    def build(gpu):
        folder = tmp_path_factory.mktemp(gpu)
        write_kernels([kernel_of(name) for name in names_for(gpu)], folder, "net")
        return compile_library(folder)

    return build


def job_of(name):
    return kernel_of(name), inputs_of(name), CASES[name].extents


class PlainCall:
    def __init__(self, library, kernel, inputs, extents, ordinal=0):
        self.device, self.extents, self.out = open_device(ordinal), extents, kernel.workload.output
        self.function = ctypes.CDLL(library)[function_name("net", kernel.workload)]
        sizes = [*(array.nbytes for array in inputs), self.out.nbytes_at(extents)]
        self.addresses = [self.device.allocate(size) for size in sizes]
        nbytes = workspace_for_every_call(kernel) or kernel.workspace.nbytes_at(extents)
        self.workspace = self.device.allocate(nbytes) if nbytes else None
        for address, array in zip(self.addresses, inputs, strict=False):
            self.device.upload(address, array)

    def __call__(self, addresses=None, extents=None, **pointers):
        pointers = {"workspace": self.workspace, "stream": self.device.stream, **pointers}
        tensors = map(ctypes.c_void_p, addresses or self.addresses)
        return self.function(*tensors, *(extents or self.extents.values()), *map(ctypes.c_void_p, pointers.values()))

    def output(self):
        return self.device.download(self.addresses[-1], self.out.shape_at(self.extents), self.out.dtype)


def child_calls_plainly(library, jobs):
    calls = [PlainCall(library, *job) for job in jobs]
    with open_device().current():
        assert [call() for call in calls] == [0] * len(calls)
    return [call.output() for call in calls]


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_plain_functions_give_the_right_result(gpu, library_for):
    names = names_for(gpu)
    outputs = call_on_mock_driver(gpu, child_calls_plainly, library_for(gpu), list(map(job_of, names)))
    for name, output in zip(names, outputs, strict=True):
        assert_right(name, output)


def test_a_workspace_that_grows_without_end_has_no_macro():
    header = header_text("net", [kernel_of("norm_first")])
    assert "dynamic_m_workspace_bytes_at(int32_t m)" in header and "dynamic_m_workspace_bytes " not in header


def test_the_source_is_also_valid_cpp(library_for):
    source = Path(library_for("h100")).with_suffix(".c")
    subprocess.run(["c++", "-x", "c++", "-std=c++11", *STRICT, "-fsyntax-only", source], check=True)


def child_misuses(library, split_job, dynamic_job, conv_job):
    split, dynamic, conv = (PlainCall(library, *job) for job in (split_job, dynamic_job, conv_job))
    x, w, bias, out = split.addresses
    assert split() == INVALID_CONTEXT
    with open_device().current():
        assert split([x + 2, w, bias, out]) == split([x, w, None, out]) == split(workspace=None) == BAD_ADDRESS
        assert split([x, w, bias, x + 16]) == split(workspace=out) == OVERLAP
        assert split(stream=12345) == INVALID_HANDLE
        assert dynamic(extents=[0, 5]) == dynamic(extents=[1, -1]) == dynamic(extents=[2**30, 2**30]) == BAD_EXTENT
        assert conv(extents=[2**31 // 81]) == BAD_EXTENT  # its rows would not fit 32 bits
    return launch_counts()


def test_bad_arguments_get_a_status_and_no_launch(library_for):
    jobs = map(job_of, ["workspace", "extents", "opt_in"])
    assert not call_on_mock_driver("a100", child_misuses, library_for("a100"), *jobs)


def child_calls_packed(library, jobs):
    import tvm

    module, outputs = tvm.runtime.load_module(library), []
    for kernel, inputs, extents in jobs:
        function = module[function_name("net", kernel.workload) + "_packed"]
        on_host = [*inputs, np.zeros(kernel.workload.output.shape_at(extents), kernel.workload.out)]
        on_gpu = [tvm.runtime.tensor(array, tvm.cuda(0)) for array in on_host]
        function(*on_gpu)
        function(*on_host)
        np.testing.assert_array_equal(on_gpu[-1].numpy(), on_host[-1])
        outputs.append(on_host[-1])

        x, *rest = on_host
        first, second = (tensor.name for tensor in kernel.workload.inputs[:2])
        before = launch_counts()
        for arguments, words in [
            (rest, "pass the inputs, then the output"),
            ([3, *rest], f"{first} is not a tensor"),
            ([x.astype("float32"), *rest], f"{first} must be {x.dtype}"),
            ([x[..., 1:].copy(), *rest], f"{first} has the wrong shape"),
            ([np.asfortranarray(x), *rest], f"{first} is not contiguous"),
            ([on_gpu[0], *rest], f"{second} must be on one CUDA GPU"),
        ]:
            with pytest.raises(ValueError, match=words):
                function(*arguments)
        assert launch_counts() == before
    return outputs


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_packed_functions_take_dlpack_tensors_on_the_gpu_or_the_host(gpu, library_for):
    names = names_for(gpu)
    outputs = call_on_mock_driver(gpu, child_calls_packed, library_for(gpu), list(map(job_of, names)))
    for name, output in zip(names, outputs, strict=True):
        assert_right(name, output)


def child_calls_with_cupy(library, kernel, inputs):
    import tvm
    import tvm_ffi

    function = tvm.runtime.load_module(library)[function_name("net", kernel.workload) + "_packed"]
    on_host = [*inputs, np.zeros(kernel.workload.output_shape, kernel.workload.out)]
    stream, outputs, waits = new_stream(), [], []
    ndarray = cupy_like(stream)

    def call(tensors):
        before = driver_counts()
        function(*tensors)
        waits.append((driver_counts() - before)["synchronizations"])

    for named_stream in (0, stream):
        arrays = [ndarray(np.zeros_like(array)) for array in on_host]
        for array, values in zip(arrays, inputs, strict=False):
            write_later(array._address, values, stream)
        with tvm_ffi.use_raw_stream(tvm.cuda(), named_stream):
            call(arrays)
        open_device().synchronize(stream)
        outputs.append(arrays[-1].host())
    call(kept := [tvm.runtime.tensor(array, tvm.cuda()) for array in on_host])
    outputs.append(kept.pop().numpy())
    kept.clear()

    plant_fault(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        function(*on_host)
    return outputs, waits


def test_only_a_call_whose_stream_tvm_ffi_cannot_know_waits_and_a_fault_is_an_error(library_for):
    job = kernel_of("workspace"), inputs_of("workspace")
    outputs, waits = call_on_mock_driver("a100", child_calls_with_cupy, library_for("a100"), *job)
    for output in outputs:
        assert_right("workspace", output)
    assert waits == [1, 0, 0]


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_and_rank", ctypes.c_int32 * 3),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


def child_plays_relay(library, host_library, job):
    host = ctypes.CDLL(host_library, ctypes.RTLD_GLOBAL)
    plain = PlainCall(library, *job)
    kernel, inputs, _ = job
    shapes = [*(array.shape for array in inputs), kernel.workload.output_shape]
    cuda, float16, handle_code, offset = 2, (2, 16, 1, 0), 7, 64
    tensors = [
        DLTensor(address - offset, (cuda, 0, len(shape)), float16, (ctypes.c_int64 * len(shape))(*shape), None, offset)
        for address, shape in zip(plain.addresses, shapes, strict=True)
    ]
    values = (ctypes.c_void_p * 4)(*map(ctypes.addressof, tensors))
    packed = ctypes.CDLL(library)[function_name("net", kernel.workload) + "_packed"]
    ctypes.c_void_p.in_dll(host, "workspace").value = plain.workspace
    statuses = []
    for stream in (12345, plain.device.stream):  # only the second exists
        ctypes.c_void_p.in_dll(host, "stream").value = stream
        statuses.append(packed(values, (ctypes.c_int * 4)(*[handle_code] * 4), 4, None, None, None))
    assert statuses == [-1, 0]
    assert ctypes.c_uint64.in_dll(host, "bytes_asked").value == kernel.workspace_bytes
    assert ctypes.c_int.in_dll(host, "frees").value == 2
    assert np.isfinite(plain.device.download(plain.workspace, (16,), "float32")).all()
    return plain.output()


def test_a_relay_era_call_on_gpu_tensors_uses_tvms_stream_and_pool(library_for, tmp_path):
    host = str(tmp_path / "host.so")
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("relay_host.c"), "-o", host], check=True)
    assert_right(
        "workspace", call_on_mock_driver("a100", child_plays_relay, library_for("a100"), host, job_of("workspace"))
    )
