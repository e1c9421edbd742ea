"""From a source model to a library's files. A check that fails does this again, with changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tcsched._base.errors import Failed, TcschedError
from tcsched._base.steps import begin_step
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.dump import Dump
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._compiler.pipeline import lower_model
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.model.hosts import host_target, linker_for
from tcsched._runtime.model.manifest import Manifest, read_manifest, seal
from tcsched._search.log.read import LogPath
from tcsched._tvm.library import write_objects
from tcsched._tvm.weights import Weights


@dataclass(frozen=True)
class Build:
    """A model, and the options of `tcsched.compile` that decide what its library holds."""

    model: Any
    gpu: Gpu
    machine: str
    log: "LogPath | None"
    shapes: Any
    profiles: Any
    cast: str | None
    keep: Sequence[str]
    state: Any
    weights_name: str | None  # of their file, if they are apart

    def imported(self) -> tuple[tvm.IRModule, SourceWeights | None]:
        """The module, and its weights if they are apart."""
        begin_step("importing the model")
        apart = None if self.weights_name is None else SourceWeights(self.weights_name)
        options = {"keep": self.keep, "keep_dynamic": bool(self.profiles), "apart": apart, "state": self.state}
        return load_model(self.model, self.shapes, self.cast, **options), apart

    def write(self, mod: tvm.IRModule, path: Path, dump: Dump | None = None) -> tuple[Manifest, Compilation]:
        """It uses `mod` up, so that the weights are gone from memory before the linker starts."""
        # Beside the output, since the weights are among them and the usual temporary folder may be in memory.
        objects, compilation = self._write_objects(mod, path.parent, dump)
        linker_for(self.machine, path)(str(path), list(map(str, objects)))
        for each in objects:
            each.unlink()
        seal(path)
        return read_manifest(path), compilation

    def _write_objects(self, mod: tvm.IRModule, folder: Path, dump: Dump | None) -> tuple[list[Path], Compilation]:
        target = tvm.target.Target({"kind": "cuda", "arch": self.gpu.arch}, host=host_target(self.machine))
        weights = Weights()
        try:
            lowered, compilation = lower_model(mod, self.gpu, target, self.log, profiles=self.profiles, dump=dump)
            begin_step("writing the library")
            weights.take_from(lowered)
            executable = relax.build(lowered, target, relax_pipeline=None)
            return write_objects(executable.mod, weights, folder, self.machine), compilation
        except TcschedError:
            raise
        except CONVERSION_ERRORS as error:
            raise Failed(f"TVM could not compile the model: {cause(error)}") from error
