"""What tcsched assumes of Relax beyond its public interface. A failure here names what a new TVM has changed."""

import tvm
from tvm import relax
from tvm.relax.backend.cuda import pipeline as stock

from tcsched._compiler.passes import STAGES
from tcsched._tvm.pipelines import register_pipeline_once
from tcsched._tvm.relax_nodes import dataflow_block, discard_open_block, replace_attrs

X = relax.Var("x", relax.TensorType((4, 6), "float32"))


def test_our_last_passes_are_those_of_tvms_cuda_pipeline():
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    theirs = [
        each.info.name for group in (stock.dataflow_lower_passes, stock.finalize_passes) for each in group(target)
    ]
    ours = [each.info.name for stage in STAGES for each in stage.passes if isinstance(each, tvm.transform.Pass)]
    theirs.remove("RewriteDataflowReshape")  # the fallback has made reshapes views already
    theirs.remove("StaticPlanBlockMemory")  # which `plan_memory` calls
    assert ours[ours.index(theirs[0]) :] == theirs


def test_pipeline_map_keeps_the_first_pipeline_of_a_name(monkeypatch):
    monkeypatch.setattr(relax.pipeline, "PIPELINE_MAP", dict(relax.pipeline.PIPELINE_MAP))
    register_pipeline_once("twice", lambda: "first")
    register_pipeline_once("twice", lambda: "second")
    assert relax.get_pipeline("twice") == "first"


def test_begin_dataflow_block_and_end_block_work_outside_a_function():
    builder = relax.BlockBuilder()
    block = dataflow_block(builder, lambda: builder.emit(relax.op.abs(X)))
    assert isinstance(block, relax.DataflowBlock)
    assert [binding.value.op.name for binding in block.bindings] == ["relax.abs"]


def test_end_block_discards_the_open_block():
    builder = relax.BlockBuilder()
    with builder.function("main", [X]):
        builder.emit(relax.op.abs(X))
        builder._begin_dataflow_block()
        builder.emit(relax.op.exp(X))
        discard_open_block(builder)
        builder.emit_func_output(X)
    (block,) = builder.get()["main"].body.blocks
    assert [binding.value.op.name for binding in block.bindings] == ["relax.abs"]


def test_type_info_lists_every_field_of_an_operators_attributes():
    def attrs(padding):
        return relax.op.nn.conv2d(X, X, strides=2, padding=padding, groups=3, out_dtype="int32").attrs

    tvm.ir.assert_structural_equal(replace_attrs(attrs(0), {"padding": [1, 2, 3, 4]}), attrs([1, 2, 3, 4]))
