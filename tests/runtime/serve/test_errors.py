"""When a kernel's error in values is raised, and what a library checks by itself under plain TVM.

Functions named `child_...` run on a mock driver that puts off all work until something waits for it.
"""

import gc
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn

import tcsched
from tcsched._base.conditions import holds
from tcsched._base.errors import CheckFailed, TcschedWarning
from tcsched._compiler.codegen.input_checks import input_checks
from tcsched._compiler.codegen.interface import describe_functions
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.attributes import CONDITIONS, NOT_NEGATIVE
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._cuda.gpus import GPUS
from tcsched._tvm.codegen import build_host
from tcsched.emulator._driver import driver_counts, mock_driver_environment
from tests.compiler.passes.models import const, model, op, reals
from tests.runtime.on_mock import mock_gpu_fixture, new_stream

TABLE = reals(10, 8)
GOOD, BAD = np.array([3, -1, 0]), np.array([3, 11, 0])
ERROR = "the layer 'embed' has an index out of range: it takes -10 to 9."


def embedding(ids):
    return op.nn.softmax(relax.BlockBuilder.current().emit(op.take(const(TABLE), ids, 0), "embed"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    library = tcsched.compile(model(embedding, GOOD), "a100", tmp_path_factory.mktemp("errors") / "model.so")
    assert library.report["launches"] == 1
    return library.path


on_gpu = mock_gpu_fixture("a100")


def uploaded(ids):
    return tvm.runtime.tensor(ids, tvm.cuda())


def assert_right(result):
    powers = np.exp(TABLE[GOOD].astype("float32"))
    np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), atol=1e-3)


def child_calls(path, cuda_graph):
    good, bad = {"x": uploaded(GOOD)}, {"x": uploaded(BAD)}
    loaded = tcsched.load(path, cuda_graph=cuda_graph)
    for _ in range(2):
        with pytest.raises(CheckFailed, match=f"^{ERROR}"):
            loaded({"x": BAD})
        assert_right(loaded({"x": GOOD})["output"])

    out, before = {"output": uploaded(TABLE[:3])}, driver_counts()
    loaded(bad, out)
    loaded(good, out)  # the first call has not run yet, so this one cannot know
    counts = driver_counts() - before
    tvm.cuda().sync()
    with pytest.raises(CheckFailed, match=f"^in an earlier call, {ERROR}"):
        loaded(good)
    assert_right(loaded(good)["output"].numpy())

    loaded(bad, out)
    with pytest.raises(CheckFailed, match=f"^in this call or an earlier one that did not wait, {ERROR}"):
        loaded({"x": GOOD})
    with pytest.raises(CheckFailed, match=f"^{ERROR}"):
        loaded(bad, {"output": np.zeros(1)})  # which is refused only once the model has run
    loaded(bad, out)
    with pytest.raises(CheckFailed, match=f"^in an earlier call, {ERROR}"):
        loaded.close()
    loaded.close()
    del counts["blocks"]
    return dict(counts)


def test_a_call_raises_the_error_or_leaves_it_to_the_next_that_can_know(on_gpu, path):
    assert on_gpu(child_calls, path, True) == {"graph_launches": 2, "copies": 4}
    assert on_gpu(child_calls, path, False) == {"kernel_launches": 2, "copies": 2}


def child_drops_the_model(path):
    def call_and_drop():
        tcsched.load(path)({"x": uploaded(BAD)})
        gc.collect()

    with pytest.warns(TcschedWarning, match=ERROR):
        call_and_drop()


def test_a_model_that_is_dropped_warns_of_its_error(on_gpu, path):
    on_gpu(child_drops_the_model, path)


@pytest.mark.slow
def test_a_program_that_ends_warns_of_its_last_error(path):
    program = (
        "import sys, numpy, tcsched, tvm; model = tcsched.load(sys.argv[1]);"
        "model({'x': tvm.runtime.tensor(numpy.array([3, 11, 0]), tvm.cuda())})['output'].numpy()"
    )
    command = [sys.executable, "-c", program, str(path)]
    ended = subprocess.run(command, env=mock_driver_environment("a100"), capture_output=True, text=True, check=True)
    assert ERROR in ended.stderr


def child_uses_plain_tvm(path):
    main = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())["main"]
    good, bad = uploaded(GOOD), uploaded(BAD)
    for stream in (0, new_stream()):
        with tvm_ffi.use_raw_stream(tvm.cuda(), stream):
            with pytest.raises(ValueError, match=ERROR):
                main(bad)
            assert_right(main(good).numpy())
    with pytest.raises(
        ValueError, match=re.escape("axis 0 of the input 'x' must have size 3: the model takes int64[3]")
    ):
        main(uploaded(GOOD[:2]))


def test_plain_tvm_raises_the_error_too_on_any_stream(on_gpu, path):
    on_gpu(child_uses_plain_tvm, path)


