"""`tcsched.compile`: from a model to a library on disk."""

import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Refused
from tcsched._base.files import atomic_write
from tcsched._base.steps import begin_step
from tcsched._compiler.build import Build
from tcsched._compiler.check.library import Check
from tcsched._compiler.check.messages import Disagreement
from tcsched._compiler.check.references import require_reference
from tcsched._compiler.check.runs import Library
from tcsched._compiler.dump import Dump
from tcsched._compiler.frontend.load import cast_named
from tcsched._compiler.report import report_of
from tcsched._compiler.transform.cast import NARROWED
from tcsched._compiler.transform.cast_keep import KEPT, keep_patterns
from tcsched._compiler.weights_file import weights_written, write_weights
from tcsched._runtime.model.checkpoint import checkpoint_version
from tcsched._runtime.model.hosts import linker_for, resolve_host
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.serve.model import Model, open_session
from tcsched._search.log.audit import gpu_for_log
from tcsched._tvm.errors import let_errors_through

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class CompiledModel:
    """A model's library, and the report that `tcsched compile --json` prints."""

    path: Path
    report: dict[str, Any] = dataclasses.field(repr=False)
    _checksum: str = dataclasses.field(repr=False)  # tells this library from one that is written over it later
    weights: Path | None = None  # if they are apart
    _weights_version: Hashable = dataclasses.field(default=None, repr=False)
    _loaded: dict[str, Model] = dataclasses.field(default_factory=dict, init=False, repr=False, compare=False)

    def __call__(self, inputs: Mapping[str, Any], *, device: str = "gpu") -> dict[str, Any]:
        """Run it. The first call on each device loads it, as `tcsched.load` does."""
        if device not in self._loaded:
            self._loaded.setdefault(device, self._load(device))
        return self._loaded[device](inputs)

    def reset(self) -> None:
        """Put its state back as it was at loading."""
        for model in list(self._loaded.values()):
            model.reset()

    def _load(self, device: str) -> Model:
        manifest = read_manifest(self.path)
        if manifest.checksum != self._checksum:
            raise Refused(
                f"{str(self.path)!r} has been overwritten since this model was compiled. "
                "Compile each model to a file of its own, with output=."
            )
        if self.weights and checkpoint_version(self.weights) != self._weights_version:
            raise Refused(
                f"{str(self.weights)!r} has changed since this model was compiled. "
                "To run the library with what it holds now, call tcsched.load with weights=."
            )
        return Model(manifest, open_session(self.path, manifest, device, cuda_graph=True, checkpoint=self.weights))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModel, (self.path, self.report, self._checksum, self.weights, self._weights_version)


def compile(
    model: Any,
    gpu: Any,
    output: PathLike = "model.so",
    *,
    log: PathLike | None = None,
    shapes: Mapping[str, Any] | None = None,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    cast: str | None = None,
    keep: Sequence[str] | None = None,
    check: bool | Mapping[str, np.ndarray] = False,
    host: str | None = None,
    dump: PathLike | None = None,
    weights: PathLike | None = None,
    state: Mapping[str, str] | None = None,
) -> CompiledModel:
    """Compile a model into a library that holds its weights and its compiled kernels. No GPU is needed.

    `model` is an ONNX or .pt2 file, a ModelProto, an ExportedProgram or a Relax module. `check` compares the result
    with the source, on random inputs or on those given, and raises if they disagree. `host` is "x86_64" or "aarch64".
    `keep` names the layers that `cast` leaves in float32: ONNX nodes or PyTorch modules, with `*` for any text.
    `dump` is a folder for the module after each stage of passes, and for each kernel's CUDA.
    `profiles` lists the inputs' shapes that matter most. Each gets the configs that a static build would get.
    With `weights`, they go into that safetensors file under the source's names, and the library loads any checkpoint.
    `state` maps ONNX inputs to outputs, with `*` for any text. Each pair is one buffer, which the loaded model owns.
    """
    gpu, machine, path = gpu_for_log(gpu, log), resolve_host(host), Path(output)
    linker_for(machine, path)  # refused now, if there is none
    if checks := check is not False and check is not None:
        if machine != resolve_host(None):
            raise Refused(f"a library for {machine} cannot be checked on this host. Check one built without --host.")
        require_reference(model)
    let_errors_through()
    with atomic_write(path, model, log) as temporary, weights_written(weights, path, model, log) as checkpoint:
        dumping, cast = None if dump is None else Dump(Path(dump)), cast_named(cast)
        patterns, weights_name = keep_patterns(keep, cast), None if weights is None else Path(weights).name
        build = Build(model, gpu, machine, log, shapes, profiles, cast, patterns, state, weights_name)
        mod, apart = build.imported()
        narrowed, kept = int(mod.attrs.get(NARROWED, 0)), list(map(str, mod.attrs.get(KEPT, ())))
        checking = Check(build, mod, check) if checks else None
        manifest, compilation = build.write(mod, temporary, dumping)
        if apart and checkpoint and weights:
            begin_step("writing the weights")
            write_weights(checkpoint, apart.take_checkpoint(manifest.weights), Path(weights), path)
        report: dict[str, Any] = {
            "output": str(path),
            "weights": None if weights is None else str(weights),
            "host": machine,
            "cast": cast,
            "narrowed": narrowed,
            "kept": kept,
            **report_of(compilation),
            "check": checking.report_on(Library(temporary, checkpoint, manifest)) if checking else None,
        }
        if checking and not report["check"]["ok"]:
            raise Disagreement({**report, "output": None, "weights": None}, patterns)
    written = None if weights is None else Path(weights).absolute()
    return CompiledModel(path.absolute(), report, manifest.checksum, written, written and checkpoint_version(written))
