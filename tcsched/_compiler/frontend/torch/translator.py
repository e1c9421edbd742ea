"""Walking a decomposed program, node by node."""

import contextlib
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import tvm
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary
from tvm import relax

import tcsched._compiler.frontend.torch.converters  # noqa: F401 (fills CONVERTERS)
from tcsched._compiler.frontend.branch_relations import BranchRelations
from tcsched._compiler.frontend.ops.branches import Branch, join
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.conditions import as_condition
from tcsched._compiler.frontend.ops.tensors import as_dtype, scalar, with_shape
from tcsched._compiler.frontend.relations import Learned
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._compiler.frontend.torch import constants
from tcsched._compiler.frontend.torch.call import (
    AtenCall,
    all_nodes,
    by_schema,
    converter_of,
    dtype_name,
    is_value,
    operators,
    plain,
)
from tcsched._compiler.frontend.torch.extents import SYMBOLIC, DataDependent, SymbolicSizes
from tcsched._compiler.frontend.torch.failures import layer_name
from tcsched._compiler.frontend.torch.loops import LOOPS
from tcsched._compiler.frontend.torch.scalars import ON_NUMBERS, on_numbers
from tcsched._compiler.frontend.values import current_builder
from tcsched._compiler.graph.checks import failed_assertion
from tcsched._compiler.graph.exprs import analyzer_for, dims_of, is_static
from tcsched._compiler.graph.layers import begin_layer
from tcsched._compiler.graph.limits import MOST_COMPUTED_ELEMENTS
from tcsched._tvm.aliases import Dim

_ASSERTIONS = operators("_assert_async _assert_async.msg _assert_scalar")
# The value of a node that could not be imported, where not even its shape is known.
_UNKNOWN = object()


class _BodyFailed(Exception):
    """The nodes of a loop that cannot be imported are among the failures."""


