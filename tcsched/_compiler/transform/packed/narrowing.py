"""What `--cast float16` needs to know of a packed weight."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from tcsched._compiler.graph.bit_fields import unpacked_array
from tcsched._compiler.graph.blocks import blocks_of
from tcsched._compiler.graph.deferred import DeferredArray
from tcsched._compiler.graph.exprs import is_constant
from tcsched._compiler.graph.packed import PackedWeight, in_float16, packed_weight, read_packed
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.packed.storage import zero_points_of
from tcsched._compiler.transform.recipes import as_recipe
from tcsched._tvm.aliases import Expr


def narrowed_packed(graph: Graph, operand: Expr) -> Expr | None:
    """A GEMM's operand in float16, if it is a packed weight or its transpose. It stays packed."""
    if (weight := read_packed(graph, operand)) is not None:
        return in_float16(_checked_at_loading(graph, weight)).as_call()
    weight = packed_weight(graph, operand)
    return None if weight is None else in_float16(_checked_at_loading(graph, weight)).transposed()


def _checked_at_loading(graph: Graph, weight: PackedWeight[Expr]) -> PackedWeight[Expr]:
    """If it is stored apart, the recipe of its scales refuses a checkpoint whose dequantized values overflow."""
    recipes = [as_recipe(graph, tensor) for tensor in weight.tensors]
    if any(each is None for each in recipes) or all(map(is_constant, recipes)):
        return weight
    apart = weight.with_tensors(recipes)
    magnitudes = DeferredArray.of(relax.op.abs(DeferredArray.of(apart.as_call()).recipe))
    largest = DeferredArray.of(relax.op.max(magnitudes.recipe, 1, keepdims=True))
    return replace(weight, scales=graph.emit(DeferredArray(apart.scales).if_fitting(largest).as_call()))


def extreme_values(graph: Graph, operand: Expr) -> np.ndarray | None:
    """Those of each block's least and greatest integer, if the operand is a packed weight whose tensors are known."""
    if (weight := read_packed(graph, operand) or packed_weight(graph, operand)) is None:
        return None
    arrays: list[Any] = list(map(graph.constant, weight.tensors))
    if any(array is None for array in arrays):
        return None
    rows = dict.fromkeys((part[0].start, part[0].stop) for part in blocks_of([weight.n, weight.packing.k]))
    parts = (weight.with_tensors([array[slice(*ends)] for array in arrays]) for ends in rows)
    return np.concatenate(list(map(_extremes, parts)), axis=1)


def _extremes(weight: PackedWeight[np.ndarray]) -> np.ndarray:
    packing = weight.packing
    integers = unpacked_array(weight.data, packing.bits, packing.k, packing.byte_dtype)
    starts = range(0, packing.k, packing.block)
    ends = np.stack([extreme.reduceat(integers, starts, axis=1) for extreme in (np.minimum, np.maximum)])
    with np.errstate(all="ignore"):
        values = (ends.astype(np.float32) - zero_points_of(weight).astype(np.float32)) * weight.scales
        return values if weight.offsets is None else values + weight.offsets
