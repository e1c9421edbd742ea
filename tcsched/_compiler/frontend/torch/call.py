"""What a converter is given, and the table of converters.

A converter's parameters are those of the operator's schema. An argument that it does not name is therefore an error,
and is never dropped. Its result is cast to PyTorch's dtype, so work on halves may be left in float32.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from torch.utils import _pytree as pytree
from tvm import relax

from tcsched._compiler.frontend.ops.tensors import aligned, as_dtype, reshaped, scalar, wide_dtype
from tcsched._compiler.frontend.torch.extents import SymbolicSizes
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import array_in, as_constant, is_constant, is_tensor
from tcsched._tvm.aliases import Dim, Expr

Converter = Callable[..., Any]

CONVERTERS: dict[Any, Converter] = {}
CONVERTERS_BY_NAME: dict[str, Converter] = {}  # of other libraries' operators
# These say where a result lies, and in which dtype. The dtype is read from the result itself.
_OF_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format")


def converter_of(op: Any) -> Converter | None:
    return CONVERTERS.get(op) or CONVERTERS_BY_NAME.get(str(op))


def operators(names: str) -> list[Any]:
    """Overloads by name, such as `add.Tensor`, `relu` or `prims::sum`. Those that this PyTorch lacks are left out."""
    return [op for op in map(operator_named, names.split()) if op is not None]


def operator_named(name: str) -> Any:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)


def graph_modules(root: fx.GraphModule) -> list[fx.GraphModule]:
    """Itself, and the bodies of its branches and loops."""
    return [each for each in root.modules() if isinstance(each, fx.GraphModule)]


def all_nodes(root: fx.GraphModule) -> list[fx.Node]:
    return [node for module in graph_modules(root) for node in module.graph.nodes]


def written_nodes(module: fx.GraphModule) -> set[fx.Node | None]:
    """Those whose memory the graph may write, before it is decomposed."""
    written: set[fx.Node | None] = set()
    for node in module.graph.nodes:
        if _schema_of(node) and _schema_of(node).is_mutable:
            written.update(map(base_of, pytree.tree_leaves((node.args[0], node.kwargs))))
        for attribute in (each for each in node.all_input_nodes if each.op == "get_attr"):
            # The body of a `torch.no_grad()` or an autocast takes the last arguments of the node that runs it.
            if isinstance(body := operator.attrgetter(attribute.target)(module), fx.GraphModule):
                inner, params = written_nodes(body), body.graph.find_nodes(op="placeholder")
                pairs = zip(reversed(params), reversed(pytree.tree_leaves(node.args)), strict=False)
                written.update(base_of(argument) for param, argument in pairs if param in inner)
    return written


def base_of(value: Any) -> fx.Node | None:
    """The node whose memory a value may share."""
    while isinstance(value, fx.Node):
        results = _schema_of(value).returns if _schema_of(value) else ()
        if value.target is not operator.getitem and not any(result.alias_info for result in results):
            return value
        value = value.args[0]
    return None


def _schema_of(node: Any) -> Any:
    return node.target._schema if isinstance(getattr(node, "target", None), torch._ops.OpOverload) else None


def enter_in(table: dict[Any, Converter], names: str, *bound: Any) -> Callable[[Converter], Converter]:
    """A decorator that enters a function for these operators. `bound` become its first arguments."""

    def enter(function: Converter) -> Converter:
        table.update(dict.fromkeys(operators(names), functools.partial(function, *bound) if bound else function))
        return function

    return enter


converts = functools.partial(enter_in, CONVERTERS)  # A converter takes the `AtenCall`, then the operator's arguments.


def plain(value: Any) -> Any:
    """With lists in place of tuples and of the graph's immutable lists."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def by_schema(op: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every argument, with defaults filled in; by position, unless the schema has it by keyword only."""
    args, named = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            args.append(value)
        elif argument.name not in _OF_THE_RESULT:
            named[argument.name] = value
    return args, named


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_value(arg: Any) -> bool:
    """Whether an argument is a tensor, rather than a number, an extent or a list."""
    return isinstance(arg, relax.Expr) and is_tensor(arg)


def array_of(x: Expr) -> np.ndarray | None:
    return array_in(x) if is_constant(x) else None


@dataclass(frozen=True)
class AtenCall:
    extents: SymbolicSizes
    node: fx.Node

    @property
    def example(self) -> torch.Tensor:
        """What PyTorch says of the first result."""
        example = self.node.meta["val"]
        return example[0] if isinstance(example, list | tuple) else example

    @property
    def dtype(self) -> str:
        return dtype_name(self.example.dtype)

    @property
    def shape(self) -> list[Dim]:
        return self.extents.shape(self.example)

    def argument(self, position: int) -> Any:
        """What PyTorch says of an argument."""
        return fx.map_arg(self.node.args[position], lambda node: node.meta["val"])

    def is_used(self, result: int) -> bool:
        return any(user.target is not operator.getitem or user.args[1] == result for user in self.node.users)

    def tensor(self, value: Any, dtype: str | None = None) -> Expr:
        """A tensor, a number or an extent, as a tensor of this dtype or else the result's."""
        dtype = dtype or self.dtype
        if isinstance(value, int | float | complex):
            with np.errstate(all="ignore"):
                return as_constant(np.array(value).astype(dtype))
        if isinstance(value, relax.Call) and not isinstance(value.ty, tvm.ir.PrimType):
            value = emit(value)
        return as_dtype(value, dtype) if is_value(value) else scalar(value, dtype)

    def promoted(self, *values: Any, dtype: str | None = None) -> list[Expr]:
        """Operands of one dtype, which broadcast."""
        return aligned(*(self.tensor(value, dtype) for value in values))

    def opmath(self, *values: Any) -> list[Expr]:
        """Operands as PyTorch computes with them. Halves are widened, and a scalar is not rounded to a half first."""
        values = tuple(self.tensor(value) if is_value(value) and value.ty.ndim else value for value in values)
        return self.promoted(*values, dtype=wide_dtype(self.dtype))

    def with_an_axis(self, x: Expr) -> Expr:
        """To an operator along an axis, a tensor with none has one of length 1."""
        return x if x.ty.ndim else reshaped(x, [1])

    def without_added_axis(self, result: Expr) -> Expr:
        return result if self.example.ndim else reshaped(result, [])
