"""What a compiled model says about itself. It is read from the file's bytes, with no driver and no code run.

Format 2 added `output_types`, `calls`, `functions`, `weight_bytes` and `checksum`.
"""

import dataclasses
import json
import mmap
import re
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tcsched._errors import Refused

FORMAT = 2
# The model has a function of this name, which returns the marker and then the manifest as one line of JSON.
FUNCTION = "tcsched_manifest"
_MARKER = "tcsched-model-manifest "
_START = f'{_MARKER}{{"format"'.encode()  # no name inside the JSON can hold this, since its quotes would be escaped
# Of a 64-bit ELF header: the magic, where the table of sections starts, its entries' size, and their count.
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")
# The checksum covers the data that TVM packs into the library: weights, device code and this manifest. `strip` leaves
# that alone. It gives in hex the CRC-32, and how many bytes are covered before and after the checksum itself.
_CHECKSUM = re.compile(rb'"checksum": "(([0-9a-f]{8}) ([0-9a-f]{12}) ([0-9a-f]{12}))"')
_NO_CHECKSUM = f"{0:08x} {0:012x} {0:012x}"  # plain `tvm.compile` leaves it so


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. None stands for what the library does not say."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None  # a string is a dynamic axis, or for an output an expression of them
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # the least and greatest size of each

    @property
    def type(self) -> str:
        axes = ", ".join("?" if axis is None else str(axis) for axis in self.shape or ())
        return (self.dtype or "?") + ("" if self.shape is None else f"[{axes}]")

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True)
class Manifest:
    gpu: str
    arch: str
    machine: str  # the host's, as `uname -m` gives it
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]  # empty if the module did not name them
    axes: dict[str, list[int | None]]  # the least and the greatest size of each dynamic axis
    versions: dict[str, str]
    # What `main` calls, in order: a function, and the names of the model's layers that it computes.
    calls: list[tuple[str, list[str]]] = field(default_factory=list)
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)  # what an estimate of each one's time needs
    weight_bytes: int | None = None
    checksum: str = _NO_CHECKSUM

    @property
    def is_static(self) -> bool:
        return all(each.shape is not None and all(type(axis) is int for axis in each.shape) for each in self.inputs)

    def range_of(self, axis: str) -> tuple[int, int | None]:
        return _range(self.axes[axis])

    def encoded(self) -> str:
        fields = {
            **dataclasses.asdict(self),
            "inputs": [{"name": each.name, "dtype": each.dtype, "shape": each.shape} for each in self.inputs],
            "outputs": [each.name for each in self.outputs],
            "output_types": [{"dtype": each.dtype, "shape": each.shape} for each in self.outputs],
        }
        return _MARKER + json.dumps({"format": FORMAT, **fields}) + "\n"


def with_checksum(packed: bytes) -> bytes:
    """The data that TVM packs into a library, with its manifest's checksum filled in."""
    if not (match := _CHECKSUM.search(packed, packed.rfind(_START))):
        return packed
    before, after = memoryview(packed)[: match.start(1)], memoryview(packed)[match.end(1) :]
    checksum = f"{zlib.crc32(after, zlib.crc32(before)):08x} {len(before):012x} {len(after):012x}"
    return b"".join([before, checksum.encode(), after])


def read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(_manifest_line(path))
        if (version := fields["format"]) > FORMAT:
            raise Refused(
                f"{str(path)!r} has format {version}, and this tcsched reads up to {FORMAT}. "
                "Upgrade tcsched, or compile the model again."
            )
        return _decoded(_from_format_1(fields) if version == 1 else fields)
    except OSError as error:
        raise Refused(f"cannot read the compiled model {str(path)!r}: {error.strerror}.") from None
    except Refused:
        raise
    except (ValueError, KeyError, TypeError, struct.error):
        raise Refused(f"{str(path)!r} is not a compiled model, or is damaged. `tcsched compile` makes one.") from None


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    unknown_types = [{"dtype": None, "shape": None}] * len(fields["outputs"])
    added = {"calls": [], "functions": {}, "weight_bytes": None, "checksum": _NO_CHECKSUM}
    return {**fields, **added, "output_types": unknown_types}


def _decoded(fields: dict[str, Any]) -> Manifest:
    def tensor(name: str, dtype: str | None, shape: list[Any] | None) -> TensorInfo:
        named = (word for axis in shape or () if isinstance(axis, str) for word in (axis, *re.findall(r"\w+", axis)))
        ranges = {axis: _range(fields["axes"][axis]) for axis in named if axis in fields["axes"]}
        return TensorInfo(name, dtype, None if shape is None else tuple(shape), ranges)

    names = fields["outputs"]
    if len(set(names)) != len(names):
        names = [f"output_{index}" for index in range(len(names))]
    known = {each.name: fields[each.name] for each in dataclasses.fields(Manifest)}
    known["inputs"] = [tensor(**each) for each in fields["inputs"]]
    known["outputs"] = [tensor(name, **each) for name, each in zip(names, fields["output_types"], strict=True)]
    return Manifest(**known)


def _range(ends: list[int | None]) -> tuple[int, int | None]:
    return 1 if ends[0] is None else ends[0], ends[1]


def _manifest_line(path: Path) -> bytes:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if _is_cut_short(content):
            return b""
        content.seek(start := content.rfind(_START))
        line = content.readline()
        if (match := _CHECKSUM.search(line)) and not _matches(content, start, match):
            raise Refused(f"{str(path)!r} is damaged: its checksum does not match. Copy or compile it again.")
        return line[len(_MARKER) :]


def _matches(content: mmap.mmap, line_start: int, checksum: re.Match[bytes]) -> bool:
    crc, before, after = (int(checksum[group], 16) for group in (2, 3, 4))
    start, end = (line_start + offset for offset in checksum.span(1))
    with memoryview(content) as data:
        return crc == zlib.crc32(data[end : end + after], zlib.crc32(data[start - before : start]))


def _is_cut_short(content: mmap.mmap) -> bool:
    """Loading half a library would crash the process. The table of sections is the last thing in a whole one."""
    magic, start, entry_bytes, entries = _ELF_HEADER.unpack_from(content)
    return magic == b"\x7fELF" and start + entry_bytes * entries > len(content)
