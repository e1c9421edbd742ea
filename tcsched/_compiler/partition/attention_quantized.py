"""The attentions that a model's quantization keeps from fusing, so that the report can give the remedy."""

from collections.abc import Callable, Iterable, Iterator

from tcsched._base.errors import Refused
from tcsched._compiler.graph.exprs import RESHAPES, dims_of, dtype_of, is_static, op_name, shape_of, size_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._tvm.aliases import Expr
from tcsched._workloads.attention.workload import Attention

QUANTIZED = (
    "the model quantizes its matmuls, scores or probabilities, and the fused kernel takes only float16. "
    "Quantize only the operands of matmuls that have weights, as tutorials/calibrate_int8.py does, "
    "and compile with --cast float16."
)
_QUANTIZING = ("round", "quantize", "dequantize")
_ELEMENTWISE = ("astype", "add", "subtract", "multiply", "divide", "clip", "maximum", "minimum", "where", "tanh")
_BETWEEN = (*_QUANTIZING, *_ELEMENTWISE, *RESHAPES)
_LONGEST_PATH = 64  # onnxruntime may round after each operator, and each rounding is six


def quantized_attentions(graph: Graph, ranges: AxisRanges) -> Iterator[tuple[Expr, Match[Attention]]]:
    """The variable of each one's first matmul, and the float16 attention of the same sizes, which has no inputs."""
    for softmax in (binding.var for binding in graph.bindings if op_name(binding.value) == "nn.softmax"):
        before = _path_to_matmul(graph, softmax, lambda var: graph.arguments(graph.given(var)))
        after = _path_to_matmul(graph, softmax, graph.users)
        if not before or not after:
            continue
        first, second = graph.value(before[-1]), graph.value(after[-1])
        is_rounded = any(op_name(graph.given(var)) in _QUANTIZING for var in (*before, *after))
        is_quantized = is_rounded or any(dtype_of(matmul.args[0]) == "int8" for matmul in (first, second))
        if is_quantized and (match := _in_float16(first, second, after[-1], ranges)):
            yield before[-1], match


def _path_to_matmul(graph: Graph, start: Expr, neighbours: Callable[[Expr], Iterable[Expr]]) -> list[Expr]:
    """The shortest one through elementwise operators, which ends in the matmul's variable."""
    paths, seen = [[start]], {start}
    for path in paths:
        for var in neighbours(path[-1]):
            name = "" if var in seen else op_name(graph.given(var))
            seen.add(var)
            if name == "matmul":
                return [*path, var]
            if name in _BETWEEN and len(path) < _LONGEST_PATH:
                paths.append([*path, var])
    return []


def _in_float16(first: Expr, second: Expr, result: Expr, ranges: AxisRanges) -> Match[Attention] | None:
    """None unless both matmuls are of activations with heads, as a classifier's or a router's are not."""
    if any(len(shape_of(each) or ()) < 3 for each in (first, *first.args, *second.args)):
        return None
    (*leading, seq_q, seq_kv), widths = dims_of(first), (dims_of(first.args[0])[-1], dims_of(second.args[1])[-1])
    batch, heads = (size_of(leading[:-1]), leading[-1]) if is_static(leading[-1:]) else (size_of(leading), 1)
    sizes = {"b": batch, "seq_q": seq_q, "seq_kv": seq_kv}
    dynamic = {key: size for key, size in sizes.items() if not isinstance(size, int)}
    if not is_static(widths):
        return None
    try:
        sizes |= {key: ranges.least(size) for key, size in dynamic.items()}
        workload = Attention(**sizes, heads=heads, head_dim=widths[0], value_dim=widths[1], dynamic=tuple(dynamic))
    except Refused:
        return None
    return Match(workload, (), dynamic, result)
