"""The tensors of a source model that is compiled with its weights apart."""

import itertools
import zlib
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
import tvm

from tcsched._compiler.graph.attributes import WEIGHTS_APART
from tcsched._compiler.graph.blocks import parts_of
from tcsched._compiler.graph.deferred import stored_weight
from tcsched._compiler.graph.exprs import is_float, is_known_dtype
from tcsched._runtime.model.manifest import StoredWeight
from tcsched._tvm.aliases import Expr

_MASKED = -1e4  # the least that models subtract from a score to mask it


class SourceWeights:
    """An importer says of each named tensor whether a checkpoint gives it, or it is compiled in."""

    def __init__(self, file_name: str = "") -> None:
        self._file_name = file_name
        self._entries: dict[str, StoredWeight] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def store(self, names: Sequence[str], array: np.ndarray, *, tied: bool = True) -> Expr:
        """The tensor that stands for it. Unless the names are tied, each is read only if those before it are absent."""
        self._entries[names[0]], self._arrays[names[0]] = _entry(names, array, tied), array
        return stored_weight(names[0], array.shape, array.dtype.name)

    def fix(self, names: Sequence[str], array: np.ndarray) -> None:
        """It is compiled in, so a checkpoint that has other values for it must be refused."""
        if is_known_dtype(array.dtype.name):
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self._entries[names[0]] = replace(_entry(names, array, True), crc32=zlib.crc32(content.data))

    def noted_in(self, mod: tvm.IRModule) -> tvm.IRModule:
        described = self._file_name, list(self._entries.values())
        return mod.with_attr(WEIGHTS_APART, msgspec.json.encode(described).decode())

    def take_checkpoint(self, needed: Sequence[StoredWeight]) -> dict[str, np.ndarray]:
        """The source model's own, with each tensor once. Nothing here keeps them in memory afterwards."""
        arrays, self._arrays = self._arrays, {}
        return {each.names[0 if each.tied else -1]: arrays[each.names[0]] for each in needed}


def _entry(names: Sequence[str], array: np.ndarray, tied: bool) -> StoredWeight:
    return StoredWeight(list(names), tied, array.dtype.name, array.shape)


def may_be_learned(array: np.ndarray) -> bool:
    """Whether it has the dtype of a weight, plain or quantized. Indices, shapes and flags have others."""
    dtype = array.dtype.name
    return bool(array.size) and is_known_dtype(dtype) and (is_float(dtype) or array.itemsize == 1) and dtype != "bool"


def is_symmetric_zero_point(array: np.ndarray) -> bool:
    """Compiled in, it spares each call a correction."""
    middle = {"int8": 0, "uint8": 128}.get(array.dtype.name)
    return middle is not None and array.ndim < 2 and bool((array == middle).all())


def is_mask(array: np.ndarray) -> bool:
    """Whether it is a matrix of zeros and ones, or of zeros and a large negative number, with both present."""
    if array.ndim < 2 or min(array.shape[-2:]) < 2:
        return False
    values: set[float] = set()
    # The first few values rule out nearly every weight.
    for part in itertools.chain([array.flat[:64]], parts_of(array)):
        values.update(np.unique(part.astype(np.float64)).tolist())
        if len(values) > 2:
            return False
    return len(values) == 2 and 0 in values and (max(values) == 1 or min(values) <= _MASKED)
