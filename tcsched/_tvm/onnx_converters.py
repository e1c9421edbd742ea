"""TVM's ONNX converters, called one node at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tcsched._tvm.aliases import Expr

_CONVERTERS = onnx_frontend._get_convert_map()


def convert_node(
    builder: relax.BlockBuilder,
    op: str,
    opset: int,
    inputs: Iterable[Expr | None],
    attributes: Mapping[str, Any],
) -> Expr:
    no_parameters: list[dict[str, Expr]] = [{}, {}]  # the weights that are kept as inputs; ours are constants
    return _CONVERTERS[op].get_converter(opset)(builder, onnx_frontend.onnx_input(inputs), attributes, no_parameters)
