"""`torch.compile(backend="tcsched")`, against eager PyTorch."""

import logging
from unittest import mock

import pytest

from tcsched._base.errors import CheckFailed, Failed
from tcsched._cuda.driver import NoGpu
from tcsched._runtime.serve.model import open_session

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _fresh_dynamo(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "tcsched")
    with torch.no_grad():
        yield


def compiled(module, dynamic=None, **options):
    options = {"device": "emulator", **options}
    return torch.compile(module, backend="tcsched", fullgraph=True, dynamic=dynamic, options=options)


def reports(caplog):
    assert not left_to_pytorch(caplog)
    return [record.report for record in caplog.records if hasattr(record, "report")]


def left_to_pytorch(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "tcsched" and each.levelname == "WARNING"]


def whole(*shape):
    return torch.randint(-2, 3, shape).half()


def linear():
    layer = torch.nn.Linear(32, 16).half()
    layer.load_state_dict({"weight": whole(16, 32), "bias": whole(16)})
    return layer


def test_later_shapes_share_one_dynamic_library(caplog):
    layer = linear()

    def forward(x, scale):
        y = layer(x).relu() * scale
        return y.reshape(x.shape[0] * 2, 8), y.T

    fast = compiled(forward)
    for rows in (8, 5, 33):
        x = whole(rows, 32)
        torch.testing.assert_close(fast(x, 2.0), forward(x, 2.0), rtol=0, atol=0, check_stride=True)
    assert [report["tensor_core_share"] for report in reports(caplog)] == [1, 1]


def step_of_adam(layer):
    for weight in layer.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(layer.parameters(), lr=1, eps=1e-30, fused=True).step()


CHANGES = (
    lambda layer: layer.weight.data.add_(1),
    lambda layer: setattr(layer.weight, "data", whole(16, 32).to(layer.weight.device)),
    lambda layer: setattr(layer, "bias", torch.nn.Parameter(layer.bias + 1)),
    step_of_adam,
)


def test_one_library_reads_the_weights_that_each_call_has(caplog):
    layer, twin, x = linear(), linear(), whole(8, 32)
    fast = compiled(lambda layer, x: layer(x))
    for change in CHANGES:
        before = fast(layer, x)
        change(layer)
        torch.testing.assert_close(fast(layer, x), layer(x), atol=2**-5, rtol=0)  # Adam's step is not quite whole
        assert not torch.allclose(before, layer(x), atol=0.5)
    assert torch.equal(fast(twin, x), twin(x))
    assert [report["tensor_core_share"] for report in reports(caplog)] == [1]


