"""Relax modules as models."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.exprs import shape_of
from tests.compiler.frontend.nets import encoder
from tests.compiler.frontend.support import Net, assert_all_close, gemm_dtypes, normal, on_cpu

WEIGHT = normal(8, 4)


def dense_module(name="main", shape=None, variable="y"):
    x = relax.Var("x", relax.TensorType(shape or [tvm.tirx.Var("rows", "int64"), 8], "float32"))
    builder = relax.BlockBuilder()
    with builder.function(name, [x]):
        builder.emit_func_output(builder.emit(relax.op.matmul(x, relax.const(WEIGHT)), variable))
    return builder.get()


@pytest.mark.parametrize("shapes", [None, {"x": (5, 8)}, {"x": "2..6x8"}])
def test_a_dynamic_axis_stays_unless_it_is_given(shapes):
    given, x = dense_module("forward"), normal(5, 8)
    mod = load_model(given, shapes)
    assert isinstance(shape_of(mod["main"].params[0])[0], int) == (shapes == {"x": (5, 8)})
    assert (list(mod.attrs["tcsched.inputs"]), list(mod.attrs["tcsched.outputs"])) == (["x"], ["output"])
    assert_all_close(on_cpu(mod)(x), [x @ WEIGHT])
    tvm.ir.assert_structural_equal(given, dense_module("forward"))


def test_a_module_can_be_cast():
    assert gemm_dtypes(load_model(dense_module(), cast="float16")) == [("float16", "float16", "float32")]


def test_a_loaded_module_can_be_loaded_again():
    mod = load_model(encoder(), {"ids": "1..4xseq"}, cast="float16")
    again = load_model(mod, {"mask": "2x?"})
    assert dict(again.attrs.items()).keys() == dict(mod.attrs.items()).keys()
    assert list(again.attrs["tcsched.inputs"]) == ["ids", "mask"]
    assert dict(again["main"].attrs["tir_var_upper_bound"]) == {"axis_seq": 40}
    with pytest.raises(Refused, match="takes 1 to 4"):
        load_model(mod, {"ids": "5x8"})


def test_weights_kept_as_parameters_become_constants():
    net = Net()
    given = from_onnx(net.model(net.op("MatMul", net.input("x", normal(2, 8)), WEIGHT)), keep_params_in_input=True)
    assert_all_close(on_cpu(load_model(given))(net.feeds["x"]), [net.feeds["x"] @ WEIGHT])


def test_variables_get_plain_names():
    mod = load_model(dense_module(variable="*/ threadIdx"))
    assert all(var.name.isidentifier() for var in relax.analysis.all_vars(mod["main"]))


def test_a_module_without_one_entry_is_refused():
    mod = tvm.IRModule({name: dense_module(name)[name] for name in ("encode", "decode")})
    with pytest.raises(Refused, match=r"named 'main'.*'encode'"):
        load_model(mod)


def test_an_axis_that_follows_from_another():
    n = tvm.tirx.Var("n", "int64")
    params = [relax.Var(name, relax.TensorType([size], "float32")) for name, size in (("a", n), ("b", 2 * n))]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(builder.emit(relax.op.concat(params)))
    a, b = normal(3), normal(6)
    assert_all_close(on_cpu(load_model(builder.get(), {"a": [3]}))(a, b), [np.concatenate([a, b])])
    with pytest.raises(Refused, match="is 6, not 7"):
        load_model(builder.get(), {"a": [3], "b": [7]})
