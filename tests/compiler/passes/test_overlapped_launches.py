"""A model's launches overlap from sm_90 on. The mock driver checks each against those that may still be running."""

import numpy as np
import pytest
import tvm
from tvm import relax, te

import tcsched
from tcsched._compiler.codegen import device
from tcsched._compiler.fallback.cuda.syntax import PRELUDE
from tcsched._compiler.pipeline import lower_model
from tcsched._cuda.gpus import GPUS
from tcsched._cuda.nvrtc import compile_cuda
from tests.compiler.fallback import test_mutations as fallback
from tests.compiler.passes.models import const, model, named, nn, op, reals
from tests.kernels.test_dependent_launch import assert_waits_first

ROWS, WIDTH = 24, 64
W = reals(WIDTH, WIDTH, seed=1) / 8
X = [reals(ROWS, WIDTH, seed=seed) for seed in range(2)]


def layers(x):
    """Three of them, so that later kernels write the storage that earlier ones read."""
    for _ in range(3):
        x = named(nn.softmax(op.matmul(x, const(W)) + x))
    return x


def in_numpy(x):
    for _ in range(3):
        x = np.exp(x.astype(float) @ W + x)
        x /= x.sum(1, keepdims=True)
    return x


def assert_right(body, gpu, folder, reference=in_numpy, rows=ROWS, **options):
    """The second call of a static model replays a CUDA graph."""
    compiled = tcsched.compile(model(body, ((rows, WIDTH), "float16")), gpu, folder / "model.so")
    with tcsched.load(compiled.path, device="emulator", **options) as loaded:
        for x in X:
            (output,) = loaded({"x": x}).values()
            np.testing.assert_allclose(output, reference(x), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    ("gpu", "rows"),
    [("h100", ROWS), *(pytest.param(gpu, "rows", marks=pytest.mark.slow) for gpu in ("b200", "rtx5090"))],
)
def test_overlapped_launches_are_right(gpu, rows, tmp_path):
    assert_right(layers, gpu, tmp_path, rows=rows)


@pytest.mark.slow
def test_a_plain_kernel_between_overlapped_ones_is_right(tmp_path):
    """TVM's own kernels have no wait, and so are launched in the ordinary way."""

    def mirrored(x):
        def write(inputs, outputs):
            (source,), (target,) = inputs, outputs
            row = tvm.tirx.Var("row", "int32")
            stores = [tvm.tirx.BufferStore(target, source[row, WIDTH - 1 - at], [row, at]) for at in range(WIDTH)]
            return tvm.tirx.For(row, 0, ROWS, tvm.tirx.ForKind.SERIAL, tvm.tirx.SeqStmt(stores))

        return te.extern(x.shape, [x], write, dtype="float16", name="mirrored")

    def body(x):
        return layers(relax.BlockBuilder.current().emit_te(mirrored, layers(x)))

    assert_right(body, "h100", tmp_path, lambda x: in_numpy(in_numpy(x)[:, ::-1]))


@pytest.mark.slow
@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("kernel", ["tcsched_dense", "row_reduction"])
def test_a_kernel_that_does_not_wait_is_caught(kernel, cuda_graph, tmp_path, monkeypatch):
    def without_wait(ptx, *others, real=device.fatbin):
        return real(ptx.replace("griddepcontrol.wait;", "") if f".entry {kernel}" in ptx else ptx, *others)

    monkeypatch.setattr(device, "fatbin", without_wait)
    with pytest.raises(tcsched.TcschedError, match="race between launches"):
        assert_right(layers, "h100", tmp_path, cuda_graph=cuda_graph)


@pytest.mark.slow
@pytest.mark.parametrize("case", fallback.CASES)
def test_every_thread_of_a_fallback_kernel_waits_before_its_first_access(case):
    _, shapes, body, _ = fallback.CASES[case]
    gpu, mod = GPUS["h100"], model(body, *((shape, "float32") for shape in shapes))
    (fusion,) = lower_model(mod, gpu, tvm.target.Target({"kind": "cuda", "arch": gpu.arch}), None)[1].fusions.values()
    assert fusion.program.launches[0].programmatic
    binary = compile_cuda(PRELUDE + fusion.program.source, gpu.arch)
    assert_waits_first(binary.ptx, binary.cubin)
