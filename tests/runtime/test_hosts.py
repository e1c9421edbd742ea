"""Three hosts read a program: Python's, on the driver or the emulator, TVM's and C's. One table goes through each.

Functions named `child_...` run in a process on the mock driver.
"""

import functools
from collections import Counter

import numpy as np
import pytest
from tvm import relax

import tcsched
from tcsched._runtime.gpu import open_device
from tcsched._tools.export.write import write_kernels
from tcsched.emulator._driver import call_on_mock_driver, launch_counts
from tests.compiler.passes.models import model, named
from tests.runtime.kernels import CASES, inputs_of, kernel_of, names_for
from tests.tools.export.test_functions import PlainCall, compile_library

op = relax.op


def dense(x, w):
    return x @ w.T


def conv_3x3(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcrs,rsco->nhwo", windows, w)


def relax_dense(x, w, dtype=None):
    return op.matmul(x, op.permute_dims(w), dtype)


def gated_norm(x, w, weight):
    operand = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1) * weight).astype("float16")
    gate, up = np.split(dense(operand, w), 2, axis=-1)
    return np.maximum(gate, 0) * up


def relax_gated_norm(x, w, weight):
    halves = named(op.split(relax_dense(op.nn.rms_norm(x, weight, epsilon=1), w), 2, axis=-1))
    return op.nn.relu(halves[0]) * halves[1]


# Each case of CASES in NumPy and in Relax, and the dynamic axes of its inputs.
DEFINITIONS = {
    "plain": (dense, relax_dense, ()),
    "workspace": (
        lambda x, w, bias: np.maximum(dense(x, w) + bias, 0),
        lambda x, w, bias: op.nn.relu(relax_dense(x, w) + bias),
        (),
    ),
    "extents": (
        lambda x, w: x @ w.transpose(0, 2, 1),
        lambda x, w: op.matmul(x, op.permute_dims(w, [0, 2, 1])),
        (("b", "m"), ("b",)),
    ),
    "opt_in": (
        lambda x, w: conv_3x3(x, w)[:, ::2, ::2],
        lambda x, w: op.nn.conv2d(x, w, 2, 1, data_layout="NHWC", kernel_layout="HWIO", out_dtype="int32"),
        (("n", "h", "w"),),
    ),
    "wmma": (dense, lambda x, w: relax_dense(x, w, "float32"), ()),
    "tensor_maps": (dense, relax_dense, ()),
    "norm_first": (gated_norm, relax_gated_norm, (("m",),)),
    "tensor_memory": (dense, relax_dense, ()),
    "beside_tensor_memory": (dense, relax_dense, ()),
    "tensor_maps_split": (dense, lambda x, w: relax_dense(x, w, "int32"), ()),
}


def counted(call):
    """The output, and the names of the kernels that the driver ran for it."""
    before = launch_counts()
    return call(), launch_counts() - before


def in_the_emulator(gpu, names, folder):
    return [(kernel_of(name)(*inputs_of(name), device="emulator"), None) for name in names]


def child_calls_kernels(jobs):
    return [counted(functools.partial(kernel, *inputs)) for kernel, inputs in jobs]


def through_the_driver(gpu, names, folder):
    return call_on_mock_driver(gpu, child_calls_kernels, [(kernel_of(name), inputs_of(name)) for name in names])


def child_calls_c(library, jobs):
    calls = [PlainCall(library, *job) for job in jobs]
    with open_device().current():
        statuses, launches = zip(*map(counted, calls), strict=True)
    assert not any(statuses)
    return [(call.output(), ran) for call, ran in zip(calls, launches, strict=True)]


def through_c(gpu, names, folder):
    write_kernels(list(map(kernel_of, names)), folder, "net")
    jobs = [(kernel_of(name), inputs_of(name), CASES[name].extents) for name in names]
    return call_on_mock_driver(gpu, child_calls_c, compile_library(folder), jobs)


def child_calls_models(jobs):
    import tvm

    def call(path, inputs):
        machine = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cuda())
        return machine["main"](*(tvm.runtime.tensor(array, tvm.cuda()) for array in inputs)).numpy()

    return [counted(functools.partial(call, *job)) for job in jobs]


def through_tvm(gpu, names, folder):
    jobs = []
    for name in names:
        (_, body, dynamic), kernel, inputs = DEFINITIONS[name], kernel_of(name), inputs_of(name)
        axes = [*dynamic, *[()] * (len(inputs) - len(dynamic))]
        types = [((*own, *x.shape[len(own) :]), str(x.dtype)) for x, own in zip(inputs, axes, strict=True)]
        with tcsched.strategy.register("*", "case", kernel.config), tcsched.strategy.pin("*", "case"):
            compiled = tcsched.compile(model(body, *types), gpu, folder / f"{name}.so")
        assert compiled.report["ops"] and all(each["config"] == kernel.config for each in compiled.report["ops"])
        jobs.append((str(compiled.path), inputs))
    return call_on_mock_driver(gpu, child_calls_models, jobs)


@pytest.mark.parametrize("gpu", sorted({case.gpu for case in CASES.values()}))
@pytest.mark.parametrize("host", [in_the_emulator, through_the_driver, through_tvm, through_c])
def test_every_host_runs_every_kind_of_launch_as_numpy_does(host, gpu, tmp_path):
    names = names_for(gpu)
    for name, (output, launches) in zip(names, host(gpu, names, tmp_path), strict=True):
        kernel, in_numpy = kernel_of(name), DEFINITIONS[name][0]
        expected = in_numpy(*(array.astype("float64") for array in inputs_of(name)))
        assert expected.any()
        np.testing.assert_array_equal(output, expected.astype(kernel.workload.output.dtype), name, strict=True)
        if host is through_tvm and kernel.program.counters:  # a model clears them with a kernel
            launches.pop(next(each for each in launches if each.startswith("elementwise")))
        if host is through_tvm and kernel.workload.dynamic:  # a model builds it for other typical sizes
            assert launches.total() == len(kernel.launches), name
        elif host is not in_the_emulator:
            assert launches == Counter(launch.name for launch in kernel.launches), name
