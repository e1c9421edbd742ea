"""Atomic writes: a reader sees the old file or the whole new one, and a failed write leaves the old one."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tcsched._base.errors import Failed, Refused


@contextlib.contextmanager
def atomic_write(path: Path, *sources: object, make_folder: bool = False) -> Iterator[Path]:
    """A temporary file, with `path`'s suffix, that replaces `path` if the block succeeds.

    `path` may not be one of `sources`, the files being read. A symbolic link is followed, and a file that is replaced
    keeps its permissions.
    """
    try:
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        mode = _mode_of_existing(path, sources)
        target = path.resolve()
        folder = tempfile.TemporaryDirectory(prefix=".tcsched-", dir=target.parent)
    except OSError as error:
        raise Refused(f"cannot write {str(path)!r}: {error.strerror}.") from None
    with folder:
        temporary = Path(folder.name) / f"new{path.suffix}"
        try:
            yield temporary
            _flush_to_disk(temporary)
            if mode is not None:
                temporary.chmod(mode | temporary.stat().st_mode & 0o111)
            temporary.replace(target)
        except OSError as error:
            raise Failed(f"cannot write {str(path)!r}: {error.strerror or error}.") from None


def refuse_device(path: Path) -> None:
    """For readers that seek or read to the end, which a device may not have."""
    if Path(path).is_char_device() or Path(path).is_block_device():
        raise Refused(f"{str(path)!r} is a device. Name a plain file.")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _mode_of_existing(path: Path, sources: tuple[object, ...]) -> int | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a plain file"
        raise Refused(f"cannot write {str(path)!r}: it is {kind}. Name a file.")
    files = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    if any(file.exists() and path.samefile(file) for file in files):
        raise Refused(f"writing {str(path)!r} would overwrite an input. Choose another name.")
    return stat.S_IMODE(status.st_mode)


def _flush_to_disk(path: Path) -> None:
    """A power cut could leave the new name on an empty file, and some file systems report a full disk only here."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
