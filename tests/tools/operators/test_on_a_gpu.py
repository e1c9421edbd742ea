"""The operators on device memory, through the mock driver. Each function below runs in a child process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcsched
from tcsched._runtime.gpu import Device, open_device
from tcsched._runtime.launcher import LoadedKernel
from tcsched._tools.operators import plan
from tcsched.emulator._driver import call_on_mock_driver
from tests.runtime.on_mock import new_stream, write_later
from tests.tools.operators import producers
from tests.tools.operators.support import K, M, N, conv_nchw, integers, matmul

SPLIT = {"template": "mma", "block_k": 16, "split_k": 2}


def watch(owner, name):
    """The list of the arguments of every later call."""
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (calls.append(args), original(*args, **kwargs))[1])
    return calls


def use_a_framework(name):
    launches, waits, builds = watch(LoadedKernel, "launch"), watch(Device, "synchronize"), watch(plan, "kernel_for")
    stream = open_device().stream
    kind = producers.jax_like() if name == "jax" else getattr(producers, f"{name}_like")(stream)
    x, w = kind(integers(M, K)), kind(integers(K, N)).viewed(np.transpose)

    for _ in range(2):
        y = tcsched.dense(x, w)
    assert type(y) is kind
    assert len(builds) == 1
    assert launches[-1][1] == [x._address, w._address, y._address]
    np.testing.assert_array_equal(y.host(), matmul(x.host(), w.host()))
    waited_on = [args[1] for args in waits if len(args) > 1]
    if name == "jax":
        assert (launches[-1][2], set(x.streams_asked), waited_on) == (1, {1}, [1, 1])
        with pytest.raises(tcsched.TcschedError, match="read-only"):
            tcsched.dense(x, w, out=y, copy=True)
    else:
        assert (launches[-1][2], waited_on) == (stream, [])

    shifted = kind(integers(M * K + 1)).viewed(lambda view: view[1:].reshape(M, K))
    launches.clear()
    with pytest.raises(tcsched.TcschedError, match=r"x starts 2 bytes past .* copy=True"):
        tcsched.dense(shifted, w)
    assert tcsched.dense(kind(integers(0, K)), w).host().shape == (0, N)
    assert not launches
    np.testing.assert_array_equal(tcsched.dense(shifted, w, copy=True).host(), matmul(shifted.host(), w.host()))

    image, weight = (
        kind(integers(2, 6, 5, 8)).viewed(lambda view: view.transpose(0, 3, 1, 2)),
        kind(integers(16, 8, 3, 3)),
    )
    y = tcsched.conv2d(image, weight, pad=1, layout="NCHW")
    np.testing.assert_array_equal(y.host(), conv_nchw(image.host(), weight.host()))


def use_bare_producers():
    for kind in (producers.Strided, producers.OldProducer):
        x, w = kind(integers(M + 1, K)).viewed(lambda view: view[1:]), kind(integers(K, N)).viewed(np.transpose)
        out = kind(integers(M, N))
        assert tcsched.dense(x, w, out=out) is out
        np.testing.assert_array_equal(out.host(), matmul(x.host(), w.host()))
        with pytest.raises(tcsched.TcschedError, match="Pass out="):
            tcsched.dense(x, w)
    x, w, out = (producers.Strided(integers(*shape)) for shape in ((M, K), (N, K), (M, N)))
    for out.flags in (1, 2):  # read-only, and a copy
        with pytest.raises(tcsched.TcschedError, match="read-only"):
            tcsched.dense(x, w, out=out)
    with pytest.raises(tcsched.TcschedError, match="the emulator takes tensors on the CPU"):
        tcsched.dense(x, w, device="emulator")
    w.ordinal = 1
    with pytest.raises(tcsched.TcschedError, match="x is on GPU 0 and w on GPU 1"):
        tcsched.dense(x, w)


def use_producers():
    for name in ("torch", "cupy", "jax"):
        use_a_framework(name)
    use_bare_producers()


def use_tvm():
    import tvm
    import tvm_ffi

    launches, gpu = watch(LoadedKernel, "launch"), tvm.cuda()
    x, w = (tvm.runtime.tensor(integers(*shape), gpu) for shape in ((M, K), (N, K)))
    stream = gpu.create_raw_stream()
    with tvm_ffi.use_raw_stream(gpu, stream):
        y = tcsched.dense(x, w)
    gpu.sync(stream)
    assert (type(y), y.device, launches[-1][2]) == (type(x), gpu, getattr(stream, "value", stream))
    np.testing.assert_array_equal(y.numpy(), matmul(x.numpy(), w.numpy()))

    values = integers(M * K + 1)
    shifted = tvm.runtime.tensor(values, gpu)._create_view((M, K), relative_byte_offset=2)
    with pytest.raises(tcsched.TcschedError, match="misaligned"):
        tcsched.dense(shifted, w)
    with pytest.raises(tcsched.TcschedError, match="out overlaps x"):
        tcsched.dense(x, w, out=x._create_view((M, N)))
    np.testing.assert_array_equal(
        tcsched.dense(shifted, w, copy=True).numpy(), matmul(values[1:].reshape(M, K), w.numpy())
    )

    # The copy of x must follow the stream's earlier work, and the copy into `out` the kernel.
    stream, room = new_stream(), tvm.runtime.tensor(np.zeros(M * N + 1, "float16"), gpu)
    later = tvm.runtime.tensor(np.zeros_like(values), gpu)
    write_later(later.data_ptr(), values, stream)
    x, out = (each._create_view((M, size), relative_byte_offset=2) for each, size in ((later, K), (room, N)))
    with tvm_ffi.use_raw_stream(gpu, stream):
        tcsched.dense(x, w, out=out, copy=True)
    gpu.sync(stream)
    np.testing.assert_array_equal(room.numpy()[1:].reshape(M, N), matmul(values[1:].reshape(M, K), w.numpy()))

    def work(seed):
        values = integers(M, K, seed=seed)
        result = tcsched.dense(tvm.runtime.tensor(values, gpu), w)
        np.testing.assert_array_equal(result.numpy(), matmul(values, w.numpy()))

    # Split-K has a workspace with counters in it, which threads must not share.
    with tcsched.strategy.register("dense", "split", SPLIT), ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 41)))
    assert len({id(args[0]) for args in launches[-40:]}) == 1
    assert launches[-1][0].kernel.program.counters


def test_tensors_that_behave_as_those_of_pytorch_cupy_and_jax():
    call_on_mock_driver("a100", use_producers)


def test_tvm_tensors_streams_and_threads():
    call_on_mock_driver("a100", use_tvm)


@pytest.mark.gpu
def test_real_pytorch_tensors_on_a_side_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    x, w = integers(M, K), integers(N, K)
    with torch.cuda.stream(torch.cuda.Stream()):
        y = tcsched.dense(torch.from_numpy(x).cuda(), torch.from_numpy(w).cuda()).cpu()
    np.testing.assert_array_equal(y.numpy(), matmul(x, w))
