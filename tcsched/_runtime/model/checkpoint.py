"""Reading a library's weights from a safetensors file, or from the shards that an index lists, a block at a time."""

import contextlib
import json
import os
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tcsched._base.errors import Refused
from tcsched._runtime.model.manifest import Manifest, StoredWeight, TensorInfo
from tcsched._runtime.model.safetensors import Entry, read_entries

_BLOCK_BYTES = 2**24
_WIDENINGS = {("float16", "float32"), ("bfloat16", "float32")}
_MOST_NAMED = 3


def _file_version(status: os.stat_result) -> tuple[int, ...]:
    """It changes when a file is replaced or written to."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class FileTensor:
    name: str
    entry: Entry
    path: Path
    file: BinaryIO
    version: tuple[int, ...]  # of the file, when it was opened

    @property
    def identity(self) -> Hashable:
        return self.version, self.entry

    def blocks(self) -> Iterator[bytes]:
        for start in range(self.entry.start, self.entry.end, _BLOCK_BYTES):
            try:
                block = os.pread(self.file.fileno(), min(_BLOCK_BYTES, self.entry.end - start), start)
            except OSError as error:
                raise _unreadable(self.path, error) from None
            now = os.fstat(self.file.fileno())
            # Renaming another file over it changes only its ctime, and leaves what is open whole.
            if _file_version(now)[:-1] != self.version[:-1]:
                raise Refused(f"{str(self.path)!r} was overwritten while it was being loaded. Load it again.")
            yield block

    def blocks_as(self, dtype: str) -> Iterator[np.ndarray]:
        """`dtype` is its own, or one that holds all its values."""
        for block in self.blocks():
            if dtype == self.entry.dtype:
                yield np.frombuffer(block, np.uint8)
            elif self.entry.dtype == "bfloat16":  # the upper half of a float32
                yield np.frombuffer(block, np.uint16).astype(np.uint32) << np.uint32(16)
            else:
                yield np.frombuffer(block, self.entry.dtype).astype(dtype)

    def crc32(self, dtype: str) -> int:
        crc = 0
        for block in self.blocks_as(dtype):
            crc = zlib.crc32(block.data, crc)
        return crc


def require_weights_if_apart(library: Path, manifest: Manifest, weights: Path | None) -> None:
    if manifest.weights_file is not None and weights is None:
        raise Refused(
            f"{str(library)!r} holds no weights. Name a checkpoint with --weights, or weights=. The one that it was "
            f"compiled with is {manifest.weights_file!r}."
        )
    if manifest.weights_file is None and weights is not None:
        raise Refused(f"{str(library)!r} has its weights compiled in, so it takes none. Compile it with --weights.")


@contextlib.contextmanager
def open_checkpoint(path: Path, manifest: Manifest) -> Iterator[list[FileTensor]]:
    """The tensor for each of the manifest's weights, once all of them are known to fit."""
    with contextlib.ExitStack() as files:
        tensors: dict[str, FileTensor] = {}
        for shard in checkpoint_files(path):
            try:
                if shard.exists() and not shard.is_file():
                    raise Refused(f"{str(shard)!r} is not a plain file. Name a safetensors file, or its shards' index.")
                file = files.enter_context(shard.open("rb"))
                version, entries = _file_version(os.fstat(file.fileno())), read_entries(file, shard)
            except OSError as error:
                raise _unreadable(shard, error) from None
            if repeated := sorted(entries.keys() & tensors.keys()):
                raise Refused(f"two shards of {str(path)!r} hold the weight {repeated[0]!r}.")
            tensors |= {name: FileTensor(name, entry, shard, file, version) for name, entry in entries.items()}
        _require_all(path, manifest.weights, tensors)
        for fixed in manifest.fixed_weights:
            _require_unchanged(fixed, [tensors[name] for name in fixed.names if name in tensors])
        yield [_chosen(each, [tensors[name] for name in each.names if name in tensors]) for each in manifest.weights]


def checkpoint_files(path: Path) -> list[Path]:
    """The file itself, or the shards that a Hugging Face index such as `model.safetensors.index.json` names."""
    if path.suffix != ".json" or not path.is_file():
        return [path]
    try:
        names = json.loads(path.read_bytes())["weight_map"].values()
        if any(Path(name).name != name or "\0" in name for name in names):
            raise ValueError
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Refused(f"{str(path)!r} is not an index of safetensors files that lie beside it.") from None
    return [path.with_name(name) for name in dict.fromkeys(names)]


def checkpoint_version(path: Path) -> Hashable:
    """It changes when any file of the checkpoint does."""
    try:
        return tuple(_file_version(shard.stat()) for shard in checkpoint_files(path))
    except OSError as error:
        raise _unreadable(Path(error.filename), error) from None


def _unreadable(path: Path, error: OSError) -> Refused:
    return Refused(f"cannot read the weights {str(path)!r}: {error.strerror}.")


def _require_all(path: Path, weights: list[StoredWeight], tensors: dict[str, FileTensor]) -> None:
    missing = [each.names[0] for each in weights if tensors.keys().isdisjoint(each.names)]
    if not missing:
        return
    named = ", ".join(map(repr, missing[:_MOST_NAMED]))
    more = f", and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
    similar = (name for name in tensors if name.endswith(f".{missing[0]}") or missing[0].endswith(f".{name}"))
    hint = next((f" It has {name!r}: is it a checkpoint of a wrapper, or of a part?" for name in similar), "")
    raise Refused(f"{str(path)!r} lacks the weight{'s' * (len(missing) > 1)} {named}{more}.{hint}")


def _chosen(wanted: StoredWeight, found: list[FileTensor]) -> FileTensor:
    first, *others = found if wanted.tied else found[:1]
    for tensor in (first, *others):
        if not _fits(tensor, wanted):
            advice = " Convert the checkpoint, or compile a model of its dtype." * (tensor.entry.shape == wanted.shape)
            raise Refused(f"{_mismatch(tensor, wanted)}.{advice}")
    for other in others:
        if other.entry.dtype != first.entry.dtype or any(map(bytes.__ne__, first.blocks(), other.blocks())):
            raise Refused(
                f"the weights {first.name!r} and {other.name!r} differ in {str(other.path)!r}, and the model was "
                "compiled with them tied."
            )
    return first


def _require_unchanged(fixed: StoredWeight, found: list[FileTensor]) -> None:
    for tensor in found:
        if not _fits(tensor, fixed):
            raise Refused(f"{_mismatch(tensor, fixed)}.")
        if tensor.crc32(fixed.dtype) != fixed.crc32:
            raise Refused(
                f"{tensor.name!r} has other values in {str(tensor.path)!r} than were compiled in. Masks, indices and "
                "scalars are part of a library's code, so compile the model that this checkpoint is of."
            )


def _fits(tensor: FileTensor, wanted: StoredWeight) -> bool:
    dtypes = tensor.entry.dtype, wanted.dtype
    return tensor.entry.shape == wanted.shape and (dtypes[0] == dtypes[1] or dtypes in _WIDENINGS)


def _mismatch(tensor: FileTensor, wanted: StoredWeight) -> str:
    found, needed = (TensorInfo("", each.dtype, each.shape).type for each in (tensor.entry, wanted))
    return f"the weight {tensor.name!r} is {found} in {str(tensor.path)!r}, and the model needs {needed}"
