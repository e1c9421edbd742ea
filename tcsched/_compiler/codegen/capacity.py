"""Refusing a model that its GPU could not hold at any size of its inputs."""

import math

import tvm
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._base.sizes import bind
from tcsched._base.text import memory_text
from tcsched._compiler.graph.attributes import INPUT_NAMES
from tcsched._compiler.graph.exprs import dtype_of, is_tensor, shape_of
from tcsched._compiler.graph.layers import label_of, layers_of
from tcsched._compiler.graph.subgraphs import nested_bindings
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.gpus.memory import most_memory_bytes
from tcsched._runtime.model.manifest import Manifest, TensorInfo
from tcsched._runtime.model.usage import memory_of
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.sizes import from_tir

# Of a tensor that is fused away, too. It keeps offsets and sizes in bytes well within int64.
MOST_ELEMENTS = 2**48


class Capacity:
    """It is made from the module as it was imported, which still has each layer's tensors."""

    def __init__(self, mod: tvm.IRModule, gpu: Gpu) -> None:
        self._gpu = gpu
        lowest, main = AxisRanges.of(mod).lowest, mod["main"]

        def least_value(part: Dim) -> int:
            """Of an axis. One with no lower bound counts as 1, as does any part that is not integer arithmetic."""
            return lowest.get(part.name, 1) if isinstance(part, relax.Var) else 1

        def least_shape(var: Expr) -> tuple[int, ...]:
            return tuple(max(bind(from_tir(dim, least_value), {}), 0) for dim in shape_of(var) or ())

        def least_bytes(var: Expr) -> int:
            return math.prod(least_shape(var)) * tvm.DataType(dtype_of(var) or "int8").itemsize

        self._input_bytes = sum(map(least_bytes, main.params[: len(mod.attrs.get(INPUT_NAMES, main.params))]))
        variables = [*main.params, *(binding.var for binding in nested_bindings(mod, main.body))]
        largest = max(filter(is_tensor, variables), key=least_bytes, default=None)
        self._largest_note = "" if largest is None else _largest_tensor_note(mod, largest, least_shape(largest))
        if largest is not None and math.prod(least_shape(largest)) > MOST_ELEMENTS:
            raise Refused(f"a tensor may have at most {MOST_ELEMENTS:,} elements.{self._largest_note}")

    def require_room(self, manifest: Manifest) -> None:
        memory = memory_of(manifest, {axis: manifest.range_of(axis)[0] for axis in manifest.axes})
        memory["inputs"] = self._input_bytes
        if sum(memory.values()) > (most := most_memory_bytes(self._gpu)):
            when = " even at the smallest sizes of its axes" if manifest.axes else ""
            raise Refused(
                f"the model needs {memory_text(memory)}{when}, and {self._gpu} has at most {most / 1e9:.1f} GB."
                f"{self._largest_note}"
            )


def _largest_tensor_note(mod: tvm.IRModule, var: relax.Var, shape: tuple[int, ...]) -> str:
    layers, label = layers_of(mod), label_of(var)
    source = "an input" if any(map(var.same_as, mod["main"].params)) else f"the variable {var.name!r}"
    if label is not None and label < len(layers):
        source = f"the result of {layers[label].name!r}"
    return f" Its largest tensor is {source}, {TensorInfo('', dtype_of(var), shape).type}."
