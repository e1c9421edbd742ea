"""The pass that takes weights that are stored apart out of `main`, which gets them as one more parameter, a tuple.

Each recipe becomes a function of the library, which runs once at loading. TVM's `LiftTransformParams` makes one for all
weights, which needs every source tensor and every result on the GPU at once, and lets libraries share nothing.
"""

import functools
import math
from dataclasses import replace

import msgspec
import tvm
import tvm_ffi
from tvm import relax

from tcsched._base.cache import digest
from tcsched._compiler.codegen.emitted import TRANSFORM_PREFIX
from tcsched._compiler.codegen.fallback import legalize_other_operators
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.attributes import FUNCTIONS_WITH_PARAMS, PARAMS_TYPE, TRANSFORM_PARAMS, WEIGHTS_APART
from tcsched._compiler.graph.deferred import STORED, is_deferred, operator_of
from tcsched._compiler.graph.exprs import dims_of, dtype_of
from tcsched._compiler.graph.subgraphs import subgraph_callee, subgraphs_of
from tcsched._compiler.transform.recipes import emit_recipe
from tcsched._runtime.model.manifest import StoredWeight, Transform
from tcsched._tvm.aliases import Expr


def lift_weights(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    if WEIGHTS_APART not in mod.attrs or compilation.manifest is None:
        return mod
    file, sources = msgspec.json.decode(str(mod.attrs[WEIGHTS_APART]), type=tuple[str, list[StoredWeight]])
    mod = _with_weights_passed_to_subgraphs(mod)
    main, lifted = _without_deferred_weights(mod["main"])
    transforms, read = _add_transforms(mod, [key.key for key in lifted])
    by_name = {each.names[0]: each for each in sources}
    compilation.manifest = replace(
        compilation.manifest,
        weights_file=file,
        weights=[by_name[name] for name in read],
        fixed_weights=[each for each in sources if each.crc32 is not None],
        transforms=transforms,
        weight_bytes=sum(math.prod(dims_of(var)) * tvm.DataType(dtype_of(var)).itemsize for var in lifted.values()),
    )
    mod = legalize_other_operators(mod)
    if lifted:
        mod["main"] = _with_weights_parameter(main, list(lifted.values()))
    return mod


def lift_params(mod: tvm.IRModule, _: Compilation) -> tvm.IRModule:
    """For `tvm.compile`, whose callers expect one `transform_params`. Every function takes its whole result."""
    if PARAMS_TYPE not in mod.attrs:
        return mod
    mod = mod.clone()
    functions = {str(name): _without_deferred_weights(mod[name]) for name in mod.attrs[FUNCTIONS_WITH_PARAMS]}
    weights = list(dict.fromkeys(key for _, lifted in functions.values() for key in lifted))
    mod[TRANSFORM_PARAMS] = _transform_params(mod.attrs[PARAMS_TYPE], [key.key for key in weights])
    mod = legalize_other_operators(mod)
    for name, (function, lifted) in functions.items():
        variables = [lifted[key] if key in lifted else relax.Var("unused", key.key.ty) for key in weights]
        mod[name] = _with_weights_parameter(function, variables)
    return mod


def _transform_params(kind: relax.TupleType, weights: list[Expr]) -> relax.Function:
    params, builder = relax.Var("params", kind), relax.BlockBuilder()
    with builder.function(TRANSFORM_PARAMS, [params]):
        sources = [builder.emit(params[place]) for place in range(len(kind.fields))]

        def source(stored: Expr) -> Expr:
            return sources[int(_name_of(stored))]

        with builder.dataflow():
            results = [
                source(each) if operator_of(each) == STORED else builder.emit_output(emit_recipe(builder, each, source))
                for each in weights
            ]
        builder.emit_func_output(relax.Tuple(results))
    return builder.get()[TRANSFORM_PARAMS]


def _with_weights_passed_to_subgraphs(mod: tvm.IRModule) -> tvm.IRModule:
    """A subgraph takes its deferred weights as its last parameters, so that only `main` has any."""
    mod = mod.clone()

    @functools.cache
    def lifted_from(name: Expr) -> list[Expr]:
        function, lifted = _without_deferred_weights(passing_weights(mod[name]))
        params = [*function.params, *lifted.values()]
        mod[name] = relax.Function(params, function.body, function.ret_ty, function.is_pure, function.attrs)
        return [key.key for key in lifted]

    def expanded(binding: relax.Binding) -> list[relax.Binding]:
        if subgraph_callee(mod, call := binding.value) is None:
            return [binding]
        weights = [relax.VarBinding(relax.Var("weight", each.ty), each) for each in lifted_from(call.op)]
        args = [*call.args, *(each.var for each in weights)]
        return [
            *weights,
            relax.VarBinding(binding.var, relax.Call(call.op, args, call.attrs, call.ty_args, ret_ty=call.ty)),
        ]

    def passing_weights(function: relax.Function) -> relax.Function:
        def with_weights(block: relax.BindingBlock) -> relax.BindingBlock:
            return type(block)([new for binding in block.bindings for new in expanded(binding)])

        return tvm_ffi.structural_map(function, (relax.BindingBlock, with_weights), order="post")

    if subgraphs_of(mod):
        mod["main"] = passing_weights(mod["main"])
    return mod


def _without_deferred_weights(main: relax.Function) -> tuple[relax.Function, dict[tvm_ffi.StructuralKey, Expr]]:
    """With the free variable that it now reads for each distinct one.

    No other binding changes, as it would in `tidy`, so the fallback fuses just as it does around constants.
    """
    lifted: dict[tvm_ffi.StructuralKey, Expr] = {}
    replaced: dict[Expr, Expr] = {}

    def without_bindings(block: relax.BindingBlock) -> relax.BindingBlock:
        for binding in (each for each in block.bindings if is_deferred(each.value)):
            key = tvm_ffi.StructuralKey(binding.value)
            replaced[binding.var] = lifted.setdefault(key, relax.Var("weight", binding.var.ty))
        return type(block)([each for each in block.bindings if each.var not in replaced])

    main = tvm_ffi.structural_map(main, (relax.BindingBlock, without_bindings), order="post")
    return tvm_ffi.structural_map(main, (relax.Var, lambda var: replaced.get(var, var))), lifted


def _with_weights_parameter(main: relax.Function, weights: list[Expr]) -> relax.Function:
    """They are bound outside the dataflow blocks, so that no output is a view of one, as none is of a constant."""
    packed, builder = relax.Var("weights", relax.TupleType([each.ty for each in weights])), relax.BlockBuilder()
    fields = [relax.VarBinding(var, builder.normalize(packed[index])) for index, var in enumerate(weights)]
    body = relax.SeqExpr([relax.BindingBlock(fields), *main.body.blocks], main.body.body)
    result = relax.Function([*main.params, packed], body, main.ret_ty, main.is_pure, main.attrs)
    # The virtual machine does not check the shapes of parameters past this number in every call.
    return result.with_attr("num_input", len(main.params))


def _add_transforms(mod: tvm.IRModule, weights: list[Expr]) -> tuple[list[Transform], list[str]]:
    """With the names of the source tensors that their inputs count. Layers of one shape share a function."""
    transforms: list[Transform] = []
    numbers: dict[str, int] = {}
    symbols: dict[str, str] = {}
    for weight in weights:
        if operator_of(weight) == STORED:
            symbol, names, identity = None, [_name_of(weight)], ""
        else:
            function, names = _as_function(weight)
            if (identity := digest(tvm.ir.save_json(function))[:16]) not in symbols:
                symbols[identity] = f"{TRANSFORM_PREFIX}{len(symbols)}"
                mod[symbols[identity]] = function.with_attr("global_symbol", symbols[identity])
            symbol = symbols[identity]
        transforms.append(Transform(symbol, [numbers.setdefault(name, len(numbers)) for name in names], identity))
    return transforms, list(numbers)


def _as_function(weight: Expr) -> tuple[relax.Function, list[str]]:
    """With the name of the stored weight that each parameter takes."""
    params: dict[str, Expr] = {}

    def parameter(stored: Expr) -> Expr:
        return params.setdefault(_name_of(stored), relax.Var(f"source{len(params)}", stored.ty))

    builder = relax.BlockBuilder()
    with builder.function("transform", private=True):
        with builder.dataflow():
            result = builder.emit_output(emit_recipe(builder, weight, parameter))
        builder.emit_func_output(result, list(params.values()))
    return builder.get()["transform"], list(params)


def _name_of(stored: Expr) -> str:
    return str(stored.args[0].value)