@pytest.mark.parametrize("skips_guards", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_weight_that_is_laid_out_anew_at_the_same_address(caplog, skips_guards):
    layer, x = torch.nn.Linear(16, 16).half(), whole(8, 16)
    layer.load_state_dict({"weight": whole(16, 16), "bias": whole(16)})

    def keeps(guards):
        return [not (skips_guards and "weight" in guard.name) for guard in guards]

    fast = compiled(lambda x: layer(x), guard_filter_fn=keeps)
    fast(x)
    layer.weight.data = layer.weight.data.T
    assert torch.equal(fast(x), layer(x))
    assert len(reports(caplog)) == 2


def test_frozen_weights_are_compiled_in_for_each_module(caplog):
    layer, twin, x = linear(), linear(), whole(8, 32)
    fast, before = compiled(lambda layer, x: layer(x), freeze=True), layer(x)
    assert torch.equal(fast(layer, x), before)
    layer.weight.add_(1)
    assert torch.equal(fast(layer, x), before)
    assert torch.equal(fast(twin, x), twin(x))
    assert len(reports(caplog)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_statistics_from_a_batch_in_training_mode_are_used(caplog, layout):
    net = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.BatchNorm2d(16)).half().to(memory_format=layout)
    fast, x = compiled(net.eval()), whole(2, 8, 6, 6)
    before = fast(x)
    net.train()(x + 3)
    torch.testing.assert_close(fast.eval()(x), net(x), atol=2**-8, rtol=2**-9, check_stride=True)
    assert not torch.allclose(before, net(x), atol=0.05)
    (report,) = reports(caplog)
    assert report["tensor_core_share"] == 1
    assert "float32" not in report["ops"][0]["workload"], "the norm is all in the epilogue"


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_statistics_that_a_graph_updates_are_left_to_pytorch(caplog, freeze):
    mean, x = torch.nn.Parameter(torch.zeros(4), requires_grad=False), torch.ones(3, 4)
    variance = torch.nn.Parameter(torch.ones(4), requires_grad=False)
    compiled(lambda x: torch.nn.functional.batch_norm(x, mean, variance, training=True), freeze=freeze)(x)
    assert torch.equal(mean, torch.full((4,), 0.1))
    assert len(left_to_pytorch(caplog)) == 1


@pytest.mark.slow
def test_tensors_that_dynamo_leaves_in_its_graph_are_inputs_too(caplog):
    layer, x = linear(), whole(8, 32)
    with torch._dynamo.config.patch(install_free_tensors=True):
        fast = compiled(layer)
        fast(x)
        layer.weight.data += 1
        assert torch.equal(fast(x), layer(x))
    assert len(reports(caplog)) == 1


def written_through_a_view(x):
    doubled = x * 2
    part, rows = doubled[:, 1:3], (x[0] + 1).expand(3, -1)
    torch._dynamo.graph_break()
    part.clamp_(-0.1, 0.1)
    rows[0].neg_()
    return doubled, rows


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_results_share_memory_as_pytorchs_do(caplog, dynamic):
    fast = torch.compile(written_through_a_view, backend="tcsched", dynamic=dynamic, options={"device": "emulator"})
    for shape in ((4, 6), (5, 7))[: 1 + dynamic]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), written_through_a_view(x), rtol=0, atol=0, check_stride=True)
    assert ["in place" in message for message in left_to_pytorch(caplog)] == [True]
    assert sum(hasattr(record, "report") for record in caplog.records) == 1


def test_a_change_of_the_grad_mode_outlasts_the_call(caplog):
    layer, x = linear(), whole(8, 32)

    def forward(x):
        torch.set_grad_enabled(False)
        with torch.autocast("cpu", enabled=False), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return layer(x)

    fast = compiled(forward)
    for _ in range(2):
        with torch.enable_grad():
            result = fast(x.clone().requires_grad_())
            assert not torch.is_grad_enabled()
        assert torch.equal(result, layer(x))
    assert len(reports(caplog)) == 1


def test_other_effects_are_left_to_pytorch(caplog):
    seen = []

    @torch.library.custom_op("tcsched_tests::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x)

    note.register_fake(lambda x: None)

    def deterministic(x):
        torch._C._set_deterministic_algorithms(True)
        return x + 1

    try:
        compiled(deterministic)(torch.ones(2))
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    compiled(lambda x: (note(x), x + 1)[1])(torch.ones(2))
    assert len(seen) == 1
    state = torch.get_rng_state()
    compiled(lambda x: (torch.rand(2) * 2, x + 1)[1])(torch.ones(2))
    assert not torch.equal(state, torch.get_rng_state())
    assert ["for its effect" in message for message in left_to_pytorch(caplog)] == [True] * 3


@pytest.mark.slow
def test_each_side_of_a_branch_on_dynamic_sizes_is_right(caplog):
    def forward(x):
        y = x + 1 if x.shape[0] % 2 == 0 else x - 1
        return (y * 2 if x.numel() > 16 else y).squeeze()

    fast = compiled(forward, dynamic=True)
    for shape in ((5, 4), (4, 5), (3, 2), (7, 3), (1, 3)):
        assert torch.equal(fast(x := torch.randn(shape)), forward(x))
    assert len(reports(caplog)) == 4


@pytest.mark.slow
def test_a_bad_index_is_raised_and_not_left_to_pytorch(caplog):
    fast = compiled(table := torch.nn.Embedding(10, 8))
    with pytest.raises(CheckFailed, match="index"):
        fast(torch.tensor([11]))
    assert torch.equal(fast(torch.tensor([9])), table.weight[9:])
    assert len(reports(caplog)) == 1


def test_a_call_that_fails_for_want_of_memory_runs_in_pytorch(caplog, monkeypatch):
    def no_memory(*_):
        raise Failed("the model failed as it ran: out of memory")

    monkeypatch.setattr("tcsched._runtime.serve.emulated.EmulatedSession.call", no_memory)
    fast, x = compiled(lambda x: x + 1), torch.ones(4)
    assert all(torch.equal(fast(x), x + 1) for _ in range(2))
    assert ["out of memory" in message for message in left_to_pytorch(caplog)] == [True]


def test_each_image_size_stays_on_tensor_cores(caplog):
    net = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8)).half().eval()
    fast = compiled(net, dynamic=True)
    for shape in ((2, 8, 6, 6), (3, 8, 6, 6), (2, 8, 5, 7)):
        torch.testing.assert_close(fast(x := whole(*shape)), net(x), atol=2**-8, rtol=2**-9)
    assert [report["tensor_core_share"] for report in reports(caplog)] == [1, 1]


