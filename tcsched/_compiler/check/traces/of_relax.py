"""A Relax module's layers in TVM on the CPU. They are its variables."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.check.layer_map import LayerMap, result_variables, with_outputs
from tcsched._compiler.check.references import Source, compiled_for_cpu, execute, failing_as_reference
from tcsched._compiler.check.runs import Calls
from tcsched._compiler.check.traces.base import Traced
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.exprs import GEMMS, dtype_of, is_float, op_name, rebuilt
from tcsched._compiler.graph.layers import bindings_of, label_of
from tcsched._compiler.graph.rewrite import Graph, rewrite_bindings
from tcsched._tvm.aliases import Expr, RuntimeModule

_MULTIPLYING = (*GEMMS, "nn.attention", "nn.attention_bias")


class RelaxTrace:
    def __init__(self, source: Source, calls: Calls) -> None:
        mod, self._calls = load_model(source.model, source.shapes), calls
        self._layers, main = LayerMap(mod), mod["main"]
        names = {
            binding.var: self._layers.names[label]
            for binding in bindings_of(main)
            if op_name(binding.value) in _MULTIPLYING and (label := label_of(binding.var)) is not None
        }
        # A parameter turns each layer's rounding on, so that one build serves a whole search.
        flags = {
            name: relax.Var(f"rounds_{at}", relax.TensorType((), "bool")) for at, name in enumerate(names.values())
        }
        self.multiplying = list(flags)
        function = relax.Function([*main.params, *flags.values()], main.body, main.ret_ty, main.is_pure, main.attrs)
        mod["main"] = function.without_attr("num_input")

        def rule(_: Graph, var: Expr, call: Expr) -> Expr | None:
            if var not in names:
                return None
            return rebuilt(call, [*(_rounded_if(flags[names[var]], arg) for arg in call.args[:3]), *call.args[3:]])

        self._mod = rewrite_bindings(mod, rule)
        self._built: tuple[list[int], RuntimeModule] | None = None  # the last one, after the layers that it gives

    def run(self, layers: Collection[str], rounded: Collection[str] = ()) -> Iterator[Traced]:
        known, outputs = self._layers, result_variables(self._mod)
        labels = [label for label in known.results if known.names[label] in layers]
        flags = [np.array(name in rounded) for name in self.multiplying]
        for inputs in self._calls.inputs:
            with failing_as_reference("tvm"):
                if self._built is None or self._built[0] != labels:
                    variables = [*map(known.results.__getitem__, labels), *outputs]
                    self._built = labels, compiled_for_cpu(with_outputs(self._mod, variables))
                arrays = execute(self._built[1], tvm.cpu(), [*inputs.values(), *flags])
            results = defaultdict(list)
            for label, array in zip(labels, arrays, strict=False):
                results[known.names[label]].append(array)
            yield Traced(arrays[len(labels) :], results)

    def run_given(self, results: Sequence[Mapping[str, np.ndarray]]) -> Iterator[Traced]:
        known, mod, main = self._layers, self._mod.clone(), self._mod["main"]
        names = {var: known.names[label] for label, var in known.results.items() if known.names[label] in results[0]}
        params, own = {var: relax.Var("given", var.ty) for var in names}, {}
        mod["main"] = relax.Function([*main.params, *params.values()], main.body, main.ret_ty, main.is_pure, main.attrs)

        def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
            if var in params:
                own[names[var]] = graph.emit(call)
            return params.get(var)

        mod, flags = rewrite_bindings(mod, rule), [np.array(False)] * len(self.multiplying)
        with failing_as_reference("tvm"):
            library = compiled_for_cpu(with_outputs(mod, [*own.values(), *result_variables(mod)]))
            for inputs, given in zip(self._calls.inputs, results, strict=True):
                arrays = execute(
                    library, tvm.cpu(), [*inputs.values(), *flags, *(given[each] for each in names.values())]
                )
                yield Traced(arrays[len(own) :], {name: [array] for name, array in zip(own, arrays, strict=False)})


def _rounded_if(flag: Expr, x: Expr) -> Expr:
    if not is_float(dtype_of(x)):
        return x
    return relax.op.where(flag, relax.op.astype(relax.op.astype(x, "float16"), dtype_of(x)), x)
