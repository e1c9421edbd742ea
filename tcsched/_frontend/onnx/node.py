"""What a converter is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from tcsched._frontend.onnx.extents import Value, as_array, as_tensor
from tcsched._frontend.signature import Signature
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.onnx_converters import convert_node


@dataclass(frozen=True)
class Node:
    """One ONNX node with its inputs converted. An input is a Relax value, an array of run-time extents, or None."""

    op: str
    inputs: list[Value]
    attributes: dict[str, Any]
    output_count: int
    opset: int
    builder: relax.BlockBuilder
    signature: Signature

    def tensor(self, index: int) -> Expr:
        """An input as a tensor, or None if it is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        return as_tensor(self.builder, value) if isinstance(value, np.ndarray) else value

    def integers(self, index: int) -> list[Dim] | None:
        """An input's numbers and run-time extents, or None if it is left out or depends on the model's data."""
        array = as_array(self.inputs[index]) if index < len(self.inputs) else None
        return None if array is None else array.ravel().tolist()

    def emit(self, value: Expr) -> Expr:
        return self.builder.normalize(value)

    def as_op(self, op: str, inputs: list[Value], **attributes: Any) -> "Node":
        """This node as another operator, with its attributes and these others."""
        return replace(self, op=op, inputs=inputs, attributes={**self.attributes, **attributes})


Converter = Callable[[Node], Value | list[Value]]


def stock(node: Node) -> Expr:
    """The node's result by TVM's own converter."""
    inputs = map(node.tensor, range(len(node.inputs)))
    result = convert_node(node.builder, node.op, node.opset, inputs, node.attributes, node.output_count)
    return node.emit(result) if isinstance(result, relax.Expr) else result
