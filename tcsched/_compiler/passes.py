"""The order of all passes, from an imported model to a module that is ready for the virtual machine's code generator.

Each pass takes a module and returns one. They are grouped into stages, so that a caller can run a part of the list.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax

from tcsched._base.steps import begin_step
from tcsched._compiler.codegen.branch_memory import share_between_branches
from tcsched._compiler.codegen.calls import call_kernels, call_unbuilt_kernels, compile_kernels
from tcsched._compiler.codegen.control_flow import note_branches, note_reading_of_conditions
from tcsched._compiler.codegen.emitted import count_emitted, emitted_sites, note_fallback_gemms
from tcsched._compiler.codegen.empty_constants import allocate_empty_constants
from tcsched._compiler.codegen.entry import add_wrappers
from tcsched._compiler.codegen.fallback import fuse_and_schedule, legalize_other_operators, schedule_the_rest
from tcsched._compiler.codegen.lift_weights import lift_params, lift_weights
from tcsched._compiler.codegen.link import link
from tcsched._compiler.codegen.loop_state import own_new_state, stop_at_failures
from tcsched._compiler.codegen.loops import repeat_steps
from tcsched._compiler.codegen.manifest import list_calls, list_memory
from tcsched._compiler.codegen.memory_plan import plan_memory
from tcsched._compiler.codegen.plain_checks import check_plain_kernels
from tcsched._compiler.codegen.state import order_writes, split_row_writes, write_in_place
from tcsched._compiler.codegen.suppression import call_suppressions
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.fallback.precision import to_supported_layouts, widen_accumulators
from tcsched._compiler.graph.garbage import collect_if_grown
from tcsched._compiler.graph.layers import layers_of
from tcsched._compiler.graph.rewrite import each_binding, eliminate_common_subexprs, tidy
from tcsched._compiler.graph.subgraphs import inline_subroutines
from tcsched._compiler.partition.choice import choose_configs, sites_to_tune
from tcsched._compiler.partition.sites import Site
from tcsched._compiler.transform.activations import recognise_activations
from tcsched._compiler.transform.attention import as_attention, decompose_attention, unflattened_softmax
from tcsched._compiler.transform.attention_scale import scale_scores
from tcsched._compiler.transform.bfloat16 import widen_bfloat16
from tcsched._compiler.transform.carried_casts import carry_casts
from tcsched._compiler.transform.cast import CAST, narrow_gemms, weight_names
from tcsched._compiler.transform.cast_keep import KEPT, matching_layers, with_nested_layers
from tcsched._compiler.transform.cast_tables import halve_exact_tables
from tcsched._compiler.transform.checks import as_checked_dataflow
from tcsched._compiler.transform.constant_scatters import scatter_as_gather
from tcsched._compiler.transform.constants import fold_constants, fold_in_numpy, fold_weights
from tcsched._compiler.transform.decompose import decompose
from tcsched._compiler.transform.group_norm import group_norm
from tcsched._compiler.transform.int8.earlier import quantize_earlier
from tcsched._compiler.transform.int8.epilogues import integer_bias, quantized_residual, spelled_out_quantize
from tcsched._compiler.transform.int8.gemms import int8_gemm
from tcsched._compiler.transform.int8.rounded_results import keep_rounded_results_in_float
from tcsched._compiler.transform.int8.signed import has_8_bit_tensors, in_int8
from tcsched._compiler.transform.layer_norm import recognise_layer_norms
from tcsched._compiler.transform.layout import to_channels_last
from tcsched._compiler.transform.layout_reshapes import merge_reshapes
from tcsched._compiler.transform.merge_gemms import merge_gemms
from tcsched._compiler.transform.norm_residuals import recompute_norm_residuals
from tcsched._compiler.transform.packed.affine import has_small_integers, keep_packed
from tcsched._compiler.transform.packed.storage import in_fewest_bits, without_padding, without_repacking
from tcsched._compiler.transform.packed.tir import keep_packed_in_tir
from tcsched._compiler.transform.rotary.rewrite import recognise_rotary_embeddings
from tcsched._cuda.gpus import Gpu
from tcsched._tvm.aliases import Pass


@dataclass(frozen=True)
class Stage:
    name: str
    passes: list[Pass]
    only_if: Callable[[tvm.IRModule], bool] = lambda _: True
    takes_compilation: bool = False  # as each pass's second argument
    is_for_cpu: bool = False  # run only for a reference, which TVM's own definitions compute


STAGES = (
    # Inlined, a subroutine is fused with its neighbours, and each call of it is counted.
    Stage("dataflow", [inline_subroutines, as_checked_dataflow]),
    # These two come before constant folding, which would turn quantized weights into floats.
    Stage(
        "packed",
        [keep_packed_in_tir, each_binding(keep_packed), each_binding(without_repacking), each_binding(without_padding)],
        only_if=has_small_integers,
    ),
    Stage(
        "int8",
        [
            fold_in_numpy,
            each_binding(in_int8),
            each_binding(quantize_earlier),
            each_binding(int8_gemm),
            each_binding(integer_bias),
            each_binding(quantized_residual),
            each_binding(spelled_out_quantize),
        ],
        only_if=has_8_bit_tensors,
    ),
    Stage(
        "simplify",
        [
            fold_constants,
            each_binding(scatter_as_gather),
            each_binding(decompose),
            fold_constants,
            each_binding(recognise_activations),
            each_binding(recognise_layer_norms),
            each_binding(unflattened_softmax),
            each_binding(as_attention),
            scale_scores,
        ],
    ),
    Stage(
        "layout",
        [
            each_binding(group_norm),
            to_channels_last,
            each_binding(recognise_layer_norms),  # those over an image's channels, which are now its last axis
            each_binding(merge_reshapes),
            eliminate_common_subexprs,
            tidy,
            each_binding(as_attention),  # where transposes that have now cancelled hid one
        ],
    ),
    Stage("int8 epilogues", [keep_rounded_results_in_float], only_if=has_8_bit_tensors),
    Stage("merge", [carry_casts, merge_gemms, recognise_rotary_embeddings, recompute_norm_residuals]),
    Stage("tables", [halve_exact_tables], only_if=lambda mod: CAST in mod.attrs),
    Stage("packed storage", [each_binding(in_fewest_bits)], only_if=has_small_integers),
    # Up to here the module runs on any target, unless it has extra operators that only the fallback defines.
    Stage("offload", [choose_configs, compile_kernels, call_kernels], takes_compilation=True),
    Stage("share", [eliminate_common_subexprs, tidy]),  # such as the mask that each attention is given
    Stage("weights", [fold_weights]),
    Stage(
        "precision",
        [each_binding(decompose_attention), each_binding(to_supported_layouts), each_binding(widen_accumulators)],
        is_for_cpu=True,
    ),
    Stage(
        "fallback",
        [
            note_branches,
            split_row_writes,
            legalize_other_operators,
            note_fallback_gemms,
            lift_weights,
            lift_params,
            call_suppressions,
            fuse_and_schedule,
            own_new_state,
            stop_at_failures,
            count_emitted,
            check_plain_kernels,
            order_writes,
            schedule_the_rest,
            list_calls,
        ],
        takes_compilation=True,
    ),
    # The last passes of TVM's CUDA pipeline, but for RewriteDataflowReshape: the fallback has made reshapes views.
    Stage(
        "allocations",
        [
            relax.transform.ToNonDataflow(),
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            write_in_place,
            allocate_empty_constants,
        ],
    ),
    Stage("memory", [plan_memory, share_between_branches, list_memory], takes_compilation=True),
    Stage("wrappers", [note_reading_of_conditions, add_wrappers], takes_compilation=True),
    Stage("storages", [relax.transform.RewriteCUDAGraph(), relax.transform.LowerAllocTensor()]),
    Stage("loops", [repeat_steps], takes_compilation=True),
    Stage(
        "virtual machine",
        [
            relax.transform.KillAfterLastUse(),
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.ComputePrimValue(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
        ],
    ),
    Stage("link", [link], takes_compilation=True),
)
_NAMES = [stage.name for stage in STAGES]
_OFFLOAD = _NAMES.index("offload")
_STEPS = {
    "offload": "choosing configs",
    "fallback": "fusing the other operators",
    "memory": "planning memory",
    "link": "compiling fallback kernels and host code",
}


def run_stages(mod: tvm.IRModule, *names: str, compilation: Compilation | None = None) -> tvm.IRModule:
    """Run the named stages, in the list's order."""
    return _used_up_by(mod.clone(), *names, compilation=compilation)


