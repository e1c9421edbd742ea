"""Relax modules: their shapes are settled and their variables renamed as any other model's are."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._base.text import read_text
from tcsched._compiler.frontend.shapes import Dynamic, Shape, resolve_shapes, shape_text
from tcsched._compiler.frontend.signature import Signature, default_output_names, refusing
from tcsched._compiler.frontend.values import has_shape
from tcsched._compiler.graph.attributes import INPUT_NAMES, LOWER_BOUNDS, OUTPUT_NAMES, UPPER_BOUNDS, shown_axis
from tcsched._compiler.graph.exprs import dims_of, dtype_of, named, simplified
from tcsched._compiler.graph.layers import LAYERS, label_layers, label_of, name_for
from tcsched._compiler.graph.rewrite import public_functions
from tcsched._compiler.graph.shape_checks import keep_shape_checks
from tcsched._tvm.aliases import Dim, Expr, PrimExpr

_MOST_JSON_BYTES = 2**31


def import_module(mod: tvm.IRModule, shapes: Any) -> tvm.IRModule:
    if reason := why_not_a_model(mod):
        raise Refused(f"{reason} Build it with tvm.compile(mod, target, relax_pipeline=tcsched.pipeline()).")
    entry_name = _entry_name(mod)
    if LAYERS not in mod.attrs:
        mod = label_layers(mod, entry_name, by_variable=True)
    entry = _with_weights_bound(mod[entry_name])
    attrs = dict(mod.attrs.items()) if mod.attrs else {}
    names = [str(name) for name in attrs.get(INPUT_NAMES, [param.name for param in entry.params])]
    if len(set(names)) != len(entry.params):
        raise Refused(f"the inputs of {entry_name!r} need one name each, not {', '.join(map(repr, names))}.")
    params = dict(zip(names, entry.params, strict=True))
    declared = {name: _declared_shape(param, entry) for name, param in params.items()}
    resolved = resolve_shapes(declared, shapes, keep_dynamic=True)

    signature = Signature()
    given = ", ".join(f"{name}={shape_text(shape)}" for name, shape in resolved.items())
    with refusing(f"the model does not take the shapes {given}"):
        main = _with_inputs(entry, params, resolved, signature)
    result = mod.clone()
    del result[entry_name]
    result["main"] = main.with_attr("global_symbol", "main")
    count = len(main.ret_ty.fields) if isinstance(main.ret_ty, relax.TupleType) else 1
    outputs = attrs.get(OUTPUT_NAMES) or default_output_names(count)
    return signature.record(relax.transform.ConvertToDataflow(min_size=1)(keep_shape_checks(result)), outputs)


def read_module(path: Path) -> tvm.IRModule:
    """From a file that holds the result of `tvm.ir.save_json`."""
    with refusing(f"cannot read {str(path)!r} as this TVM's JSON"):
        mod = tvm.ir.load_json(read_text(path, max_bytes=_MOST_JSON_BYTES))
    if not isinstance(mod, tvm.IRModule):
        raise Refused(f"{str(path)!r} holds a {type(mod).__name__}, not an IRModule.")
    return mod


def why_not_a_model(mod: tvm.IRModule) -> str | None:
    """A model is one function of tensors. Any other module is built by `tvm.compile`, with its own signatures."""
    functions = public_functions(mod)
    if "main" not in functions and len(functions) != 1:
        found = ", ".join(map(repr, functions)) or "none"
        return f"the module needs a Relax function named 'main', or just one public one; it has {found}."
    for param in mod[_entry_name(mod)].params:
        if not isinstance(param.ty, relax.TensorType) or param.ty.dtype is None:
            return f"input {param.name!r} is not a tensor of a known dtype, and only those can be compiled."
    return None


def _entry_name(mod: tvm.IRModule) -> str:
    names = list(public_functions(mod))
    return "main" if "main" in names else names[0]


def _with_weights_bound(function: relax.Function) -> relax.Function:
    """TVM's importers can keep weights as the last parameters, with their values in an attribute."""
    if "params" not in function.attrs:
        return function
    weights = function.attrs["params"]
    params = list(function.params)[len(function.params) - len(weights) :]
    values = {
        param: named(relax.const(_on_host(weight)), param.name) for param, weight in zip(params, weights, strict=True)
    }
    return function.without_attr("params").without_attr("num_input").bind_params(values)


