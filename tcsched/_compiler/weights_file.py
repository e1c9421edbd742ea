"""Writing the file of `--weights` atomically, and over nothing that its user would miss."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Refused
from tcsched._base.files import atomic_write
from tcsched._compiler.frontend.load import data_files_of
from tcsched._runtime.model.safetensors import libraries_of, tensors_not_among, write_safetensors


@contextlib.contextmanager
def weights_written(weights: Any, library: Path, model: Any, log: Any) -> Iterator[Path | None]:
    """A temporary file that takes the place of `weights` if the block succeeds; None if there is to be none."""
    if weights is None:
        yield None
        return
    if not isinstance(weights, str | os.PathLike):
        raise Refused(f"weights is the path of a safetensors file to write, not {type(weights).__name__}.")
    path = Path(weights)
    if os.path.realpath(path) == os.path.realpath(library):
        raise Refused(f"the library and its weights cannot both be {str(path)!r}. Choose another name.")
    if path.suffix == ".json":
        raise Refused(f"{str(path)!r} would be read as an index of shards. End its name with .safetensors.")
    with atomic_write(path, model, log, *(data_files_of(model) if path.exists() else ())) as temporary:
        # `run` and `load` read the file that this option names, so a user may well give their checkpoint here too.
        if libraries_of(path) is None:
            raise Refused(
                f"compiling writes the model's own weights, and would overwrite the checkpoint {str(path)!r}. "
                "Name a new file here, and give that checkpoint when you load or run the library."
            )
        yield temporary


def write_weights(temporary: Path, arrays: Mapping[str, np.ndarray], weights: Path, library: Path) -> None:
    """Into the file that will replace `weights`.

    The tensors that are there now may change only together with the one library that they were written for.
    """
    own, known = os.path.relpath(library.resolve(), weights.resolve().parent), libraries_of(weights) or []
    is_replaced_too = known == [own] and library.exists()  # one that was moved away still needs its weights
    if known and not is_replaced_too and (lost := next(tensors_not_among(weights, arrays), None)) is not None:
        raise Refused(
            f"{str(weights)!r} holds the weights that were compiled with {' and '.join(map(repr, known))}, and this "
            f"model would overwrite its tensor {lost!r}. Name another file, or delete that one if nothing needs it."
        )
    write_safetensors(temporary, arrays, list(dict.fromkeys([*known, own])))
