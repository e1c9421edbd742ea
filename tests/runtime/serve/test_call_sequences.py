"""Random sequences of calls of one dynamic model, whose shapes and addresses alternate, against NumPy.

The mock driver puts off all work until something waits for it, and faults where a kernel touches freed memory. The
limits on graphs are made small, so that small tensors count as large, and graphs are evicted.
"""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx.parser
import pytest

import tcsched
from tcsched._base.errors import CheckFailed
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._runtime.gpu import open_device
from tcsched.emulator._driver import driver_counts
from tests.compiler.passes.models import integers
from tests.runtime.on_mock import mock_gpu_fixture, new_stream
from tests.runtime.serve.models import FIRST, SECOND, assert_outputs, two_layers_in_numpy
from tests.runtime.serve.test_on_a_gpu import uploaded

on_gpu = mock_gpu_fixture("h100", checks=False)

MOST_ROWS, SLOTS = 40, 7
SLOT = (MOST_ROWS + 2) * 64  # elements
OFFSETS = (0, 0, 0, 0, 64, 1)  # in a slot: the same place, a row further on, and one that kernels cannot use
TABLE = integers(10, 64, seed=2, limit=1)
# It returns a result of GEMMs twice, an input, rows of a table and a slice. All are -1, 0 or 1, and can be inputs.
SOURCE = """
    <ir_version: 10, opset_import: ["" : 18]>
    layers (float16[rows, 64] x, float16[rows, 64] y, int32[ids] z)
        => (output_0, output_1, output_2, output_3, output_4)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] eight = {8}> {
        product = MatMul(x, first)
        hidden = Relu(product)
        projected = MatMul(hidden, second)
        sum = Add(projected, y)
        output_0 = Sign(sum)
        output_1 = Identity(x)
        output_2 = Gather(table, z)
        output_3 = Identity(output_0)
        output_4 = Slice(output_0, zero, eight, one)
    }
"""


def compiled_for(gpu, folder):
    source = onnx.parser.parse_model(SOURCE)
    weights = {"first": FIRST, "second": SECOND, "table": TABLE}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return tcsched.compile(source, gpu, folder / "model.so", shapes={"x": "rows:0..99,64", "z": "ids:0..99"}).path


