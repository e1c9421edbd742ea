"""`torch.compile(backend="tcsched")` and PyTorch's programs, with real CUDA tensors."""

import contextlib
import copy
import subprocess
import sys

import pytest

import tcsched
from tcsched._base.errors import CheckFailed

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.tools.dynamo.test_torch_compile import (  # noqa: E402
    CHANGES,
    _fresh_dynamo,  # noqa: F401 (an autouse fixture)
    left_to_pytorch,
    linear,
    reports,
    whole,
    written_through_a_view,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="tcsched", dynamic=dynamic, options=options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_library_reads_the_weights_that_each_call_has(caplog, dynamic):
    layer, twin, x = linear().cuda(), linear().cuda(), whole(8, 32).cuda()
    fast = compiled(lambda layer, x: layer(x), dynamic)
    for change in CHANGES:
        before = fast(layer, x)
        change(layer)
        for _ in range(3):  # past the graph, capturing one, and replaying it
            torch.testing.assert_close(fast(layer, x), layer(x), atol=2**-5, rtol=0)
            assert torch.equal(fast(twin, x), twin(x))
        assert not torch.allclose(before, layer(x), atol=0.5)
    assert [report["tensor_core_share"] for report in reports(caplog)] == [1]


def test_a_large_weight_is_not_copied_and_is_read_in_its_streams_order(caplog):
    layer, x = nn.Linear(8192, 16384, bias=False, dtype=torch.float16, device="cuda"), whole(16, 8192).cuda()
    fast = compiled(layer)
    compiled(lambda x: x + 1)(x)  # which starts cuBLAS and TVM's runtime
    layer.weight.zero_()
    free = torch.cuda.mem_get_info()[0]
    assert not fast(x).any()
    assert free - torch.cuda.mem_get_info()[0] < layer.weight.nbytes / 2
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        layer.weight.data += 1
        assert torch.equal(fast(x), x.sum(1, keepdim=True).expand(-1, 16384))
    assert reports(caplog)[-1]["tensor_core_share"] == 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_statistics_from_a_batch_in_training_mode_are_used(caplog, layout):
    net = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)).half().to("cuda", memory_format=layout)
    fast, x = compiled(net.eval()), whole(2, 8, 6, 6).cuda()
    before = fast(x)
    net.train()(x + 3)
    torch.testing.assert_close(fast.eval()(x), net(x), atol=2**-8, rtol=2**-9)
    assert not torch.allclose(before, net(x), atol=0.05)
    assert [report["tensor_core_share"] for report in reports(caplog)] == [1]


def test_frozen_weights_are_compiled_in(caplog):
    layer, x = linear().cuda(), whole(8, 32).cuda()
    fast, before = compiled(layer, freeze=True), layer(x)
    assert torch.equal(fast(x), before)
    layer.weight.add_(1)
    assert torch.equal(fast(x), before)
    assert len(reports(caplog)) == 1


def test_results_share_memory_as_pytorchs_do(caplog):
    fast, x = compiled(written_through_a_view), torch.randn(4, 6, device="cuda")
    for _ in range(2):
        torch.testing.assert_close(fast(x), written_through_a_view(x), rtol=0, atol=0, check_stride=True)
    assert len(left_to_pytorch(caplog)) == 1


def test_a_change_of_the_grad_mode_outlasts_the_call(caplog):
    layer, x = linear().cuda(), whole(8, 32).cuda()

    def forward(x):
        torch.set_grad_enabled(False)
        return layer(x)

    with torch.enable_grad():
        result = compiled(forward)(x)
        assert not torch.is_grad_enabled()
    assert torch.equal(result, layer(x))
    assert len(reports(caplog)) == 1


def test_a_bad_index_is_raised_by_a_later_call_and_the_gpu_stays_usable(caplog):
    fast, good = compiled(table := nn.Embedding(10, 8).cuda()), torch.tensor([9], device="cuda")
    fast(good + 2)
    torch.cuda.synchronize()
    with pytest.raises(CheckFailed, match="index"):
        fast(good)
    assert torch.equal(fast(good), table.weight[9:])
    assert len(reports(caplog)) == 1


_CAPTURE = """
import torch
net = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Flatten(), torch.nn.Linear(128, 16)).half().cuda()
fast, x = torch.compile(net, backend="tcsched"), torch.zeros(4, 8, 6, 6).half().cuda()
with torch.no_grad():
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = fast(x) + fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close((captured / 2, fast(x)), (net(x), net(x)), atol=2**-8, rtol=2**-9)
"""


def test_under_the_callers_cuda_graph_it_runs_in_pytorch_and_says_so_once():
    """In a new process, where PyTorch has not yet started cuBLAS or cuDNN."""
    done = subprocess.run([sys.executable, "-c", _CAPTURE], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("tcsched leaves a graph to PyTorch") == 1


@contextlib.contextmanager
def memory_held_by_pytorchs_cache():
    """All but half a gibibyte. PyTorch can still allocate, and no one else can."""
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - 2**29, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        torch.cuda.empty_cache()


def test_with_no_memory_it_runs_in_pytorch_and_leaves_no_error_behind(caplog):
    def forward(x):
        return (x @ x.T).relu()

    fast, small, large = compiled(forward, dynamic=True), whole(8, 16).cuda(), whole(2**15, 16).cuda()
    assert torch.equal(fast(small), forward(small))
    with memory_held_by_pytorchs_cache():
        for _ in range(2):
            assert torch.equal(fast(large)[-8:], (large[-8:] @ large.T).relu())
    assert ["out of memory" in message for message in left_to_pytorch(caplog)] == [True]


class OnlyOnAGpu(nn.Module):
    """For each of these, PyTorch chooses an operator that a CPU lacks."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.norm = nn.LSTMCell(8, 8), nn.GRUCell(8, 8), nn.RMSNorm(8)
        self.depthwise, self.statistics = nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4)

    def forward(self, image):
        rows = image[:, 0, 0]
        sampled = nn.functional.grid_sample(image, image[..., :2].tanh(), align_corners=True)
        return *self.lstm(rows), self.gru(rows), self.norm(rows), self.statistics(self.depthwise(image)), sampled


@pytest.mark.parametrize("form", ["program", "file", "decomposed file"])
def test_a_program_that_was_exported_on_a_gpu(tmp_path, form):
    net, image = OnlyOnAGpu().eval(), torch.randn(2, 4, 8, 8)
    source = torch.export.export(copy.deepcopy(net).cuda(), (image.cuda(),))
    if form != "program":
        torch.export.save(source.run_decompositions() if "decomposed" in form else source, tmp_path / "net.pt2")
        source = tmp_path / "net.pt2"
    model = tcsched.compile(source, "local", tmp_path / "net.so", check=True)
    found = [each.cpu() for each in model({"image": image.cuda()}).values()]
    torch.testing.assert_close(found, list(net(image)), atol=1e-4, rtol=1e-4)
