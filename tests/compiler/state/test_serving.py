"""State and written inputs, with tensors of each kind. Functions named `child_...` run on a mock driver."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed, Failed, Refused
from tcsched._runtime.model.manifest import INITIAL_STATE, read_manifest
from tcsched._runtime.model.run import run_model
from tcsched.emulator._driver import driver_counts
from tests.runtime.on_mock import mock_gpu_fixture, new_stream
from tests.runtime.serve.test_on_a_gpu import uploaded
from tests.tools.operators.producers import cupy_like

on_gpu = mock_gpu_fixture("h100")
ROOM = 6


def fresh():
    arrays = {"cache": np.zeros((ROOM, 4)), "total": np.zeros(4), "row": np.ones((1, 4)), "scale": np.full(4, 2)}
    return {name: array.astype("float32") for name, array in arrays.items()}


def assert_written(cache, total, output, calls):
    """The position starts at 1."""
    np.testing.assert_array_equal(cache[:, 0], [2 * (1 <= at <= calls) for at in range(ROOM)])
    np.testing.assert_array_equal([total, output], [[calls] * 4, [2 * calls] * 4])


@pytest.fixture(scope="module")
def torch():
    """The mock driver's process imports this module, and has no PyTorch."""
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def compiled(torch, tmp_path_factory):
    class Step(torch.nn.Module):
        """The caller owns the cache and a running sum, and the model owns the position."""

        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.tensor([1]))

        def forward(self, cache, total, row, scale):
            cache.index_copy_(0, self.position, row * scale)
            total.add_(row[0])
            self.position.add_(1)
            return cache.sum(0)

    program = torch.export.export(Step(), tuple(map(torch.from_numpy, fresh().values())))
    return tcsched.compile(program, "h100", tmp_path_factory.mktemp("written") / "model.so", check=True)


@pytest.mark.parametrize("kind", ["contiguous", "strided", "torch"])
def test_an_input_is_written_in_the_callers_tensor(torch, compiled, kind):
    inputs, both = fresh(), np.zeros((ROOM + 1, 8), "float32")
    if kind != "contiguous":  # they interleave, and share no element
        inputs |= {"cache": both[:ROOM, ::2], "total": both[2, 1::2]}
    given = {name: torch.from_numpy(array) for name, array in inputs.items()} if kind == "torch" else inputs
    with tcsched.load(compiled.path, "emulator") as model:
        for calls in (1, 2, 3):
            output = model(given)["output"]
            assert_written(inputs["cache"], inputs["total"], output, calls)


def test_a_check_and_a_run_give_the_written_inputs_and_change_no_array(compiled):
    names = [each["name"] for each in compiled.report["check"]["outputs"]]
    assert names[:4] == ["output", "cache", "total", "output (second call)"]
    outputs = run_model(compiled.path, inputs := fresh(), "emulator").outputs
    assert_written(outputs["cache"], outputs["total"], outputs["output"], 1)
    assert not inputs["cache"].any()


def test_an_input_that_cannot_be_written_is_refused(torch, compiled):
    inputs, locked = fresh(), fresh()["total"]
    locked.flags.writeable = False
    expanded = torch.zeros(1, 4).expand(ROOM, 4)
    with tcsched.load(compiled.path, "emulator") as model:
        for wrong, out, message in (
            ({"total": locked}, None, "'total', and that is read-only"),
            ({"total": [np.float32(0)] * 4}, None, "'total', and it is a list"),
            ({"cache": expanded}, None, "'cache', and its elements may overlap"),
            ({"total": inputs["cache"][2]}, None, "overlaps the input"),
            ({"scale": inputs["cache"][:4, 1]}, None, "'cache', which overlaps the input 'scale'"),
            ({}, {"output": inputs["total"]}, r"'total', which overlaps out\['output'\]"),
        ):
            with pytest.raises(Refused, match=message):
                model(inputs | wrong, out)
        output = model(inputs)["output"]
    assert_written(inputs["cache"], inputs["total"], output, 1)


