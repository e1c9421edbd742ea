"""The safetensors format: a length, a JSON header that says where each tensor lies, and the tensors' bytes.

The safetensors package maps a whole file, which then counts as the process's memory and crashes it if the file is cut
short. It also copies every tensor to write it, and a pack cannot rely on it.
"""

import json
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tcsched._base.errors import Refused

_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 10**8  # the format's own limit
_METADATA = "__metadata__"
_OURS = {"format": "pt", "producer": "tcsched"}  # transformers reads only a file that names a framework it knows
_LIBRARIES = "libraries"
_BLOCK_BYTES = 2**24
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class Entry:
    dtype: str  # NumPy's name, or the format's own for a dtype that no model has
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


def item_bytes(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def read_entries(file: BinaryIO, path: Path) -> dict[str, Entry]:
    try:
        header, first = _header(file)
        entries = {name: _entry(fields, first) for name, fields in header.items() if name != _METADATA}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error):
        raise Refused(f"{str(path)!r} is not a safetensors file, or is damaged.") from None
    size = os.fstat(file.fileno()).st_size
    if (needed := max((entry.end for entry in entries.values()), default=0)) > size:
        raise Refused(f"{str(path)!r} is cut short: it has {size:,} of its {needed:,} bytes.")
    return entries


def libraries_of(path: Path) -> list[str] | None:
    """Those that tcsched wrote the file for, from its folder. None if another program wrote it, in any format."""
    if not path.is_file() or not path.stat().st_size:
        return []
    try:
        with path.open("rb") as file:
            metadata = _header(file)[0][_METADATA]
        return list(json.loads(metadata.get(_LIBRARIES, "[]"))) if _OURS.items() <= metadata.items() else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error):
        return None


def tensors_not_among(path: Path, arrays: Mapping[str, np.ndarray]) -> Iterator[str]:
    """The names of the file's tensors that `arrays` lacks, or has other values for."""
    with path.open("rb") as file:
        for name, entry in read_entries(file, path).items():
            file.seek(entry.start)
            if (
                (array := arrays.get(name)) is None
                or (array.dtype.name, array.shape) != (entry.dtype, entry.shape)
                or any(block != file.read(len(block)) for block in _blocks_of(array))
            ):
                yield name


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray], libraries: Sequence[str] = ()) -> None:
    # The widest come first, so that each tensor is aligned for readers that map the file.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {_METADATA: {**_OURS, _LIBRARIES: json.dumps(list(libraries))}}
    end = 0
    for name, array in ordered:
        start, end = end, end + array.nbytes
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for _, array in ordered:
            file.writelines(_blocks_of(array))


def _blocks_of(array: np.ndarray) -> Iterator[bytes]:
    rows = np.atleast_1d(array)
    step = max(_BLOCK_BYTES // max(rows[:1].nbytes, 1), 1)
    return (rows[start : start + step].tobytes() for start in range(0, len(rows), step))


def _header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """With the place in the file that the tensors' offsets count from."""
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    if length > _MOST_HEADER_BYTES:
        raise ValueError
    return json.loads(file.read(length)), _LENGTH.size + length


def _entry(fields: dict[str, Any], first: int) -> Entry:
    shape, (start, end) = tuple(fields["shape"]), fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError
    dtype = _DTYPES.get(fields["dtype"])
    if dtype and end - start != math.prod(shape) * item_bytes(dtype):
        raise ValueError
    return Entry(dtype or repr(fields["dtype"]), shape, first + start, first + end)
