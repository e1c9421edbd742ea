"""What a TVM user would write. Each runs in a child process on the mock driver, with nothing else set."""

import ctypes

import numpy as np
import tvm
import tvm_ffi
from tvm import te
from tvm import topi as stock

from tcsched import topi
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload

AMPERE = {"kind": "cuda", "arch": "sm_80"}


def run(library, inputs, shape, dtype):
    device = tvm.cuda()
    output = tvm.runtime.empty(shape, dtype, device)
    library(*(tvm.runtime.tensor(array, device) for array in inputs), output)
    return output.numpy()


def operator(name, options, spec, gpu, config=None):
    """The output for the spec's sample of small integers."""
    inputs = sample_inputs(as_workload(spec), exact=True)
    out = getattr(topi, name)(*(te.placeholder(array.shape, array.dtype.name) for array in inputs), **options)
    library = tvm.compile(getattr(topi, f"schedule_{name}")(out, gpu, config), AMPERE)
    return run(library, inputs, [int(size) for size in out.shape], str(out.dtype))


def with_stock_stages_after_it(x, w, bias, skip, counts):
    rows = te.var("rows", "int64")
    shapes = ((rows, x.shape[1]), w.shape, bias.shape, (rows, w.shape[0]))
    data, weight, b, residual = (
        te.placeholder(s, a.dtype.name) for s, a in zip(shapes, (x, w, bias, skip), strict=True)
    )
    out = stock.nn.relu(stock.add(residual, topi.dense(data, weight, b, "float32")))
    with tvm.target.Target("nvidia/nvidia-a100"):
        library = tvm.compile(topi.schedule_dense([out]))
    return [run(library, (x[:count], w, bias, skip[:count]), skip[:count].shape, "float32") for count in counts]


def split_with_run_time_extents(x, w, sizes):
    rows, depth = te.var("rows"), te.var("depth")
    out = topi.dense(te.placeholder((rows, depth), "float16"), te.placeholder((len(w), depth), "float16"))
    config = {"block_m": 16, "block_n": 16, "split_k": 2}
    library = tvm.compile(topi.schedule_dense(out, "t4", config), AMPERE)
    return [run(library, (x[:m, :k].copy(), w[:, :k].copy()), (m, len(w)), "float16") for m, k in sizes]


def with_stages_that_cancel_among_reals(x, w):
    product = topi.dense(*(te.placeholder(array.shape, "float16") for array in (x, w)), None, "float32")
    out = te.compute(product.shape, lambda i, j: ((product[i, j] / 7.0 + 12582912.0) - 12582912.0) / 41.0)
    return run(tvm.compile(topi.schedule_dense(out), AMPERE), (x, w), (len(x), len(w)), "float32")


def times_itself_with_the_output_first(x):
    data = te.placeholder(x.shape, "int8", 'x"); boom(')
    out = topi.dense(data, data)
    library = tvm.compile(topi.schedule_dense([out, data]), AMPERE)
    output = tvm.runtime.empty((len(x), len(x)), "int32", tvm.cuda())
    library(output, tvm.runtime.tensor(x, tvm.cuda()))
    return output.numpy(), library.mod.imports[0].inspect_source()


def _view(owner, start):
    """A 16 × 16 float16 tensor that starts some elements into device memory, which on the mock driver is the host's."""
    memory = (ctypes.c_uint16 * 256).from_address(owner.data_ptr() + 2 * start)
    capsule = np.frombuffer(memory, "float16").reshape(16, 16).__dlpack__()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(tensor + 8).value = 2  # DLTensor.device.device_type = kDLCUDA
    return tvm_ffi.from_dlpack(capsule)


def calls_at_these_starts(starts):
    """For each (x, w, out) of starts in one allocation, the error's text or None."""
    data, weight = (te.placeholder((16, 16), "float16") for _ in range(2))
    library = tvm.compile(topi.schedule_dense(topi.dense(data, weight)), AMPERE)
    owner = tvm.runtime.tensor(np.zeros(1024, "float16"), tvm.cuda())
    errors = []
    for triple in starts:
        try:
            library(*(_view(owner, start) for start in triple))
            errors.append(None)
        except ValueError as error:
            errors.append(str(error))
    return errors


def each(calls):
    """Importing TVM takes seconds, so all the calls share one process."""
    return {key: globals()[name](*args) for key, (name, *args) in calls.items()}