def _used_up_by(mod: tvm.IRModule, *names: str, compilation: Compilation | None = None) -> tvm.IRModule:
    """Each module is emptied once the next is made. Callers still hold the first, and would keep its weights alive."""
    for stage in (STAGES[index] for index in sorted(map(_NAMES.index, names))):
        for each in stage.passes if stage.only_if(mod) else ():
            if isinstance(each, tvm.transform.Pass):
                result = tvm.transform.Sequential([each])(mod)  # which heeds the passes that a PassContext disables
            else:
                result = each(mod, compilation) if stage.takes_compilation else each(mod)
            if not result.same_as(mod):
                for name in mod.get_global_vars():
                    del mod[name]
            mod = result
            collect_if_grown()
    return mod


def prepare(mod: tvm.IRModule) -> tvm.IRModule:
    """The module in the form that workloads are matched in."""
    return run_stages(mod, *_NAMES[:_OFFLOAD])


def sites_to_emit(mod: tvm.IRModule, gpu: Gpu, profiles: Sequence[Mapping[str, int]] = ()) -> list[Site]:
    """What a library of this model would compute, without building a kernel."""
    mod, planned = sites_to_tune(prepare(mod), gpu, profiles)
    mod, by_callee = call_unbuilt_kernels(mod, planned)
    return emitted_sites(legalize_other_operators(_used_up_by(mod, "share")), gpu, planned, by_callee)


