"""Which images the mock driver loads on which GPU and driver. Functions named `child_...` run in a process on it."""

import ctypes
import functools
import struct

import pytest

from tcsched._cuda.driver import DRIVER_LIBRARY
from tcsched._cuda.fatbin import fatbin
from tcsched._cuda.nvrtc import compile_cuda
from tests.runtime.on_mock import STORE_SEVEN, on_mock

SOURCE = 'extern "C" __global__ void store(int* target) { *target = 7; }'
OK, INVALID_IMAGE, NO_BINARY, NEW_PTX, NOT_FOUND = 0, 200, 209, 222, 500
FIRST_ENTRY, ARCH, FLAGS, ARCH_SPECIFIC = 16, 28, 40, 1 << 20  # of a fatbin, whose first entry is the cubin


@functools.cache
def image(arch, ptx_version=None):
    binary = compile_cuda(SOURCE, arch)
    _, _, rest = binary.ptx.partition("\n.target")
    return fatbin(f".version {ptx_version}\n.target{rest}" if ptx_version else binary.ptx, binary.cubin, arch)


def label_of(fatbin):
    number, flags = (struct.unpack_from("<I", fatbin, FIRST_ENTRY + field)[0] for field in (ARCH, FLAGS))
    return f"sm_{number}{'a' if flags & ARCH_SPECIFIC else ''}"


def relabelled(fatbin, number):
    """Its cubin has this label, with no `a`."""
    changed = bytearray(fatbin)
    (flags,) = struct.unpack_from("<I", fatbin, FIRST_ENTRY + FLAGS)
    struct.pack_into("<I", changed, FIRST_ENTRY + ARCH, number)
    struct.pack_into("<I", changed, FIRST_ENTRY + FLAGS, flags & ~ARCH_SPECIFIC)
    return bytes(changed)


def child_loads(images):
    """The statuses of each image on both GPUs. A module's are those of a library, which only loads later."""
    cuda, statuses = ctypes.CDLL(DRIVER_LIBRARY), [[] for _ in images]
    context, module, kernel, function = (ctypes.c_void_p() for _ in range(4))
    cuda.cuInit(0)
    for device in range(2):
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        cuda.cuCtxSetCurrent(context)
        for found, each in zip(statuses, images, strict=True):
            status = cuda.cuModuleLoadData(ctypes.byref(module), each)
            found.append(status or cuda.cuModuleGetFunction(ctypes.byref(function), module, b"store"))
            assert found[-1] == (
                cuda.cuLibraryLoadData(ctypes.byref(module), each, None, None, 0, None, None, 0)
                or cuda.cuLibraryGetKernel(ctypes.byref(kernel), module, b"store")
                or cuda.cuKernelGetFunction(ctypes.byref(function), kernel)
            )
    return statuses


def assert_statuses(wanted, gpu, second_gpu, driver_version=13000):
    found = on_mock(child_loads, list(wanted), gpu=gpu, second_gpu=second_gpu, driver_version=driver_version)
    assert found == list(wanted.values())


def test_a_cubin_runs_on_later_minor_archs_but_orin_shares_none():
    """Where no cubin fits, the driver compiles the PTX, if it knows its version."""
    wanted = {
        image("sm_80", "9.1"): [NEW_PTX, OK],
        image("sm_87", "9.1"): [OK, NEW_PTX],
        image("sm_80", "9.0"): [OK, OK],
        image("sm_90a"): [NO_BINARY, NO_BINARY],
        relabelled(image("sm_80"), 89): [INVALID_IMAGE, INVALID_IMAGE],
        image("sm_80", "9.1").replace(b".text.store", b".text.other"): [NEW_PTX, NOT_FOUND],
    }
    assert_statuses(wanted, "sm_87", "sm_89")


def test_arch_specific_code_runs_on_its_own_arch_and_a_familys_on_later_members():
    wanted = {
        image("sm_100a"): [OK, NO_BINARY],
        relabelled(image("sm_100a"), 100): [OK, NO_BINARY],
        image("sm_100f"): [OK, OK],
        image("sm_103f"): [NO_BINARY, OK],
        image("sm_90a"): [NO_BINARY, NO_BINARY],
    }
    assert_statuses(wanted, "sm_100", "sm_103")


def test_an_sm_90a_cubin_is_labelled_so_and_one_labelled_sm_90_still_loads():
    assert [label_of(image(arch)) for arch in ("sm_80", "sm_90a", "sm_100a")] == ["sm_80", "sm_90a", "sm_100a"]
    wanted = {image("sm_90a"): [OK, NO_BINARY], relabelled(image("sm_90a"), 90): [OK, NO_BINARY]}
    assert_statuses(wanted, "h100", "sm_120")


def test_a_cuda_12_driver_refuses_later_cubins_and_ptx():
    ptx = {STORE_SEVEN.replace(b"8.0", version): status for version, status in ((b"8.2", OK), (b"8.3", NEW_PTX))}
    wanted = {image("sm_80"): INVALID_IMAGE, image("sm_80", "8.0"): INVALID_IMAGE, **ptx}
    assert_statuses({each: [status] * 2 for each, status in wanted.items()}, "a100", "a10", 12020)


def child_looks_up():
    cuda, function = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_void_p()
    found = []
    for version, name in ((2000, "cuEventElapsedTime"), (12080, "cuEventElapsedTime_v2")):
        cuda.cuGetProcAddress_v2(b"cuEventElapsedTime", ctypes.byref(function), version, ctypes.c_uint64(0), None)
        found += [name] * (function.value == ctypes.cast(cuda[name], ctypes.c_void_p).value)
    return found, ctypes.CDLL("libcudart.so.13").cudaSetDevice(0)


@pytest.mark.parametrize(
    ("version", "has_second", "runtime_status"), [(12020, False, 35), (12080, True, 35), (13000, True, 0)]
)
def test_a_driver_has_no_later_functions_and_serves_no_later_runtime(version, has_second, runtime_status):
    names = ["cuEventElapsedTime", "cuEventElapsedTime_v2"][: 1 + has_second]
    assert on_mock(child_looks_up, driver_version=version) == (names, runtime_status)
