"""Reading and writing tensors by name, as .npz files."""

import lzma
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tcsched._base.errors import Refused
from tcsched._base.files import refuse_device

# zipfile raises RuntimeError for a password, and NotImplementedError, which is one, for a method such as Deflate64.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, ValueError, EOFError, OverflowError)
_UNPARSABLE = (SyntaxError, TypeError, tokenize.TokenError)  # an array's header is Python text


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    refuse_device(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            needed, memory = sum(member.file_size for member in members), _physical_memory()
            if needed > memory:
                raise Refused(f"{str(path)!r} unpacks to {needed:,} bytes; the limit is this machine's {memory:,}.")
            return {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    except OSError as error:
        raise Refused(f"cannot read the inputs {str(path)!r}: {error.strerror or error}.") from None
    except MemoryError:
        raise Refused(f"{str(path)!r} unpacks to more than the memory that this process may use.") from None
    except Refused:
        raise
    except (*_UNREADABLE, *_UNPARSABLE) as error:
        raise Refused(
            f"{str(path)!r} is not an .npz file of plain arrays ({error}). Write it with numpy.savez(file, NAME=array)."
        ) from None


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """NumPy allocates what the header claims before it reads, so the claim is checked first."""
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if not dtype.hasobject and (claimed := math.prod(shape) * dtype.itemsize) > member.file_size:
        raise ValueError(f"{member.filename!r} claims {claimed:,} bytes, and holds {member.file_size:,}")
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez` does, but for any names: it would take an output called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