def lower(
    mod: tvm.IRModule, compilation: Compilation, after_stage: Callable[[str, tvm.IRModule], None] = lambda *_: None
) -> tvm.IRModule:
    """Run every stage, which uses `mod` up. `after_stage` sees the module after each one."""
    begin_step("simplifying the graph")
    for name in _NAMES[:_OFFLOAD]:
        mod = _used_up_by(mod, name)
        after_stage(name, mod)
    with compilation.target:
        for stage in (stage for stage in STAGES[_OFFLOAD:] if not stage.is_for_cpu):
            if stage.name in _STEPS:
                begin_step(_STEPS[stage.name])
            mod = _used_up_by(mod, stage.name, compilation=compilation)
            after_stage(stage.name, mod)
    return mod


def simplify(mod: tvm.IRModule) -> tvm.IRModule:
    """The stages up to "simplify", which use `mod` up. They may be run again."""
    return _used_up_by(mod, *_NAMES[: _NAMES.index("simplify") + 1])


def cast_to_float16(mod: tvm.IRModule, keep: Sequence[str] = ()) -> tvm.IRModule:
    """`--cast float16`, which uses `mod` up. It comes after "simplify", so that weights are rounded once."""
    layers = [layer.name for layer in layers_of(mod)]
    kept = with_nested_layers(mod, matching_layers(layers, keep))
    mod = widen_bfloat16(_used_up_by(mod, "dataflow", "packed", "int8"))
    names = weight_names(mod)  # constant folding loses them
    mod = narrow_gemms(_used_up_by(mod, "dataflow", "simplify"), names, kept)
    return mod.with_attr(KEPT, list(dict.fromkeys(layers[label] for label in sorted(kept)))) if kept else mod
