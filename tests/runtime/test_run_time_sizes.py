"""Every host works out tensor maps, grids, workspaces and which launches to make for the extents of each call.

`child_...` runs on the mock driver.
"""

import ctypes
import functools
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._base.sizes import symbol
from tcsched._compiler.codegen import calls
from tcsched._runtime.call import call_kernel
from tcsched._runtime.emulated import emulate
from tcsched._runtime.gpu import open_device
from tcsched._runtime.kernel import kernel_from_json, kernel_to_json
from tcsched._tools.export.source import function_name
from tcsched._tools.export.write import write_kernels
from tcsched.emulator._driver import call_on_mock_driver, driver_counts
from tests.compiler.passes.models import const, integers, model, named, op
from tests.tools.export.test_functions import PlainCall, compile_library

COLUMNS, MOST_SPLIT_ROWS, MOST_UNALIGNED_ROWS = 32, 74 * 128, 300
COUNTER_BYTES = 74 * 4
CONFIG = {"template": "tcgen05", "block_m": 128, "block_n": COLUMNS, "stages": 2, "split_k": 2}
# By m and k, the blocks of a call's launches.
BLOCKS = {
    (130, 256): 2 * 2,  # two splits of two tiles
    (1, 8): 2,
    (256, 256): 2 * 2,  # x has 128 KiB, below which Blackwell's tensor maps have to be mended
    (MOST_SPLIT_ROWS + 1, 16): 75,  # no split
    (150 * 128, 8): 75,  # two tiles for each persistent block
    (130, 77): 2,  # TMA cannot take this pitch
}


@functools.cache
def dynamic_kernel():
    """Its last launch is given a limit that a test can reach. It must not hold for the others."""
    kernel = tcsched.build(f"dense:m=8,n={COLUMNS},k=256,dynamic=m+k", "b200", CONFIG)
    *others, unaligned = kernel.program.launches
    launches = (*others, replace(unaligned, limits=((symbol("m"), MOST_UNALIGNED_ROWS),)))
    return replace(kernel, program=replace(kernel.program, launches=launches))


def inputs_with(m, k):
    return [integers(m, k, seed=m), integers(COLUMNS, k, seed=1)]


def workspace_bytes(m):
    return 2 * 4 * min(m, MOST_SPLIT_ROWS) * COLUMNS + COUNTER_BYTES


def child_runs_each(prepare, *args):
    """The output and the number of blocks at each size, and the error at one that is too large."""
    call, results = prepare(*args), []
    for sizes in BLOCKS:
        before = driver_counts()["blocks"]
        results.append((call(inputs_with(*sizes)), driver_counts()["blocks"] - before))
    with pytest.raises(tcsched.TcschedError, match=r"above|too large"):
        call(inputs_with(MOST_UNALIGNED_ROWS + 1, 7))
    return results


def child_python(kernel):
    return functools.partial(call_kernel, kernel)


def child_c(library, kernel):
    functions, name = ctypes.CDLL(library), function_name("net", kernel.workload)
    functions.net_status_text.restype = ctypes.c_char_p

    def call(inputs):
        (m, k), device = inputs[0].shape, open_device()
        plain, nbytes = (
            PlainCall(library, kernel, inputs, {"m": m, "k": k}),
            functions[f"{name}_workspace_bytes_at"](m, k),
        )
        assert nbytes == (workspace_bytes(m) if (m, k) in BLOCKS else 0)
        with device.current():
            if status := plain(workspace=device.allocate(nbytes or 16)):
                raise Refused(functions.net_status_text(status).decode())
        return plain.output()

    return call


def child_tvm(path):
    loaded = tcsched.load(path)
    return lambda inputs: next(iter(loaded(dict(zip("xy", inputs, strict=True))).values()))


def in_python(folder, monkeypatch):
    return child_python, kernel_from_json(kernel_to_json(dynamic_kernel()))


def in_c(folder, monkeypatch):
    write_kernels([dynamic_kernel()], folder, "net")
    assert f"_workspace_bytes ((size_t){workspace_bytes(2**31)})" in (folder / "net.h").read_text()
    return child_c, compile_library(folder), dynamic_kernel()


def build_dynamic_kernel(requests):
    return [replace(dynamic_kernel(), workload=workload) for workload, *_ in requests]


