"""`tcsched.compile`: from a model to a library on disk."""

import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tcsched._base.errors import Failed, Refused, TcschedError
from tcsched._base.files import atomic_write
from tcsched._base.steps import begin_step
from tcsched._compiler.check.library import check_library
from tcsched._compiler.check.references import Source, require_reference
from tcsched._compiler.check.tolerance import tolerance_for
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.dump import Dump
from tcsched._compiler.frontend.load import cast_named, load_model
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._compiler.pipeline import lower_model
from tcsched._compiler.report import report_of
from tcsched._compiler.transform.cast import NARROWED
from tcsched._compiler.transform.cast_keep import KEPT
from tcsched._compiler.weights_file import weights_written, write_weights
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.model.checkpoint import checkpoint_version
from tcsched._runtime.model.hosts import host_target, linker_for, resolve_host
from tcsched._runtime.model.manifest import read_manifest, seal
from tcsched._runtime.serve.model import Model, open_session
from tcsched._search.log.audit import gpu_for_log
from tcsched._tvm.errors import let_errors_through
from tcsched._tvm.library import write_objects
from tcsched._tvm.weights import Weights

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


class Disagreement(Failed):
    """The check failed, so nothing was written."""

    def __init__(self, report: dict[str, Any]) -> None:
        check = report["check"]
        wrong = next(output for output in check["outputs"] if not output["ok"])
        how = (
            "its shape or its infinities differ"
            if wrong["relative_error"] is None
            else f"relative error {wrong['relative_error']:.2g}, largest {wrong['largest_error']:.2g}"
        )
        super().__init__(
            f"the output {wrong['name']!r} disagrees with {check['reference']}: {how}. Nothing was written."
        )
        self.report = report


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
    linker, checks = linker_for(machine, path), check is not False and check is not None
    if checks:
        if machine != resolve_host(None):
            raise Refused(f"a library for {machine} cannot be checked on this host. Check one built without --host.")
        require_reference(model)
    source = Source(model, shapes, state)
    let_errors_through()
    with atomic_write(path, model, log) as temporary, weights_written(weights, path, model, log) as checkpoint:
        dumping = None if dump is None else Dump(Path(dump))
        begin_step("importing the model")
        apart = None if weights is None else SourceWeights(Path(weights).name)
        mod = load_model(model, shapes, cast, keep=keep, keep_dynamic=bool(profiles), apart=apart, state=state)
        narrowed, tolerance = int(mod.attrs.get(NARROWED, 0)), tolerance_for(mod) if checks else 0
        kept = list(map(str, mod.attrs.get(KEPT, ())))
        # Beside the output, since the weights are among them and the usual temporary folder may be in memory.
        objects, compilation = _write_objects(mod, gpu, machine, log, profiles, temporary.parent, dumping)
        linker(str(temporary), list(map(str, objects)))
        for each in objects:
            each.unlink()
        seal(temporary)
        manifest = read_manifest(temporary)
        if apart and checkpoint and weights:
            begin_step("writing the weights")
            write_weights(checkpoint, apart.take_checkpoint(manifest.weights), Path(weights), path)
        report = {
            "output": str(path),
            "weights": None if weights is None else str(weights),
            "host": machine,
            "cast": cast_named(cast),
            "narrowed": narrowed,
            "kept": kept,
            **report_of(compilation),
            "check": check_library(temporary, checkpoint, manifest, gpu, tolerance, source, check) if checks else None,
        }
        if checks and not report["check"]["ok"]:
            raise Disagreement({**report, "output": None, "weights": None})
    written = None if weights is None else Path(weights).absolute()
    return CompiledModel(path.absolute(), report, manifest.checksum, written, written and checkpoint_version(written))


def _write_objects(
    mod: tvm.IRModule, gpu: Gpu, machine: str, log: PathLike | None, profiles: Any, folder: Path, dump: Dump | None
) -> tuple[list[Path], Compilation]:
    """It uses `mod` up, so that the weights are gone from memory before the linker starts."""
    target, weights = tvm.target.Target({"kind": "cuda", "arch": gpu.arch}, host=host_target(machine)), Weights()
    try:
        lowered, compilation = lower_model(mod, gpu, target, log, profiles=profiles, dump=dump)
        begin_step("writing the library")
        weights.take_from(lowered)
        executable = relax.build(lowered, target, relax_pipeline=None)
        return write_objects(executable.mod, weights, folder, machine), compilation
    except TcschedError:
        raise
    except CONVERSION_ERRORS as error:
        raise Failed(f"TVM could not compile the model: {cause(error)}") from error
