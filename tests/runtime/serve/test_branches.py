"""Serving a model that branches. Functions named `child_...` run on a mock driver."""

import numpy as np
import pytest
import tvm
import tvm_ffi

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import memory_of
from tcsched._runtime.serve.weights import ModelWithWeights
from tcsched.emulator._driver import driver_counts
from tests.compiler.frontend.support import assert_all_close, normal, run_onnxruntime
from tests.compiler.frontend.test_onnx_branches import NO, ON_DATA, ON_SIZES, YES, one_or_two_kernels
from tests.compiler.frontend.test_onnx_errors import parsed
from tests.runtime.on_mock import mock_gpu_fixture, new_stream
from tests.runtime.serve.test_on_a_gpu import uploaded

pytestmark = pytest.mark.slow
on_gpu = mock_gpu_fixture("a100", checks=False)

POSITIVE, NEGATIVE = abs(normal(3, 4)), -abs(normal(3, 4))
ON_A_RATE = "c = Equal(rate, two)"


def child_calls(path, calls, on_host=()):
    """For each call: its output, and the graphs that it launched."""
    found = []
    with tcsched.load(path) as loaded:
        for feeds in calls:
            inputs, before = uploaded(feeds) | {name: feeds[name] for name in on_host}, driver_counts()
            output = loaded(inputs)["y"]
            found.append((output.numpy(), (driver_counts() - before)["graph_launches"]))
    return found


@pytest.mark.parametrize(
    ("inputs", "condition", "calls", "on_host", "has_graphs"),
    [
        ("", ON_SIZES, [{"x": POSITIVE}, {"x": POSITIVE[:2]}], (), True),
        (", bool c", "", [{"x": POSITIVE, "c": c} for c in (YES, NO)], (), True),
        (", int64 rate", ON_A_RATE, [{"x": POSITIVE, "rate": np.array(rate)} for rate in (2, 3)], ["rate"], True),
        ("", ON_DATA, [{"x": POSITIVE}, {"x": NEGATIVE}], (), False),
    ],
    ids=["sizes", "a flag on the GPU", "a number on the host", "data"],
)
def test_each_branch_has_a_cuda_graph_unless_data_chooses(
    on_gpu, tmp_path, inputs, condition, calls, on_host, has_graphs
):
    model = one_or_two_kernels(inputs, condition)
    path = tcsched.compile(model, "a100", tmp_path / "model.so", shapes={"x": "n,4"}).path
    outputs, graphs = zip(*on_gpu(child_calls, path, calls * 4, on_host), strict=True)
    assert_all_close(outputs, [run_onnxruntime(model, feeds)[0] for feeds in calls] * 4)
    assert graphs == (0, 0, *[has_graphs] * 6)


def child_changes_a_flag_that_is_given_by_its_address(path):
    x, c = uploaded({"x": POSITIVE, "c": YES}).values()
    model, outputs = ModelWithWeights(path, "gpu", 1, True), []
    for flag in (YES, NO) * 3:
        c.copyfrom(flag)
        outputs += [each.numpy() for each in model.run(model.read([x]), (c.data_ptr(),))]
    model.close()
    return outputs


def test_a_modules_buffer_may_choose_as_under_torch_compile(on_gpu, tmp_path):
    model = one_or_two_kernels(", bool c", "")
    path = tcsched.compile(model, "a100", tmp_path / "model.so", shapes={"x": "n,4"}).path
    wanted = [run_onnxruntime(model, {"x": POSITIVE, "c": c})[0] for c in (YES, NO)]
    assert_all_close(on_gpu(child_changes_a_flag_that_is_given_by_its_address, path), wanted * 3)


def child_calls_through_plain_tvm(path, arrays):
    device, stream = tvm.cuda(), new_stream()
    main, outputs = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), device)["main"], []
    for x in [tvm.runtime.tensor(array, device) for array in arrays]:
        with tvm_ffi.use_raw_stream(device, stream):
            y = main(x)
        device.sync(stream)
        outputs.append(y.numpy())
    return outputs


def test_plain_tvm_reads_a_condition_only_once_the_callers_stream_has_computed_it(on_gpu, tmp_path):
    model, arrays = one_or_two_kernels("", ON_DATA), [POSITIVE, NEGATIVE] * 2
    path = tcsched.compile(model, "a100", tmp_path / "model.so", shapes={"x": "n,4"}).path
    wanted = [run_onnxruntime(model, {"x": x})[0] for x in arrays]
    assert_all_close(on_gpu(child_calls_through_plain_tvm, path, arrays), wanted)


def test_plain_tvm_reads_a_length_only_once_the_callers_stream_has_computed_it(on_gpu, tmp_path):
    model = parsed("main (float[n, 4] x) => (int64[2, count] y) { above = Relu(x) y = NonZero(above) }")
    arrays = [np.float32([[1, -1, 2, 0]] * rows) for rows in (1, 3, 2)]
    path = tcsched.compile(model, "a100", tmp_path / "model.so", shapes={"x": "n,4"}).path
    assert_all_close(on_gpu(child_calls_through_plain_tvm, path, arrays), [np.array(np.nonzero(x > 0)) for x in arrays])


def layers_that_may_be_skipped(count):
    """Each has an intermediate tensor eight times the size of its input."""
    layer = """x{1} = If(c) <
        then_branch = g () => (float[] a) {{
            wide = Tile(x{0}, eight)
            p = Softmax(wide)
            q = Reshape(p, pairs)
            r = Softmax(q)
            s = Reshape(r, groups)
            a = ReduceMax<keepdims = 0>(s, last)
        }},
        else_branch = h () => (float[] b) {{ b = Identity(x{0}) }}>"""
    return parsed(f"""
        main (float[n, 4] x0, bool c) => (float[] y)
            <int64[2] eight = {{1, 8}}, int64[2] pairs = {{-1, 2}},
             int64[3] groups = {{-1, 4, 8}}, int64[1] last = {{2}}> {{
            {" ".join(layer.format(at, at + 1) for at in range(count))}
            y = Neg(x{count})
        }}""")


def child_workspace(path, feeds):
    with tcsched.load(path) as loaded:
        outputs = [loaded(feeds)["y"] for _ in range(3)]
        return outputs, loaded._session.library.memory.workspace_bytes


@pytest.mark.parametrize("rows", ["n", "16"])
def test_the_branches_of_several_ifs_share_their_workspace(on_gpu, tmp_path, rows):
    feeds, sizes = {"x0": normal(16, 4), "c": YES}, []
    for count in (1, 4):
        model = layers_that_may_be_skipped(count)
        path = tcsched.compile(model, "a100", tmp_path / "model.so", shapes={"x0": f"{rows},4"}).path
        outputs, workspace = on_gpu(child_workspace, path, feeds)
        assert_all_close(outputs, run_onnxruntime(model, feeds) * 3)
        assert workspace == memory_of(read_manifest(path), {"n": 16})["workspace"]
        sizes.append(workspace)
    assert sizes[1] - sizes[0] == 3 * feeds["x0"].nbytes < sizes[0]