def test_float32_is_narrowed_only_on_request(caplog):
    layer, x = torch.nn.Linear(16, 16, bias=False), torch.full((16, 16), 1 + 2**-12)
    layer.weight.copy_(torch.eye(16))
    assert torch.equal(compiled(layer)(x), x)
    assert torch.equal(compiled(layer, cast="fp16")(x), torch.ones(16, 16))
    assert [report["tensor_core_share"] for report in reports(caplog)] == [0, 1]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.linalg.qr(x)[1], "qr"),
        (lambda x: x[1:].add_(1) * 2, "in place"),
        (lambda x: (x + 1, x[1:]), "a view of one of its inputs"),
    ],
)
def test_a_graph_that_cannot_be_taken_runs_in_pytorch_and_says_why_once(caplog, function, words):
    fast, x = compiled(function), torch.randn(4, 4)
    twin = x.clone()
    for _ in range(2):
        torch.testing.assert_close((fast(x), x), (function(twin), twin))
    (message,) = left_to_pytorch(caplog)
    assert words in message


def test_gradients_and_autocast_are_left_to_pytorch(caplog):
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with torch.enable_grad():
        compiled(layer)(x).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((4,), 2.0))
    with torch.autocast("cpu"):
        assert compiled(layer)(x).dtype == torch.bfloat16
    assert ["no_grad" in message or "autocast" in message for message in left_to_pytorch(caplog)] == [True, True]


def test_cuda_graphs_can_be_turned_off(monkeypatch):
    opened = mock.Mock(wraps=open_session)
    monkeypatch.setattr("tcsched._runtime.serve.weights.open_session", opened)
    layer, x = linear(), whole(8, 32)
    assert torch.equal(compiled(layer, cuda_graph=False)(x), layer(x))
    assert [call.args[-1] for call in opened.call_args_list] == [False]


@pytest.mark.parametrize(
    "options",
    [
        {"casts": "float16"},
        {"cast": "int8"},
        {"device": "cpu"},
        {"freeze": "no"},
        {"cuda_graph": "no"},
        {"log": "absent.jsonl"},
    ],
)
def test_a_bad_option_is_an_error(options):
    with pytest.raises(RuntimeError, match=r"unknown (option|cast|device)|absent.jsonl|True or False"):
        compiled(linear(), **options)(whole(8, 32))


def test_without_a_gpu_the_warning_names_the_emulator(caplog, monkeypatch):
    def no_driver(_ordinal):
        raise NoGpu("no NVIDIA driver was found.")

    monkeypatch.setattr("tcsched._tools.dynamo.backend.local_device", no_driver)
    x = torch.ones(4)
    assert torch.equal(torch.compile(lambda x: x + 1, backend="tcsched", options={"device": "gpu"})(x), x + 1)
    assert 'options={"device": "emulator"}' in caplog.text