@pytest.mark.slow
def test_state_that_the_emulator_has_lost_is_an_error_until_a_reset(compiled):
    with tcsched.load(compiled.path, "emulator") as model:
        model(fresh())
        model._session._process.stop()
        with pytest.raises(Failed, match="state is lost"):
            model(fresh())
        model.reset()
        output = model(inputs := fresh())["output"]
    assert_written(inputs["cache"], inputs["total"], output, 1)


def child_steps_on_the_gpu(path, cuda_graph):
    made = []
    with tcsched.load(path, cuda_graph=cuda_graph) as model:
        for _ in range(2):
            inputs = fresh()
            inputs |= uploaded({name: inputs[name] for name in ("cache", "total")})
            for calls in range(1, ROOM):
                before = driver_counts()
                output = model(inputs, {"output": np.empty(4, "float32")})["output"]
                counts = driver_counts() - before
                made.append((counts["graph_launches"], counts["copies"]))
                assert_written(inputs["cache"].numpy(), inputs["total"].numpy(), output, calls)
            with pytest.raises(CheckFailed, match="full"):
                model(inputs)
            assert_written(inputs["cache"].numpy(), inputs["total"].numpy(), output, ROOM - 1)
            model.reset()
    return made[1 : ROOM - 1]


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_step_is_one_graph_with_one_copy_each_way_and_advances_once(on_gpu, compiled, cuda_graph):
    assert on_gpu(child_steps_on_the_gpu, compiled.path, cuda_graph) == [(cuda_graph, 2)] * (ROOM - 2)


def child_writes_views_without_waiting(path):
    on_device = cupy_like(new_stream())
    inputs = {name: on_device(array) for name, array in fresh().items()}
    inputs["cache"] = on_device(np.zeros((ROOM, 8), "float32")).viewed(lambda view: view[:, ::2])
    inputs["total"] = on_device(np.zeros(5, "float32")).viewed(lambda view: view[1:])  # which is not aligned
    with tcsched.load(path) as model:
        output = [model(inputs, {"output": np.empty(4, "float32")}) for _ in range(3)][-1]["output"]
    assert_written(inputs["cache"].host(), inputs["total"].host(), output, 3)


def test_strided_and_unaligned_tensors_on_the_gpu_are_written_too(on_gpu, compiled):
    on_gpu(child_writes_views_without_waiting, compiled.path)


def child_uses_plain_tvm(path):
    import tvm

    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())
    (position,) = read_manifest(path).state
    inputs = uploaded({**fresh(), "position": machine[INITIAL_STATE]()[position.initial].numpy()})
    for calls in range(1, ROOM):
        output = machine["main"](*inputs.values())
        assert_written(inputs["cache"].numpy(), inputs["total"].numpy(), output.numpy(), calls)
    with pytest.raises(ValueError, match="full"):
        machine["main"](*inputs.values())
    assert inputs["position"].numpy() == ROOM


@pytest.mark.slow
def test_under_plain_tvm_the_state_follows_the_inputs(on_gpu, compiled):
    on_gpu(child_uses_plain_tvm, compiled.path)


@pytest.mark.slow
def test_a_program_may_only_write_an_input_of_a_dynamic_size(torch, tmp_path):
    from tests.compiler.state.support import Stateful, compile_module

    module = Stateful(lambda self, x, y: [x.mul_(y), None][1])
    axes = [{0: torch.export.Dim("n")}, None]
    with tcsched.load(compile_module(module, [torch.ones(3), torch.ones(1)], tmp_path, axes).path, "emulator") as model:
        for length in (1, 7, 5000):
            x = np.arange(length, dtype="float32")
            assert model(dict(zip(model.inputs, (x, np.float32([3])), strict=True))) == {}
            np.testing.assert_array_equal(x, 3 * np.arange(length))
