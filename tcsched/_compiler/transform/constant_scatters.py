"""A scatter that overwrites at constant indices becomes a gather, so that nothing is sorted when the model runs.

Exporters write an assignment to a slice as such a scatter.
"""

import math
from typing import Any

import numpy as np
from tvm import relax

from tcsched._compiler.graph.exprs import as_constant, dims_of, is_static, op_name, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

_MOST_PLACES = 2**22  # The library stores five bytes for each.


def scatter_as_gather(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    if op_name(call) not in ("scatter_nd", "scatter_elements") or call.attrs.reduction != "update":
        return None
    (x, given, updates), along_one_axis = call.args, op_name(call) == "scatter_elements"
    if (indices := graph.constant(given)) is None or not indices.size or shape_of(x) is None:
        return None
    places: list[Any] = dims_of(x)[: None if along_one_axis else indices.shape[-1]]
    if not is_static(places) or not 0 < math.prod(places) <= _MOST_PLACES:
        return None
    rest = dims_of(x)[len(places) :]
    if along_one_axis:
        coordinates = list(np.indices(indices.shape))
        coordinates[call.attrs.axis] = indices
    else:
        coordinates = list(np.moveaxis(indices, -1, 0))
    last = _last_updates(np.stack([each.ravel().astype(np.int64) for each in coordinates], 1), places)
    rows = graph.emit(relax.op.reshape(updates, [coordinates[0].size, *rest]))
    gathered = graph.emit(relax.op.take(rows, as_constant(np.maximum(last, 0)), 0))
    return relax.op.where(as_constant((last >= 0).reshape(*places, *[1] * len(rest))), gathered, x)


def _last_updates(coordinates: np.ndarray, places: list[int]) -> np.ndarray:
    """The number of the last row of `coordinates` that names each place, or −1. A row out of range names none."""
    extents = np.array(places)
    numbers = np.flatnonzero(((coordinates >= -extents) & (coordinates < extents)).all(1))
    last = np.full(places, -1, np.int32)
    np.maximum.at(last, tuple(coordinates[numbers].T), numbers)
    return last
