"""TVM's converters for PyTorch, with those replaced that lose a dtype or an argument.

TVM asks every GEMM for float32 and never casts back, so a `.half()` model fails at the next operator.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import relax

from tcsched._errors import Refused
from tcsched._frontend.signature import CONVERSION_ERRORS, cause
from tcsched._frontend.values import extent_tensor, has_shape
from tcsched._graph.exprs import cast, dims_of, dtype_of
from tcsched._relax.transform.attention import attention
from tcsched._tvm.aliases import Expr
from tcsched._tvm.torch_importer import StockImporter

aten = torch.ops.aten

# Decomposed, attention would widen its operands to float32, and the others would hide their shape from the patterns.
KEPT_WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.max_pool2d.default,
    aten.scaled_dot_product_attention.default,
    aten.silu.default,
)

_ARITHMETIC = {"add": relax.op.add, "sub": relax.op.subtract, "mul": relax.op.multiply, "div": relax.op.divide}
_COMPARISONS = {
    "eq": relax.op.equal,
    "ne": relax.op.not_equal,
    "lt": relax.op.less,
    "le": relax.op.less_equal,
    "gt": relax.op.greater,
    "ge": relax.op.greater_equal,
}
_ON_EXTENTS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
_HALVES = ("float16", "bfloat16")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Translator(StockImporter):
    def __init__(self) -> None:
        super().__init__()
        self._own: dict[Any, Callable[..., Any]] = {
            aten.addmm.default: self._addmm,
            aten.baddbmm.default: self._addmm,
            aten.convolution.default: self._any_convolution,
            aten.embedding.default: lambda table, indices, *_: relax.op.take(table, indices, 0, mode="wrap"),
            aten.linear.default: relax.op.linear,
            aten.sym_size.int: lambda tensor, axis: dims_of(tensor)[axis],
            torch.ops.higher_order.cond: self._either_branch,
            **dict.fromkeys((aten.bmm.default, aten.matmul.default, aten.mm.default), relax.op.matmul),
            **{function: function for function in _ON_EXTENTS},
        }
        self.convert_map["scaled_dot_product_attention.default"] = self._attention
        self._stock_slice = self.convert_map["slice.Tensor"]
        self.convert_map["slice.Tensor"] = self._slice_within_bounds
        for name, op in (*_ARITHMETIC.items(), *_COMPARISONS.items()):
            for overload in ("Tensor", "Scalar"):
                self.convert_map[f"{name}.{overload}"] = functools.partial(self._promoted, op)

    def supports(self, node: fx.Node) -> bool:
        if node.target in self._own:
            return True
        is_pytorchs = getattr(node.target, "namespace", "aten") == "aten"
        return is_pytorchs and node.target.__name__ in self.convert_map

    def translate(self, module: fx.GraphModule, placeholders: dict[str, Any]) -> list[Any]:
        """Emit the graph into the current block, and give its outputs."""
        for node in needed_nodes(module):
            if node.op == "placeholder":
                self.env[node] = placeholders[node.name]
            elif node.op == "get_attr":
                self.env[node] = getattr(module, node.target)
            elif node.op == "call_function":
                try:
                    self.env[node] = self._as_pytorch_types_it(self._convert(node), node.meta.get("val"))
                except Refused:
                    raise
                except CONVERSION_ERRORS as error:
                    raise Refused(f"cannot import node {node.name!r} ({node.target}): {cause(error)}") from error
        return list(self.retrieve_args(module.graph.output_node())[0])

    def _convert(self, node: fx.Node) -> Any:
        if node.target in self._own:
            return self._own[node.target](*self.retrieve_args(node), **self.retrieve_kwargs(node))
        if node.target is operator.getitem and node.args[1] != 0:
            # TVM would hand out the first result again.
            source = self.env[node.args[0]]
            if isinstance(source, relax.Expr) and dtype_of(source):
                raise ValueError(f"only the first result of {node.args[0].target} can be computed")
        return self.convert_map[node.target.__name__](node)

    def _as_pytorch_types_it(self, value: Any, example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return value
        value = self.block_builder.normalize(value)
        if has_shape(value):
            shape = dims_of(value)
            static = (
                pair for pair in zip(shape, example.shape, strict=False) if all(isinstance(one, int) for one in pair)
            )
            if len(shape) != example.ndim or any(ours != theirs for ours, theirs in static):
                raise ValueError(f"TVM's converter gives the shape {shape}, and PyTorch {list(example.shape)}")
        value = cast(value, dtype_name(example.dtype))
        return value if isinstance(value, relax.Var) else self.block_builder.emit(value)

    def _promoted(self, op: Callable[[Expr, Expr], Expr], node: fx.Node) -> Expr:
        """Arithmetic or a comparison by PyTorch's rules of promotion, with `alpha`."""
        examples = [_example(arg) for arg in node.args[:2]]
        is_arithmetic = op in _ARITHMETIC.values()
        dtype = dtype_name(node.meta["val"].dtype if is_arithmetic else torch.result_type(*examples))
        alpha = node.args[2] if len(node.args) > 2 else node.kwargs.get("alpha", 1)
        # PyTorch does half arithmetic in float32, so a number that a half cannot hold is not rounded first.
        if is_arithmetic and dtype in _HALVES and (alpha != 1 or not all(_fits(one, dtype) for one in examples)):
            dtype = "float32"
        left, right = (self._tensor(arg, dtype) for arg in self.retrieve_args(node)[:2])
        if dtype == "bool" and is_arithmetic:
            return relax.op.logical_or(left, right) if op is relax.op.add else relax.op.logical_and(left, right)
        return op(left, right if alpha == 1 else relax.op.multiply(right, relax.const(alpha, dtype)))

    def _tensor(self, value: Any, dtype: str) -> Expr:
        if isinstance(value, int | float):
            with np.errstate(over="ignore"):
                return relax.const(value, dtype)
        return cast(value, dtype) if dtype_of(value) else relax.op.reshape(extent_tensor(value, dtype), [])

    def _addmm(self, addend: Expr, left: Expr, right: Expr, *, beta: float = 1, alpha: float = 1) -> Expr:
        def times(value: Expr, factor: float) -> Expr:
            return value if factor == 1 else relax.op.multiply(value, relax.const(factor, dtype_of(left)))

        result = times(relax.op.matmul(left, right), alpha)
        return result if beta == 0 else relax.op.add(result, times(addend, beta))

    def _any_convolution(self, x: Expr, weight: Expr, bias: Expr | None, *window: Any) -> Expr:
        strides, padding, dilation, transposed, output_padding, groups = window
        rank = x.ty.ndim - 2
        options = {"strides": strides, "padding": padding, "dilation": dilation}
        if transposed:
            options["output_padding"] = output_padding
        options = {key: list(values) * (rank // len(values)) for key, values in options.items()}
        convolve = getattr(relax.op.nn, f"conv{rank}d" + ("_transpose" if transposed else ""))
        result = convolve(x, weight, groups=groups, **options)
        return result if bias is None else relax.op.add(result, relax.op.reshape(bias, [1, -1, *[1] * rank]))

    def _slice_within_bounds(self, node: fx.Node) -> Expr:
        """Where PyTorch has proved that `x[:n]` is n long, TVM's min(n, length) would match no other tensor's shape."""
        x, axis, start, end, step = list(node.args) + [None, 0, None, None, 1][len(node.args) :]
        if isinstance(end, fx.Node) and not isinstance(start, fx.Node) and (start or 0) >= 0 and step == 1:
            length = end.meta["val"] - (start or 0)
            if statically_known_true(node.meta["val"].shape[axis] == length):
                return relax.op.strided_slice(self.env[x], [axis], [start or 0], [self.env[end]], assume_inbound=True)
        return self._stock_slice(node)

    def _attention(self, node: fx.Node) -> Expr:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
        if given.get("dropout_p"):
            raise ValueError("it drops weights at random; export model.eval()")
        mask = given.get("attn_mask")
        return attention(
            self.block_builder,
            *(self.env[given[name]] for name in names[:3]),
            mask=None if mask is None or _is_all_true(mask) else self.env[mask],
            causal=given.get("is_causal", False),
            scale=given.get("scale"),
        )

    def _either_branch(self, condition: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Any) -> Any:
        """Both branches run, and `where` picks."""
        results = []
        for branch in (then, otherwise):
            names = (node.name for node in branch.graph.find_nodes(op="placeholder"))
            results.append(self.translate(branch, dict(zip(names, operands, strict=True))))
        condition = relax.op.reshape(self._tensor(condition, "bool"), [])
        return [relax.op.where(condition, *pair) for pair in zip(*results, strict=True)]


def needed_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes that the outputs depend on, in order. That leaves out assertions."""
    needed = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in module.graph.nodes if node in needed]


def _example(arg: Any) -> Any:
    value = arg.meta["val"] if isinstance(arg, fx.Node) else arg
    return 1 if isinstance(value, torch.SymInt) else value


def _fits(example: Any, dtype: str) -> bool:
    half = getattr(torch, dtype)
    if isinstance(example, torch.Tensor):
        return example.dtype == half
    return torch.tensor(float(example), dtype=torch.float64).to(half).item() == example


def _is_all_true(mask: fx.Node) -> bool:
    """Hugging Face models build a mask even where nothing is masked."""

    @functools.cache
    def evaluate(node: fx.Node) -> Any:
        if node.op != "call_function" or any(evaluate(source) is None for source in node.all_input_nodes):
            return None
        options = {key: value for key, value in node.kwargs.items() if key != "device"}
        return node.target(*fx.map_arg(node.args, evaluate), **fx.map_arg(options, evaluate))

    value = evaluate(mask)
    return value is not None and value.dtype == torch.bool and bool(value.all())
