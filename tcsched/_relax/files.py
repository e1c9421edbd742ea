"""Writing a file whole or not at all, and reading and writing tensors by name."""

import contextlib
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tcsched._errors import Failed, Refused


@contextlib.contextmanager
def drafting(path: Path, *sources: object) -> Iterator[Path]:
    """A draft that takes `path`'s place if the block succeeds. `path` may not be one of the files being read."""
    if path.exists():
        if not path.is_file():
            raise Refused(f"cannot write {str(path)!r}: it is not a plain file.")
        files = [Path(source) for source in sources if isinstance(source, str | Path)]
        if any(file.exists() and path.samefile(file) for file in files):
            raise Refused(f"writing {str(path)!r} would overwrite an input. Choose another name.")
    place = path.resolve()
    try:
        folder = tempfile.TemporaryDirectory(prefix=".tcsched-", dir=place.parent)
    except OSError as error:
        raise Refused(f"cannot write {str(path)!r}: {error.strerror}.") from None
    with folder:
        draft = Path(folder.name) / f"draft{path.suffix}"
        try:
            yield draft
            draft.replace(place)
        except OSError as error:
            raise Failed(f"cannot write {str(path)!r}: {error.strerror or error}.") from None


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
