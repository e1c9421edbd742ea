"""Writing the file of `--weights` atomically, and over nothing that its user would miss."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.files import atomic_write
from tcsched._compiler.frontend.load import data_files_of
from tcsched._runtime.model.safetensors import is_foreign_checkpoint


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
        if is_foreign_checkpoint(path):
            raise Refused(
                f"compiling writes the model's own weights, and would overwrite the checkpoint {str(path)!r}. "
                "Name a new file here, and give that checkpoint when you load or run the library."
            )
        yield temporary
