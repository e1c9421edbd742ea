"""What a real `relay.build` selects on a CUDA target.

This TVM has no CUDA code generator. A graph of our kernels alone builds, and any other stops after selection.
"""

import importlib.metadata
import logging
import sys

import pytest
import tvm
from tvm import autotvm, relay

import tcsched.relay
from tcsched import TcschedError

pytestmark = pytest.mark.relay

HOST = "llvm -mtriple=x86_64-linux-gnu"


def cuda(options="-arch=sm_80"):
    return tvm.target.Target(f"cuda {options}", host=HOST)


def call(op, x_shape, w_shape, dtype, weight_dtype=None, **attrs):
    x, w = relay.var("x", shape=x_shape, dtype=dtype), relay.var("w", shape=w_shape, dtype=weight_dtype or dtype)
    attrs.setdefault("out_dtype", "int32" if "int" in dtype else dtype)
    return tvm.IRModule.from_expr(op(x, w, **attrs))


def dense(*dtypes, **attrs):
    return call(relay.nn.dense, (32, 64), (48, 64), *dtypes, **attrs)


def batch_matmul(*dtypes):
    return call(relay.nn.batch_matmul, (2, 32, 64), (2, 48, 64), *dtypes)


def conv_nhwc(*dtypes):
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    return call(relay.nn.conv2d, (16, 8, 8, 16), (3, 3, 16, 32), *dtypes, padding=(1, 1), **layouts)


def conv_nchw_batch_1(*dtypes):
    return call(relay.nn.conv2d, (1, 4, 9, 9), (8, 4, 3, 3), *dtypes, strides=(2, 2))


OPERATORS = [dense, batch_matmul, conv_nhwc, conv_nchw_batch_1]


@pytest.fixture(autouse=True)
def unregistered():
    yield
    tcsched.relay.unregister()


@pytest.fixture
def selected(caplog):
    """Builds a module, and gives the implementation that Relay chose for its matmul or conv."""

    def build(module, target=None):
        caplog.clear()
        caplog.set_level(logging.INFO, "te_compiler")
        caplog.set_level(logging.INFO, "tcsched.relay")
        library = None
        try:
            with tvm.transform.PassContext(opt_level=3):
                library = relay.build(module, target or cuda())
        except tvm.TVMError as error:
            assert "target.build.cuda" in str(error), error
        operators = ("dense", "matmul", "conv2d")
        names = [record.args[0] for record in caplog.records if record.name == "te_compiler"]
        chosen = [name for name in names if any(word in name for word in operators)][-1]
        if chosen.endswith(".tcsched") and library is not None:
            assert "tcsched_" in library.get_lib().imported_modules[0].get_source()
        build.library = library
        return chosen

    return build


def test_the_install_brought_none_of_our_dependencies():
    installed = {distribution.name.lower() for distribution in importlib.metadata.distributions()}
    assert not installed & {"apache-tvm", "click", "cuda-bindings", "xgboost-cpu"}
    assert tcsched.__file__.startswith(sys.prefix) and tvm.__version__.startswith("0.16")


def test_one_library_holds_many_kernels():
    """It also fills the kernel cache for the tests below, with one start of the command."""
    calls = [operator(dtype)["main"].body for operator in OPERATORS for dtype in ("float16", "int8")]
    renamed = [
        relay.Call(one.op, [relay.var(f"v{i}_{j}", arg.type_annotation) for j, arg in enumerate(one.args)], one.attrs)
        for i, one in enumerate(calls)
    ]
    tcsched.relay.register()
    (source,) = relay.build(tvm.IRModule.from_expr(relay.Tuple(renamed)), cuda()).get_lib().imported_modules
    assert source.get_source().count("\nPACKED_FUNCTION(") == len(calls)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_float16_and_int8_get_our_kernels(operator, dtype, selected):
    tcsched.relay.register()
    assert selected(operator(dtype)).endswith(".tcsched")
    assert selected.library is not None


@pytest.mark.parametrize("dtypes", [("float32",), ("float16", "float32"), ("float32", "float16")])
@pytest.mark.parametrize("operator", OPERATORS)
def test_float32_and_mixed_operands_never_reach_tensor_cores(operator, dtypes, selected, caplog):
    tcsched.relay.register()
    chosen = selected(operator(*dtypes))
    assert "tcsched" not in chosen and "tensorcore" not in chosen
    assert "never narrows a value unasked" in caplog.text


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (lambda: dense("int8", out_dtype="int8"), "-arch=sm_80", "would narrow it"),
        (lambda: dense("uint8"), "-arch=sm_80", "uint8 × uint8"),
        (lambda: dense("float16"), "-arch=sm_70", "too old"),
        (lambda: call(relay.nn.batch_matmul, (1, 8, 8), (4, 8, 8), "float16"), "-arch=sm_80", "not broadcast"),
        (lambda: call(relay.nn.conv2d, (1, 8, 9, 9), (8, 1, 3, 3), "float16", groups=8), "-arch=sm_80", "depthwise"),
    ],
)
def test_what_the_rule_refuses_is_left_to_tvm_with_a_reason(module, options, reason, selected, caplog):
    tcsched.relay.register()
    assert "tcsched" not in selected(module(), cuda(options))
    assert reason in caplog.text


def test_a_float32_nhwc_conv_loses_the_narrowing_schedule_until_undone(selected, caplog):
    narrowing = "conv2d_nhwc_tensorcore.cuda"
    assert selected(conv_nhwc("float32")) == narrowing
    with tcsched.relay.register():
        assert selected(conv_nhwc("float32")) == "conv2d_nhwc.gpu"
        (warning,) = [r.message for r in caplog.records if r.name == "tcsched.relay" and r.levelname == "WARNING"]
        assert "removed" in warning and narrowing in warning
    assert selected(conv_nhwc("float32")) == narrowing
    assert selected(dense("float16")) == "dense_tensorcore.cuda"