def _on_host(weight: Any) -> tvm.runtime.Tensor:
    is_there = isinstance(weight, tvm.runtime.Tensor) and weight.device == tvm.cpu() and weight.is_contiguous()
    return weight if is_there else tvm.runtime.tensor(weight.numpy())


def _declared_shape(param: relax.Var, function: relax.Function) -> Shape | None:
    if not has_shape(param):
        return None if param.ty.ndim < 0 else (Dynamic(),) * param.ty.ndim
    lows, highs = (function.attrs.get(key, {}) for key in (LOWER_BOUNDS, UPPER_BOUNDS))

    def axis(extent: PrimExpr) -> Dynamic:
        if not tvm.ir.is_prim_var(extent):
            return Dynamic(str(extent))
        low, high = (int(bounds[extent.name]) if extent.name in bounds else None for bounds in (lows, highs))
        return Dynamic(shown_axis(extent.name), low or None, high)

    return tuple(extent if isinstance(extent, int) else axis(extent) for extent in dims_of(param))


def _with_inputs(
    function: relax.Function, params: Mapping[str, relax.Var], shapes: Mapping[str, Shape], signature: Signature
) -> relax.Function:
    extents = {
        extent: signature.extent(axis)
        for name, param in params.items()
        if has_shape(param)
        for extent, axis in zip(dims_of(param), shapes[name], strict=True)
        if tvm.ir.is_prim_var(extent)
    }
    function = function.bind_symbolic_vars(extents) if extents else function
    inputs = {}
    for name, param in zip(params, function.params, strict=True):
        shape = _bound_shape(name, param, shapes[name]) if has_shape(param) else map(signature.extent, shapes[name])
        inputs[param] = signature.add_input(name, list(shape), dtype_of(param))
    body = _Renamer(inputs).rename(function.body)
    return relax.Function(list(inputs.values()), body, None, function.is_pure, function.attrs)


def _bound_shape(name: str, param: relax.Var, wanted: Shape) -> Sequence[Dim]:
    """An axis such as 2 × n follows from the others, so a number given for it must agree."""
    shape = [simplified(extent) for extent in dims_of(param)]
    for index, (extent, axis) in enumerate(zip(shape, wanted, strict=True)):
        if isinstance(axis, int) and not (isinstance(extent, int) and extent == axis):
            raise Refused(f"axis {index} of {name!r} follows from the other axes, and is {extent}, not {axis}.")
    return shape


@relax.expr_functor.mutator
class _Renamer(relax.PyExprMutator):
    """Gives every variable a plain name, since fused operators pass those on to generated code."""

    def __init__(self, inputs: Mapping[relax.Var, relax.Var]) -> None:
        super().__init__()
        self._inputs = inputs
        self._numbers = itertools.count()

    def rename(self, body: Expr) -> Expr:
        for old, new in self._inputs.items():
            self.set_var_remap(old, new)
        self.builder_.begin_scope(list(self._inputs.values()))
        body = self.visit_expr(body)
        self.builder_.end_scope()
        return body

    def visit_var_def_(self, var: relax.Var) -> relax.Var:
        return var if tvm.ir.is_prim_var(var) else relax.Var(self._plain_name(var, "gv"), var.ty)

    def visit_dataflow_var_def_(self, var: relax.DataflowVar) -> relax.Var:
        return relax.DataflowVar(self._plain_name(var, "lv"), var.ty)

    def _plain_name(self, var: relax.Var, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}" if (label := label_of(var)) is None else name_for(label)