class Translator:
    """A node's value is a Relax tensor, a PyTorch tensor if it depends on no input, a number, an extent or a list."""

    def __init__(self, extents: SymbolicSizes) -> None:
        self.failures: list[tuple[fx.Node, str]] = []
        self._extents = extents
        # By tensor: its name in the model, and its Relax constant. A step on the way to a weight must not be kept.
        self._names, self._constants = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._weight_elements = 0

    def add_weight(self, tensor: torch.Tensor, name: str) -> None:
        self._names[tensor] = name
        self._weight_elements += tensor.numel()

    def translate(self, module: fx.GraphModule, inputs: list[Any], wanted: Sequence[int] = ()) -> list[Any]:
        """Emit the graph into the current block, and give its outputs, or those wanted. Look at `failures` first."""
        outputs = module.graph.output_node().args[0]
        outputs = [outputs] if isinstance(outputs, fx.Node) else outputs  # as a loop's condition is given
        outputs = [outputs[index] for index in wanted] or outputs
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        nodes = _needed_nodes(module, [*outputs, *_assertions(module, is_branch=not wanted)])
        last_readers = {read: node for node in nodes for read in node.all_input_nodes if read not in outputs}
        for node in nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                begin_layer(current_builder(), layer_name(node), _inner_layers(node, values))
                try:
                    args, kwargs = plain(fx.map_arg((node.args, node.kwargs), values.__getitem__))
                    values[node] = self._value(node, args, kwargs)
                except CONVERSION_ERRORS as error:
                    self.failures.append((node, cause(error).rstrip(".")))
                    values[node] = pytree.tree_map(self._stand_in, node.meta.get("val"))
            for read in node.all_input_nodes:
                if last_readers.get(read) is node:
                    del values[read]
        return list(fx.map_arg(outputs, values.__getitem__))

    def as_relax(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.as_relax(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._constants:
            self._constants[value] = constants.as_relax(value, self._names.get(value))
        return self._constants[value]

    def _value(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        op, example = node.target, node.meta.get("val")
        if isinstance(example, int | float) or (isinstance(example, SYMBOLIC) and self._extents.knows(example)):
            return self._extents.value(example)
        if op is operator.getitem:
            if args[0][args[1]] is None:
                raise ValueError(f"result {args[1]} of {node.args[0].target} cannot be computed")
            return args[0][args[1]]
        if any(leaf is _UNKNOWN for leaf in pytree.tree_leaves((args, kwargs))):
            if isinstance(example, torch.Tensor | list | tuple) and not converter_of(op):
                raise ValueError(self._why_unsupported(node))
            return pytree.tree_map(self._stand_in, example)
        if op in _ASSERTIONS:
            return self._assert(node, *args)
        if op in ON_NUMBERS:
            return on_numbers(self._extents, node, args)
        if op is torch.ops.higher_order.cond:
            result = self._either_branch(node, *args)
        elif op in LOOPS:
            result = self._loop(node, args)
        elif all(map(self._is_empty, pytree.tree_leaves(example))):
            return pytree.tree_map(lambda each: torch.empty(self._extents.shape(each), dtype=each.dtype), example)
        elif constants.can_evaluate(op, (args, kwargs)) and self._is_small_enough(op, example):
            result = self._evaluated(node, args, kwargs)
        elif converter := converter_of(op):
            for tensor in pytree.tree_leaves(example):
                constants.require_dtype(getattr(tensor, "dtype", torch.int64))
            args, kwargs = by_schema(op, args, kwargs)
            kwargs = {name: self.as_relax(value) for name, value in kwargs.items()}
            result = converter(AtenCall(self._extents, node), *self.as_relax(args), **kwargs)
        else:
            raise ValueError(self._why_unsupported(node))
        if isinstance(example, list | tuple):
            return [self._checked(*pair) for pair in zip(result, example, strict=True)]
        return self._checked(result, example)

    def _assert(self, node: fx.Node, claim: Any, message: str = "") -> None:
        # PyTorch asserts of each length that depends on data that it is not negative.
        if tvm.ir.is_prim_expr(claim) and analyzer_for(claim).can_prove(claim):
            return
        tensor = AtenCall(self._extents, node).tensor(self.as_relax(claim), "bool")
        require(tensor, failed_assertion(message))

    def _shapes(self, example: Any) -> list[list[Dim] | None]:
        """Of each tensor among a node's results. One that depends on data is None."""
        tensors = (each for each in pytree.tree_leaves(example) if isinstance(each, torch.Tensor))
        return [self._extents.shape(each) if all(map(self._extents.knows, each.shape)) else None for each in tensors]

    def _is_empty(self, example: Any) -> bool:
        return any(shape is not None and is_static(shape) and 0 in shape for shape in self._shapes(example))

    def _is_small_enough(self, op: Any, example: Any) -> bool:
        """To be computed while importing. A larger result is left to the GPU, if there is a converter."""
        size = sum(math.prod(shape) for shape in self._shapes(example) if shape is not None and is_static(shape))
        if size <= (most := max(MOST_COMPUTED_ELEMENTS, self._weight_elements)):
            return True
        if not converter_of(op):
            raise ValueError(f"it is a constant of {size:,} elements, and the limit is {most:,}")
        return False

    def _evaluated(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = constants.evaluate(node, args, kwargs)
        weights = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor) and leaf in self._names]
        for tensor in pytree.tree_leaves(result) if weights else ():
            if isinstance(tensor, torch.Tensor):
                self._names[tensor] = self._names[max(weights, key=torch.Tensor.numel)]
        return result

    def _checked(self, value: Any, example: Any) -> Any:
        """A result in PyTorch's dtype, which must have PyTorch's shape."""
        if isinstance(value, int | float):
            self._extents.learn(example, value)
        if value is None or not isinstance(example, torch.Tensor):
            return value
        if isinstance(value, torch.Tensor):
            shape, value = list(value.shape), value.to(example.dtype)
        else:
            value = as_dtype(value, dtype_name(example.dtype))
            shape = dims_of(value)
        for size, extent in zip(example.shape, shape, strict=False):
            self._extents.learn(size, extent)
        wanted = self._extents.shape(example)
        relations = self._extents.relations
        if len(shape) != len(wanted) or any(map(relations.differ_as_traced, shape, wanted)):
            raise ValueError(f"its result has the shape {shape}, where PyTorch has {wanted}")
        # The nodes after it were traced for PyTorch's shape, which may take two lengths of data to be equal.
        unproved = [pair for pair in zip(shape, wanted, strict=True) if not relations.require_equal(*pair)]
        return with_shape(value, wanted) if unproved and is_value(value) else value

    def _stand_in(self, example: Any) -> Any:
        """In place of what could not be imported, so that the nodes after it are tried too."""
        if not isinstance(example, torch.Tensor):
            return _UNKNOWN
        try:
            constants.require_dtype(example.dtype)
            shape = [*map(as_index, self._extents.shape(example))]
        except ValueError:
            return _UNKNOWN
        return relax.Var("missing", relax.TensorType(shape, dtype_name(example.dtype)))

    def _why_unsupported(self, node: fx.Node) -> str:
        if constants.is_random(node.target):
            return "its result is random; if that is dropout, export model.eval()"
        if "fake_quant" in str(node.target):
            return "it only simulates quantization, for training; export what convert_pt2e makes of the model"
        has_dynamic_output = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
        if has_dynamic_output and None in self._shapes(node.meta.get("val")):
            return str(DataDependent())
        return "it is not supported, so export the model without it"

    def _either_branch(
        self, node: fx.Node, condition: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: list[Any]
    ) -> list[Any]:
        """Unless the condition is known now, the host chooses when the model runs."""
        if isinstance(condition, relax.Expr):
            condition = as_condition(condition)
        if not isinstance(condition, relax.Expr):
            return self.translate(then if condition else otherwise, operands)
        failures = len(self.failures)
        branches, results = zip(*(self._branch(module, operands) for module in (then, otherwise)), strict=True)
        if len(self.failures) > failures:
            return [None] * len(results[0])
        return join(layer_name(node), condition, branches, results)

    def _loop(self, node: fx.Node, args: list[Any]) -> list[Any]:
        outer, failures = self._extents, len(self.failures)

        def walk(module: fx.GraphModule, inputs: list[Any]) -> list[Any]:
            self._extents = outer.within(outer.relations)  # what it learns of its own sizes holds for this walk alone
            for placeholder, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
                if isinstance(value, int) or tvm.ir.is_prim_expr(value):
                    self._extents.learn(placeholder.meta.get("val"), value)
            results = self.translate(module, inputs)
            if len(self.failures) > failures:
                raise _BodyFailed
            return self.as_relax(results)

        try:
            *tensors, operands = args  # a weight stays PyTorch's, so that what is done to it is computed now
            return LOOPS[node.target](walk, layer_name(node), *self.as_relax(tensors), operands)
        except _BodyFailed:
            return list(map(self._stand_in, node.meta["val"]))
        finally:
            self._extents = outer

    def _branch(self, module: fx.GraphModule, operands: list[Any]) -> tuple[Branch, list[Any]]:
        outer, failures, relations = self._extents, len(self.failures), BranchRelations(self._extents.relations)

        def captured(value: Any) -> Any:
            if not isinstance(value, relax.Expr):
                return value
            return relations.restated(value) if tvm.ir.is_prim_expr(value) else branch.captured(value)

        def as_tensor(value: Any) -> Any:
            if isinstance(value, int) or tvm.ir.is_prim_expr(value):  # as `item()` gives a number
                return scalar(value, "int64")
            if not is_value(value := self.as_relax(value)) and len(self.failures) == failures:
                raise ValueError("a branch returns something other than tensors and integers")
            return value

        try:
            # Each walk that leaves its shapes stale has settled an axis or a slice, and those are finite.
            while True:
                branch, self._extents = Branch(relations), outer.within(relations)
                with contextlib.suppress(Learned), branch.resumed():
                    results = list(map(as_tensor, self.translate(module, list(map(captured, operands)))))
                if not relations.is_stale:
                    return branch, results
                del self.failures[failures:]
        finally:
            self._extents = outer


def _assertions(module: fx.GraphModule, is_branch: bool) -> list[fx.Node]:
    """But not those about the inputs' sizes alone, which become the model's conditions unless they are in a branch."""

    def depends_on_data(node: fx.Node) -> bool:
        claim = getattr(node.args[0], "meta", {}).get("val")
        return not isinstance(claim, SYMBOLIC) or has_free_unbacked_symbols(claim)

    return [node for node in module.graph.nodes if node.target in _ASSERTIONS and (is_branch or depends_on_data(node))]


def _inner_layers(node: fx.Node, values: Mapping[fx.Node, Any]) -> list[str]:
    """Of a branch or a loop."""
    bodies = (values[each] for each in node.all_input_nodes if isinstance(values.get(each), fx.GraphModule))
    return [layer_name(each) for body in bodies for each in all_nodes(body) if each.op == "call_function"]


def _needed_nodes(module: fx.GraphModule, outputs: Sequence[Any]) -> list[fx.Node]:
    """The nodes that the outputs depend on, in order."""
    needed = {output for output in outputs if isinstance(output, fx.Node)}
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in module.graph.nodes if node in needed]
