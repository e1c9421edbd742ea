"""TVM's ONNX converters, called one node at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tcsched._tvm.aliases import Expr

_CONVERTERS = onnx_frontend._get_convert_map()
STOCK_OPERATORS = frozenset(_CONVERTERS)


def convert_node(
    builder: relax.BlockBuilder,
    op: str,
    opset: int,
    inputs: Iterable[Expr | None],
    attributes: Mapping[str, Any],
    output_count: int,
) -> Expr | list[Expr]:
    attributes = {**attributes, "tvm_custom": {"name": op, "num_outputs": output_count}}
    no_parameters: list[dict[str, Expr]] = [{}, {}]  # the weights that are kept as inputs; ours are constants
    return _CONVERTERS[op].get_converter(opset)(builder, onnx_frontend.onnx_input(inputs), attributes, no_parameters)
