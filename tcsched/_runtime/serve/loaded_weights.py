"""A checkpoint's weights on a GPU, in the layouts that a library's kernels read. Libraries share those that agree."""

import traceback
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, Refused, first_line
from tcsched._base.locks import ForkSafeLock
from tcsched._runtime.gpu import open_device
from tcsched._runtime.model.checkpoint import FileTensor, open_checkpoint
from tcsched._runtime.model.manifest import FUNCTION, Manifest, Transform
from tcsched._tvm.faults import clear_last_error
from tcsched._tvm.runtime import cuda_device
from tcsched._tvm.tensors import empty


@dataclass(frozen=True)
class LoadedWeight:
    """Each library that reads it holds it, so its memory is freed with the last of them."""

    tensor: Any


_LOADED: weakref.WeakValueDictionary[Hashable, LoadedWeight] = weakref.WeakValueDictionary()
_LOCK = ForkSafeLock()


def load_weights(path: Path, manifest: Manifest, machine: Any, ordinal: int) -> list[LoadedWeight]:
    """The result of each transform. Only one transform's source tensors are on the GPU at a time."""
    loaded = []
    with open_checkpoint(path, manifest) as found, _LOCK:
        try:
            for transform in manifest.transforms:
                sources = [(found[index], manifest.weights[index].dtype) for index in transform.inputs]
                key = ordinal, transform.digest, *((source.identity, dtype) for source, dtype in sources)
                loaded.append(_LOADED.get(key) or _transformed(transform, sources, manifest, machine, ordinal))
                _LOADED[key] = loaded[-1]
            # Another library may read them as soon as the lock is free, on any stream.
            open_device(ordinal).synchronize(0)
        except BaseException as error:
            # A caller who keeps the error must not keep tensors on the GPU with it.
            loaded.clear()
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            machine[FUNCTION]()  # the machine keeps its last result
    return loaded


def _transformed(
    transform: Transform, sources: Sequence[tuple[FileTensor, str]], manifest: Manifest, machine: Any, ordinal: int
) -> LoadedWeight:
    try:
        tensors = [_uploaded(source, dtype, ordinal) for source, dtype in sources]
        return LoadedWeight(machine[transform.function](*tensors) if transform.function else tensors[0])
    except Refused:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        clear_last_error()
        cause = next((each for each in manifest.errors if each in str(error)), None)
        names = ", ".join(repr(source.name) for source, _ in sources)
        message = f"cannot load {names} from {str(sources[0][0].path)!r}: {cause or first_line(error)}"
        raise (Refused if cause else Failed)(message) from None


def _uploaded(source: FileTensor, dtype: str, ordinal: int) -> Any:
    tensor = empty(source.entry.shape, dtype, cuda_device(ordinal))
    address = tensor.data_ptr()
    for block in source.blocks_as(dtype):
        open_device(ordinal).upload(address, block)
        address += block.nbytes
    return tensor