def in_numpy(x, y, z):
    result = np.sign(two_layers_in_numpy(x, y)["output_0"])
    return {f"output_{at}": each for at, each in enumerate([result, x.copy(), TABLE[z], result, result[:, :8]])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its kernels hold their extents and addresses in tensor maps."""
    with tcsched.strategy.pin("dense", "wgmma"):
        return compiled_for("h100", tmp_path_factory.mktemp("sequences"))


class Caller:
    """A stream, and memory that only it uses, with a copy in NumPy. Its tensors there overlap at random."""

    def __init__(self, loaded, seed):
        self._loaded, self._random, self._stream = loaded, random.Random(seed), new_stream()
        self._habits = [self._random_places() for _ in range(2)]
        self._memory, self.held = None, []

    def prepare(self, shapes):
        """All that waits for the GPU is done here, before the calls."""
        self._copy = integers(SLOTS * SLOT, seed=self._random.getrandbits(32), limit=1)
        if self._memory is None or self._random.random() < 0.2:
            self._memory = None  # the next allocation may get its address
            self._memory = uploaded({"": self._copy})[""]
        self._memory.copyfrom(self._copy)
        self._planned = []
        for rows, count in self._random.choices(shapes, k=4):
            ids = np.array(self._random.choices(range(len(TABLE)), k=count), "int32")
            self._planned.append((rows, ids, ids if self._random.random() < 0.1 else uploaded({"": ids})[""]))

    def call(self):
        import tvm
        import tvm_ffi

        for rows, ids, given_ids in self._planned:
            starts, targets = self._random.choice([*self._habits * 3, self._random_places()])
            arrays = {name: self._part(start, (rows, 64)) for name, start in starts.items()}
            wanted = in_numpy(**arrays, z=ids)
            inputs = {name: self._view(start, (rows, 64)) for name, start in starts.items()}
            out = {name: self._view(start, wanted[name].shape) for name, start in targets.items()}
            with tvm_ffi.use_raw_stream(tvm.cuda(), self._stream):
                found = self._loaded({**inputs, "z": given_ids}, out)
            for name, start in targets.items():
                self._part(start, wanted[name].shape)[...] = wanted[name]
                del found[name], wanted[name]
            self.held.append((found, wanted))

    def check(self):
        open_device().synchronize(self._stream)
        np.testing.assert_array_equal(self._memory.numpy(), self._copy)
        for found, wanted in self.held:
            assert_outputs(found, wanted)
        self.held = self._random.sample(self.held, 2)

    def _random_places(self):
        """Of the inputs, and of some outputs. No two outputs share a slot."""
        choose = self._random
        starts = {name: choose.randrange(3) * SLOT + choose.choice(OFFSETS) for name in "xy"}
        slots = dict(enumerate(choose.sample(range(SLOTS), 5)))
        given = [at for at in slots if choose.random() < 0.8]
        return starts, {f"output_{at}": slots[at] * SLOT + choose.choice(OFFSETS) for at in given}

    def _part(self, start, shape):
        return self._copy[start : start + np.prod(shape)].reshape(shape)

    def _view(self, start, shape):
        return self._memory._create_view(shape, None, 2 * start)


def call_with_a_bad_index(loaded, rows, count):
    arrays = {"x": integers(rows, 64), "y": integers(rows, 64), "z": np.full(count, len(TABLE), "int32")}
    with pytest.raises(CheckFailed, match="index out of range"):
        loaded(arrays)


def call_at_random(path, seed, rounds):
    choose, shapes, most_graphs = random.Random(seed), [(0, 0), (1, 5)], (3, 6, 128)[seed % 3]
    with (
        mock.patch("tcsched._runtime.serve.shapes._LARGE_BYTES", 512),
        mock.patch.multiple("tcsched._runtime.serve.graphs", _MOST_GRAPHS=most_graphs, _MISSES_TO_EVICT=2),
        tcsched.load(path) as loaded,
        ThreadPoolExecutor(3) as pool,
    ):
        callers = [Caller(loaded, 3 * seed + index) for index in range(3)]
        for step in range(rounds):
            if choose.random() < 0.5:  # ever larger on the whole, so that buffers move under older graphs
                most = MOST_ROWS * (step + 1) // rounds
                shapes.append((choose.randint(most // 2, most), choose.randint(0, most)))
            for caller in callers:
                caller.prepare([*shapes[-2:], choose.choice(shapes)])
            list(pool.map(Caller.call, callers))
            for caller in choose.sample(callers, len(callers)):
                caller.check()
            if choose.random() < 0.3:
                call_with_a_bad_index(loaded, *choose.choice([shape for shape in shapes if shape[1]]))
    for found, wanted in (each for caller in callers for each in caller.held):
        assert_outputs(found, wanted)


def child_calls_at_random(path, seed, rounds):
    before = driver_counts()
    call_at_random(path, seed, rounds)
    gc.collect()  # the tracebacks of the errors hold the callers
    return driver_counts() - before


@pytest.mark.parametrize(
    ("seed", "rounds"),
    [
        (1, 8),
        *(pytest.param(seed, 16, marks=pytest.mark.slow) for seed in range(2, 8)),
        *(pytest.param(seed, 40, marks=pytest.mark.full) for seed in range(8, 40)),
    ],
)
def test_results_are_right_whatever_the_order_of_shapes_and_addresses(on_gpu, path, seed, rounds):
    counts = on_gpu(child_calls_at_random, path, seed, rounds)
    assert counts["graph_launches"] > counts["graph_instantiations"] > 3 and counts["kernel_launches"]
    assert (counts["graphs_in_use"], counts["bytes_in_use"]) == (0, 0)


@pytest.mark.gpu
def test_they_are_right_on_a_real_gpu(tmp_path):
    try:
        local_device()
    except NoGpu as error:
        pytest.skip(str(error))
    path = compiled_for("local", tmp_path)
    for seed in range(6):
        call_at_random(path, seed, 40)
