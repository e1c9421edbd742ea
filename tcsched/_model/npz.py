"""Reading and writing tensors by name, as .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tcsched._errors import Refused


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise Refused(f"cannot read the inputs {str(path)!r}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise Refused(
            f"{str(path)!r} is not an .npz file of plain arrays ({error}). Write it with numpy.savez(file, NAME=array)."
        ) from None


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez` does, but for any names: it would take an output called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
