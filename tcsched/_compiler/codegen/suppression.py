"""The pass that gives each non-maximum suppression its kernel, which is fused with nothing."""

import tvm
from tvm import relax, tirx

from tcsched._base.cache import digest
from tcsched._compiler.codegen.host import HostFunction
from tcsched._compiler.codegen.manifest import fallback_entry, tensor_bytes
from tcsched._compiler.compilation import Compilation, EmittedCall
from tcsched._compiler.fallback.cuda.suppression import INPUTS, MOST_BLOCKS, OUTPUTS, SCALARS, suppression_program
from tcsched._compiler.fallback.kernels import Fusion
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.graph.exprs import dims_of, op_name, simplified
from tcsched._compiler.graph.extra_operators import NON_MAX_SUPPRESSION
from tcsched._compiler.graph.layers import label_of
from tcsched._compiler.graph.rewrite import Graph, expressions_in, rewrite
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._kernels.toolchain.dependent_launch import with_programmatic_launches
from tcsched._tvm.aliases import Expr

_SCHEDULE = "suppression"


def call_suppressions(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    if NON_MAX_SUPPRESSION not in map(op_name, expressions_in(mod)):
        return mod
    program, ranges = with_programmatic_launches(suppression_program(), compilation.gpu), AxisRanges.of(mod)
    kernel = program.launches[0].name
    compilation.fusions[kernel] = Fusion(kernel, _SCHEDULE, program, {}, {}, {}, [])

    def launched(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if op_name(value) != NON_MAX_SUPPRESSION:
            return None
        *inputs, has_score_threshold = value.args
        (images, classes, boxes), (selected, counts) = dims_of(inputs[1]), var.ty.fields
        blocks = simplified(tirx.min(tirx.IntImm("int64", MOST_BLOCKS), images * classes))
        types = [selected, counts, relax.TensorType([blocks, boxes], "uint64")]
        outputs = [relax.Var("result", each) for each in types]
        name = f"launch_{kernel}_{digest([str(dims_of(each)) for each in (*inputs, *outputs)])[:6]}"
        host = HostFunction(
            compilation.gpu,
            dict(zip(INPUTS, inputs, strict=True)),
            {each: f"the number of {each}" for each in SCALARS},
            dict(zip(OUTPUTS, outputs, strict=True)),
        )
        compilation.host_functions[name] = host.launching(name, [program])
        sizes = map(relax.prim_value, (images, classes, boxes, dims_of(outputs[0])[1]))
        call = relax.call_dps_packed(callee := relax.ExternFunc(name), [*inputs, *sizes, has_score_threshold], types)
        moved = sum(map(ranges.nominal, tensor_bytes(call)[:-1]))
        launch = FallbackLaunch(kernel, _SCHEDULE, (NON_MAX_SUPPRESSION,), (var.name,), moved, 0)
        entry = fallback_entry(name, call, [launch], compilation.axes, ranges)
        compilation.calls[callee] = EmittedCall(entry, {label_of(var)}, fallbacks=[launch])
        results = graph.emit(call)
        return relax.Tuple([graph.emit(results[0]), graph.emit(results[1])])

    return rewrite(mod, launched)
