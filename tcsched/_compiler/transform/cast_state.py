"""With `--cast float16`, a cache that is only read as float16 is kept in float16.

Each row is then rounded once, as it is written, and no step converts the whole cache. So is a constant scale on the way
applied once, as exporters put one on an attention's keys. No result changes.
"""

import math

import tvm
from tvm import relax

from tcsched._compiler.graph.attributes import INPUT_NAMES
from tcsched._compiler.graph.exprs import cast, dtype_of, op_name, rebuilt, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph, tidy
from tcsched._compiler.graph.state import INITIAL_STATE, WRITE_ROWS, Changes
from tcsched._compiler.graph.views import VIEWS
from tcsched._tvm.aliases import Expr
from tcsched._tvm.relax_nodes import dataflow_block


def narrow_caches(mod: tvm.IRModule) -> tvm.IRModule:
    changes, main = Changes.of(mod), mod["main"]
    if not changes.state or not main.body.blocks:
        return mod
    first, *rest = main.body.blocks
    graph = Graph(first).as_given()
    result = graph.value(main.body.body)
    narrowed: dict[Expr, Expr] = {}
    scales: dict[Expr, float] = {}
    for at, new_value in zip(changes.updated, result.fields[-len(changes.updated) :], strict=True):
        param = main.params[at]
        is_zeros = at >= len(mod.attrs[INPUT_NAMES]) and changes.state[param.name] not in mod.attrs.get(
            INITIAL_STATE, {}
        )
        if (
            is_zeros
            and dtype_of(param) in ("float32", "bfloat16")
            and (found := _holders(graph, param, new_value, result))
        ):
            narrowed |= {var: type(var)(var.name, relax.TensorType(var.ty.shape, "float16")) for var in found[0]}
            scales |= dict.fromkeys(*found)
    if not narrowed:
        return mod
    builder = relax.BlockBuilder()
    new_result = builder.normalize(relax.Tuple([narrowed.get(each, each) for each in result.fields]))

    def emit(binding: relax.Binding) -> None:
        var, value = binding.var, binding.value
        if value.same_as(result):
            narrowed[var], value = type(var)(var.name, new_result.ty), new_result
        elif op_name(value) and value.args and value.args[0] in narrowed:
            x, others = narrowed[value.args[0]], list(value.args[1:])
            if op_name(value) == WRITE_ROWS:
                rows = cast(others[0], "float32")
                rows = rows if scales[var] == 1 else rows * relax.const(scales[var], "float32")
                others[0] = builder.emit(relax.op.astype(rows, "float16"), var.name)
            value = x if op_name(value) in ("astype", "multiply") else builder.normalize(rebuilt(value, [x, *others]))
        else:
            builder.emit_normalized(binding)
            return
        builder.emit_normalized(relax.VarBinding(narrowed.get(var, var), value))

    block = dataflow_block(builder, lambda: [*map(emit, first.bindings)])
    body = builder.normalize(relax.SeqExpr([block, *rest], narrowed.get(main.body.body, new_result)))
    mod["main"] = relax.Function(
        [narrowed.get(each, each) for each in main.params], body, None, main.is_pure, main.attrs
    )
    return tidy(mod)


def _holders(graph: Graph, param: Expr, new_value: Expr, result: Expr) -> tuple[list[Expr], float] | None:
    """The variables that hold a state's elements, if those leave only as float16, and the one scale that they get."""
    found, scales, read_with = [param], {param: 1.0}, set()
    for var in found:
        if sum(map(var.same_as, result.fields)) > var.same_as(new_value):
            return None
        for user in graph.users(var):
            value, scale = graph.given(user), scales[var]
            if value is None:
                return None
            if value.same_as(result):
                continue
            name = op_name(value)
            if not name or not value.args[0].same_as(var) or any(map(var.same_as, value.args[1:])):
                return None
            if name == "astype" and dtype_of(user) == "float16":
                read_with.add(scale)
                continue
            if (
                name == "multiply"
                and scale == 1
                and dtype_of(user) == "float32"
                and same_shape(shape_of(user), shape_of(var))
            ):
                scale = graph.scalar(value.args[1]) or 0
            elif (
                name not in VIEWS
                and (name, dtype_of(user)) != ("astype", "float32")
                and (name, scale) != (WRITE_ROWS, 1)
            ):
                return None
            if not 0 < scale < math.inf:  # the first zeros must stay as they are
                return None
            found.append(user)
            scales[user] = scale
    return (found, read_with.pop()) if len(read_with) == 1 and scales.get(new_value) == 1 else None
