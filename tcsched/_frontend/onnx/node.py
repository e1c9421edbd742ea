"""What a converter is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tcsched._frontend.onnx.extents import as_array, as_tensor
from tcsched._frontend.signature import Signature

STOCK_CONVERTERS = onnx_frontend._get_convert_map()


@dataclass(frozen=True)
class Node:
    """One ONNX node with its inputs converted. An input is a Relax value, an array of run-time extents, or None."""

    op: str
    inputs: list[Any]
    attributes: dict[str, Any]
    output_count: int
    opset: int
    builder: relax.BlockBuilder
    signature: Signature

    def tensor(self, index: int) -> Any:
        """An input as a tensor, or None if it is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        return as_tensor(self.builder, value) if isinstance(value, np.ndarray) else value

    def integers(self, index: int) -> list[Any] | None:
        """An input's numbers and run-time extents, or None if it is left out or depends on the model's data."""
        array = as_array(self.inputs[index]) if index < len(self.inputs) else None
        return None if array is None else array.ravel().tolist()

    def emit(self, value: Any) -> Any:
        return self.builder.normalize(value)

    def as_op(self, op: str, inputs: list[Any], **attributes: Any) -> "Node":
        """This node as another operator, with its attributes and these others."""
        return replace(self, op=op, inputs=inputs, attributes={**self.attributes, **attributes})


Converter = Callable[[Node], Any]


def stock(node: Node) -> Any:
    """The node's result by TVM's own converter."""
    inputs = onnx_frontend.onnx_input(map(node.tensor, range(len(node.inputs))))
    attributes = {**node.attributes, "tvm_custom": {"name": node.op, "num_outputs": node.output_count}}
    result = STOCK_CONVERTERS[node.op].get_converter(node.opset)(node.builder, inputs, attributes, [{}, {}])
    return node.emit(result) if isinstance(result, relax.Expr) else result