def checker(mod):
    """The library's own check of `main`'s inputs, as a function of their shapes."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
    manifests = describe_functions(mod, GPUS["a100"], target)
    check = input_checks(mod, manifests)["main"].with_attr("global_symbol", "check")
    built = build_host({"check": check}, target)
    return lambda *shapes: built["check"](*(tvm.runtime.empty(shape, "float32") for shape in shapes))


def test_a_library_checks_its_ranges_and_the_relations_between_axes():
    n, m, k = (tvm.tirx.Var(name, "int64") for name in "nmk")
    mod = model(lambda x, *_: op.exp(x), *[(shape, "float32") for shape in ((n, m), (n,), (m + 1,), (k,))])
    mod = load_model(mod, {"x": "n:2..8,m"}).with_attr(NOT_NEGATIVE, ["axis_k - axis_n"])
    check = checker(mod)
    check((2, 5), (2,), (6,), (2,))
    check((8, 1), (8,), (2,), (9,))
    for shapes, message in [
        (((9, 5), (9,), (6,), (9,)), "axis 0 of the input 'x', n, is out of range: the model is compiled for 2 to 8"),
        (((1, 5), (1,), (6,), (9,)), "n, is out of range"),
        (((2, 0), (2,), (1,), (9,)), "m, is out of range: the model is compiled for 1 or more"),
        (((2, 5), (3,), (6,), (9,)), "axis 0 of the input 'y' must be as long as the other axes named n"),
        (((2, 5), (2,), (5,), (9,)), "of the input 'z' must have size m + 1"),
        (((3, 5), (3,), (6,), (2,)), "the model needs k to be at least n"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            check(*shapes)


@pytest.mark.parametrize(
    "condition",
    [
        "n % 2 != 0 or not m > 3",
        "(n - 4) // (m - 2) // 2 == -1 and n * m >= 4",
        "-n % (m - 3) < 1 or min(n, m, 3) == abs(1 - max(n, 2))",
        "math.floor(torch.sym_float(n) * 1.5) == math.ceil(n / 2) + round(m / 2)",
        "math.trunc(torch._sym_sqrt(n * m)) ** 2 <= n",
    ],
)
@pytest.mark.slow
def test_a_library_checks_what_tracing_assumed_as_python_would(condition):
    text = re.sub(r"\b[nm]\b", r"axis_\g<0>", condition)
    check = checker(load_model(model(op.exp, (("n", "m"), "float32"))).with_attr(CONDITIONS, [text]))
    answers = set()
    for n, m in itertools.product(range(1, 8), repeat=2):
        answers.add(wanted := holds(text, {"axis_n": n, "axis_m": m}))
        if wanted:
            check((n, m))
        else:
            with pytest.raises(ValueError, match=re.escape(f"the model was traced for sizes where {condition}.")):
                check((n, m))
    assert answers == {True, False}


ASSERTING = """
@I.ir_module
class Module:
    @R.function(pure=False)
    def main(x: R.Tensor((3,), "int64")):
        doubled = x + x
        small = R.assert_op(R.max(x) < R.const(10, "int64"), R.str("too large"), format="x is {}")
        return doubled + x
"""


def child_asserts(path):
    with tcsched.load(path) as loaded:
        before = driver_counts()
        assert loaded({"x": GOOD})["output"].tolist() == [9, -3, 0]
        with pytest.raises(CheckFailed, match="the layer 'small' fails an assertion: 'x is too large'"):
            loaded({"x": BAD})
        assert loaded({"x": GOOD})["output"].tolist() == [9, -3, 0]
        return (driver_counts() - before)["graph_launches"]


@pytest.mark.slow
def test_an_assertion_leaves_the_cuda_graph_on(on_gpu, tmp_path):
    library = tcsched.compile(tvm.script.from_source(ASSERTING), "a100", tmp_path / "model.so", check={"x": GOOD})
    assert library.report["launches"] <= 2
    assert on_gpu(child_asserts, library.path) == 2


class Words(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(10, 8, dtype="float16")

    def forward(self, ids: nn.Tensor):
        return self.table(ids)

    def twice(self, ids: nn.Tensor, _count: int):
        return nn.op.repeat(self.table(ids), 2, 0)


def exported_by_plain_tvm(path, **functions):
    mod, _ = Words().export_tvm(functions)
    tvm.compile(mod, tvm.target.Target("nvidia/nvidia-a100"), relax_pipeline="tcsched").export_library(str(path))
    return path


def child_calls_each_function(one, several):
    table, good, bad = uploaded(TABLE), uploaded(GOOD), uploaded(BAD)
    with tcsched.load(one) as loaded:
        np.testing.assert_array_equal(loaded({"ids": GOOD, "table.weight": TABLE})["output_0"], TABLE[GOOD])
    for path, name, rest, factor in (
        (one, "forward", [table], 1),
        (several, "twice", [tvm_ffi.Shape([2]), [table]], 2),
    ):
        function = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())[name]
        with pytest.raises(ValueError, match="has an index out of range"):
            function(bad, *rest)
        np.testing.assert_array_equal(function(good, *rest).numpy(), TABLE[GOOD].repeat(factor, 0))


@pytest.mark.slow
def test_the_pipeline_checks_functions_of_any_name(on_gpu, tmp_path):
    forward = {"ids": nn.spec.Tensor(("n",), "int64")}
    twice = {**forward, "_count": int, "$": {"param_mode": "packed"}}
    several = exported_by_plain_tvm(tmp_path / "several.so", forward=forward, twice=twice)
    on_gpu(child_calls_each_function, exported_by_plain_tvm(tmp_path / "one.so", forward=forward), several)
    with pytest.raises(tcsched.TcschedError, match="has several functions and no `main`"):
        tcsched.load(several, "emulator")


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_real_gpu_sets_the_flags_in_host_memory(tmp_path, cuda_graph):
    try:
        local_device()
    except NoGpu as error:
        pytest.skip(str(error))
    path = tcsched.compile(model(embedding, GOOD), "local", tmp_path / "model.so").path
    with tcsched.load(path, cuda_graph=cuda_graph) as loaded:
        for _ in range(3):
            with pytest.raises(CheckFailed, match=f"^{ERROR}"):
                loaded({"x": BAD})
            loaded({"x": uploaded(BAD)})["output"].numpy()
            with pytest.raises(CheckFailed, match=f"^in an earlier call, {ERROR}"):
                loaded({"x": GOOD})
            assert_right(loaded({"x": GOOD})["output"])
    child_uses_plain_tvm(path)