def in_tvm(folder, monkeypatch):
    monkeypatch.setattr(calls, "build_kernels", build_dynamic_kernel)
    inputs = (("rows", "depth"), "float16"), ((COLUMNS, "depth"), "float16")
    dense = model(lambda x, w: op.matmul(x, op.permute_dims(w)), *inputs)
    compiled = tcsched.compile(dense, "b200", folder / "model.so")
    output_bytes = compiled.report["typical_sizes"]["rows"] * COLUMNS * 2
    assert compiled.report["memory"]["workspace"] == workspace_bytes(MOST_SPLIT_ROWS) + COUNTER_BYTES + output_bytes
    return child_tvm, compiled.path


def assert_right(results, clearing_blocks=0):
    for (sizes, expected_blocks), (output, blocks) in zip(BLOCKS.items(), results, strict=True):
        x, w = inputs_with(*sizes)
        np.testing.assert_array_equal(output, (x.astype("float32") @ w.T).astype("float16"), strict=True)
        assert blocks == expected_blocks + clearing_blocks


@pytest.mark.parametrize("host", [in_python, in_c, in_tvm])
def test_sizes_follow_each_call_on_the_driver(host, tmp_path, monkeypatch):
    results = call_on_mock_driver("b200", child_runs_each, *host(tmp_path, monkeypatch))
    assert_right(results, clearing_blocks=host is in_tvm)


def child_calls(path, shapes):
    loaded = tcsched.load(path)
    return [loaded({"x": integers(m, k), "y": integers(COLUMNS, k, seed=1)}) for m, k in shapes]


@pytest.mark.slow
def test_an_empty_operand_needs_no_tensor_map(tmp_path, monkeypatch):
    def body(x, w):
        x, w = op.strided_slice(x, [0, 1], [1, 1], [2**31] * 2), op.strided_slice(w, [1], [1], [2**31])
        return op.matmul(x, op.permute_dims(w))

    monkeypatch.setattr(calls, "build_kernels", build_dynamic_kernel)
    dense = model(body, (("rows", "depth"), "float16"), ((COLUMNS, "depth"), "float16"))
    compiled, shapes = tcsched.compile(dense, "b200", tmp_path / "model.so"), [(1, 9), (4, 1), (4, 9)]
    for (m, k), outputs in zip(shapes, call_on_mock_driver("b200", child_calls, compiled.path, shapes), strict=True):
        expected = integers(m, k)[1:, 1:] @ integers(COLUMNS, k, seed=1)[:, 1:].T
        np.testing.assert_array_equal(*outputs.values(), expected, strict=True)


def child_attends_to_no_keys(path):
    return tcsched.load(path)({"x": integers(1, 2, 6, 64), "y": integers(1, 2, 1, 64)})


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "template"), [("h100", "flash_wgmma"), ("b200", "flash_tcgen05")])
def test_attention_by_tma_gives_zeros_for_no_keys(gpu, template, tmp_path, monkeypatch):
    def body(q, k):
        keys = named(op.strided_slice(k, [2], [1], [k.ty.shape[2]], assume_inbound=True))
        weights = named(op.nn.softmax(op.matmul(q, op.permute_dims(keys, [0, 1, 3, 2]))))
        return op.matmul(op.where(op.isnan(weights), const(0, "float16"), weights), keys)

    def build_by_tma(requests):
        workloads = [workload for workload, *_ in requests]
        kernel = tcsched.build(workloads[0], gpu, {"template": template, "split_k": 1})
        return [replace(kernel, workload=workload) for workload in workloads]

    monkeypatch.setattr(calls, "build_kernels", build_by_tma)
    attention = model(body, ((1, 2, 6, 64), "float16"), ((1, 2, "length", 64), "float16"))
    compiled = tcsched.compile(attention, gpu, tmp_path / "model.so")
    assert "attention:" in str(compiled.report["ops"])
    (found,) = call_on_mock_driver(gpu, child_attends_to_no_keys, compiled.path).values()
    np.testing.assert_array_equal(found, np.zeros((1, 2, 6, 64), np.float16), strict=True)


def test_sizes_follow_each_call_in_the_emulator():
    def emulated(sizes):
        grids = []
        emulation = emulate(dynamic_kernel(), inputs_with(*sizes), blocks=lambda _, grid: grids.append(grid[0]))
        assert emulation.workspace.size == workspace_bytes(sizes[0]) - COUNTER_BYTES
        return emulation.output, sum(grids)

    assert_right(map(emulated, BLOCKS))
    with pytest.raises(Refused, match="counts to 301, above 300"):
        emulated((MOST_UNALIGNED_ROWS + 1, 7))