def test_a_float32_winograd_conv_loses_it_too(selected):
    attrs = {"data_layout": "NHWC", "kernel_layout": "HWIO", "padding": (1, 1), "kernel_size": (3, 3), "channels": 32}
    winograd = relay.nn.contrib_conv2d_winograd_without_weight_transform
    module = call(winograd, (16, 8, 8, 16), (6, 6, 16, 32), "float32", tile_size=4, **attrs)
    assert "winograd_tensorcore" in selected(module)
    tcsched.relay.register()
    assert "winograd_direct" in selected(module)


def test_registering_twice_is_undone_at_once(selected):
    first = tcsched.relay.register()
    second = tcsched.relay.register()
    first.undo()
    assert selected(dense("float16")) == "dense.tcsched"
    second.undo()
    assert selected(dense("float16")) == "dense_tensorcore.cuda"


@pytest.mark.parametrize(
    ("options", "target", "chosen"),
    [
        ({"plevel": 15}, "-arch=sm_80", "dense_tensorcore.cuda"),
        ({}, "-arch=sm_80 -libs=cublas", "dense_cublas.cuda"),
        ({"plevel": 40}, "-arch=sm_80 -libs=cublas", "dense.tcsched"),
    ],
)
def test_the_priority_level_decides(options, target, chosen, selected):
    tcsched.relay.register(**options)
    assert selected(dense("float16"), cuda(target)) == chosen


def slow_record(module, template):
    (task,) = [t for t in autotvm.task.extract_from_program(module, {}, cuda()) if t.name == template]
    one_hour = autotvm.MeasureResult((3600.0,), 0, 1, 0)
    return autotvm.apply_history_best([(autotvm.MeasureInput(cuda(), task, task.config_space.get(0)), one_hour)])


def test_an_autotvm_record_wins_only_when_preferred(selected):
    record = slow_record(dense("float16"), "dense_small_batch.gpu")
    tcsched.relay.register()
    with record:
        assert selected(dense("float16")) == "dense.tcsched"
    tcsched.relay.register(prefer_autotvm=True)
    assert selected(dense("float16")) == "dense.tcsched"
    with record, cuda():
        op, module = relay.op.get("nn.dense"), relay.transform.InferType()(dense("float16"))
        body = module["main"].body
        inputs = [tvm.te.placeholder(arg.checked_type.shape, "float16") for arg in body.args]
        chosen, _ = relay.backend.te_compiler.select_implementation(op, body.attrs, inputs, body.checked_type, cuda())
    assert chosen.name == "dense_small_batch.gpu"


def test_no_autotvm_record_brings_back_a_narrowing_schedule(selected):
    record = slow_record(conv_nhwc("float32"), "conv2d_nhwc_tensorcore.cuda")
    tcsched.relay.register(prefer_autotvm=True)
    with record:
        assert selected(conv_nhwc("float32")) == "conv2d_nhwc.gpu"


def test_a_fused_tail_is_scheduled_for_the_gpu(selected):
    """TVM checks that every loop is bound to threads before it finds that it has no code generator."""
    tcsched.relay.register()
    matmul = dense("float16")["main"].body
    biased = relay.nn.bias_add(matmul, relay.var("bias", shape=(48,), dtype="float16"))
    assert selected(tvm.IRModule.from_expr(relay.nn.relu(biased))) == "dense.tcsched"


def test_shapes_are_not_padded_for_tvms_schedules(selected, caplog):
    tcsched.relay.register()
    assert selected(call(relay.nn.dense, (30, 60), (45, 60), "float16")) == "dense.tcsched"
    assert "dense:m=30,n=45,k=60 uses" in caplog.text


def test_a_layout_that_tvm_lacks_gets_our_kernel(selected):
    module = call(relay.nn.conv2d, (1, 9, 9, 8), (8, 3, 3, 8), "float16", data_layout="NHWC", kernel_layout="OHWI")
    tcsched.relay.register()
    assert selected(module) == "conv2d.tcsched"


def test_this_tvms_paths_do_not_reach_the_command(selected, monkeypatch, tmp_path):
    folder = tvm.__path__[0]
    monkeypatch.setenv("PYTHONPATH", folder.removesuffix("tvm"))
    monkeypatch.setenv("LD_LIBRARY_PATH", folder)
    monkeypatch.setenv("TVM_LIBRARY_PATH", folder)
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))  # so that the command must import its own TVM
    tcsched.relay.register()
    assert selected(dense("float16"), cuda("-arch=sm_75")) == "dense.tcsched"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": "no-such-program"}, "cannot run the command"),
        ({"command": f"{sys.prefix}/bin/tcsched"}, "must be tcsched"),
        ({"log": "missing.jsonl"}, "no tuning log at missing.jsonl"),
        ({"gpu": "a1000"}, "Did you mean 'a100'"),
        ({"from_cpu": True}, "needs gpu="),
    ],
)
def test_a_bad_registration_is_refused_and_changes_nothing(options, words, selected):
    with pytest.raises(TcschedError, match=words):
        tcsched.relay.register(**options)
    assert selected(dense("float16")) == "dense_tensorcore.cuda"


def test_a_log_that_cannot_be_read_stops_the_build(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"format": 99}\n')
    tcsched.relay.register(log=tmp_path / "log.jsonl")
    with pytest.raises((TcschedError, tvm.TVMError), match="format 99"):
        relay.build(dense("float16"), cuda())
