"""What a compiled model says about itself. It is read from the file's bytes, with no driver and no code run."""

import dataclasses
import json
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

from tcsched._errors import Refused

FORMAT = 1
# The model has a function of this name, which returns the marker and then the manifest as one line of JSON.
FUNCTION = "tcsched_manifest"
_MARKER = "tcsched-model-manifest "
# Of a 64-bit ELF header: the magic, where the table of sections starts, its entries' size, and their count.
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: list[int | str | None] | None  # a string names a dynamic axis; None is left to TVM to check


@dataclass(frozen=True)
class Manifest:
    gpu: str
    arch: str
    machine: str  # the host's, as `uname -m` gives it
    inputs: list[Input]
    outputs: list[str]
    axes: dict[str, list[int | None]]  # the least and the greatest size of each dynamic axis
    versions: dict[str, str]

    def encoded(self) -> str:
        return _MARKER + json.dumps({"format": FORMAT, **dataclasses.asdict(self)}) + "\n"


def read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(_manifest_line(path))
        if (version := fields.pop("format")) > FORMAT:
            raise Refused(
                f"{str(path)!r} has format {version}, and this tcsched reads up to {FORMAT}. "
                "Upgrade tcsched, or compile the model again."
            )
        known = {field.name: fields[field.name] for field in dataclasses.fields(Manifest)}
        return Manifest(**{**known, "inputs": [Input(**each) for each in fields["inputs"]]})
    except OSError as error:
        raise Refused(f"cannot read the compiled model {str(path)!r}: {error.strerror}.") from None
    except Refused:
        raise
    except (ValueError, KeyError, TypeError, struct.error):
        raise Refused(f"{str(path)!r} is not a compiled model, or is damaged. `tcsched compile` makes one.") from None


def _manifest_line(path: Path) -> bytes:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if _is_cut_short(content):
            return b""
        content.seek(content.rfind(f"{_MARKER}{{".encode()))
        return content.readline()[len(_MARKER) :]


def _is_cut_short(content: mmap.mmap) -> bool:
    """Loading half a library would crash the process. The table of sections is the last thing in a whole one."""
    magic, start, entry_bytes, entries = _ELF_HEADER.unpack_from(content)
    return magic == b"\x7fELF" and start + entry_bytes * entries > len(content)
