"""`--dump`: the module after each stage of passes and each kernel's CUDA, written as they are made."""

import itertools
import re
from pathlib import Path

import tvm

from tcsched._base.errors import Refused
from tcsched._base.files import write_text
from tcsched._compiler.compilation import Compilation

_OWN_FILE = re.compile(r"stage-\d\d-[a-z-]+\.txt|kernel-\w+\.cu")


class Dump:
    def __init__(self, folder: Path) -> None:
        """An earlier dump's files go, since one that this compile does not reach would pass for its own."""
        self._folder, self._numbers = folder, itertools.count()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path in folder.iterdir():
                if _OWN_FILE.fullmatch(path.name):
                    path.unlink()
        except OSError as error:
            raise Refused(f"cannot dump into the folder {str(folder)!r}: {error.strerror}.") from None

    def after_stage(self, stage: str, mod: tvm.IRModule, compilation: Compilation) -> None:
        write_text(self._folder / f"stage-{next(self._numbers):02}-{stage.replace(' ', '-')}.txt", mod.script() + "\n")
        if stage == "link":
            for name, source in compilation.cuda_sources().items():
                write_text(self._folder / f"kernel-{name}.cu", source)
