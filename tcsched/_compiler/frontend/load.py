"""The one entrance for models."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm

from tcsched._base.errors import Refused, unknown
from tcsched._base.file_kinds import is_pytorch_program, is_tvm_json, refuse_lookalike
from tcsched._base.files import refuse_device
from tcsched._base.versions import install_command
from tcsched._compiler.frontend.fixed_shapes import with_fixed_shapes
from tcsched._compiler.frontend.module_params import has_weight_params, with_params_apart
from tcsched._compiler.frontend.relax_module import import_module, read_module, why_not_a_model
from tcsched._compiler.frontend.relax_weights import with_weights_apart
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._compiler.graph.garbage import collect_if_grown
from tcsched._compiler.passes import cast_to_float16, simplify
from tcsched._compiler.transform.append_rows import append_rows
from tcsched._compiler.transform.cast_keep import keep_patterns
from tcsched._compiler.transform.cast_state import narrow_caches

_FORMS = "an ONNX file or ModelProto, a .pt2 file or ExportedProgram from torch.export, or a Relax IRModule"


def load_model(
    model: Any,
    shapes: Mapping[str, Any] | Sequence[str] | None = None,
    cast: str | None = None,
    *,
    keep: Any = None,
    keep_dynamic: bool = False,
    apart: SourceWeights | None = None,
    state: Any = None,
) -> tvm.IRModule:
    """The model as a module whose function `main` holds the weights as constants.

    `shapes` maps an input's name to its axes. An axis is a number or, if it is read at run time, a name or a range.
    An ONNX input's open axes need one, unless `keep_dynamic`. With `apart`, the weights go there and not into `main`.
    `state` maps an ONNX model's inputs to the outputs that are their next values.
    `keep` has the patterns of the layers that `cast` leaves in float32.
    """
    cast = cast_named(cast)
    patterns = keep_patterns(keep, cast)
    collect_if_grown()
    mod = _import(model, shapes, keep_dynamic, apart, state)
    mod = mod if apart is None else apart.noted_in(mod)
    collect_if_grown()
    mod = cast_to_float16(mod, patterns) if cast else mod
    mod = append_rows(simplify(mod)) if state else mod
    mod = narrow_caches(mod) if cast else mod
    return with_fixed_shapes(mod) if state else mod


def load_to_tune(
    model: Any, shapes: Any, cast: str | None, *, keep: Any, keep_dynamic: bool, weights_apart: bool, state: Any
) -> tvm.IRModule:
    """As `load_model`. A Relax module that only `tvm.compile` can build is taken as it is, as the pipeline takes it."""
    if form_of(model) == "tvm":
        model = _as_module(model)
        if why_not_a_model(model) or (weights_apart and has_weight_params(model)):
            if shapes or cast or keep or state:
                raise Refused(
                    "--shape, --cast, --keep and --state do not apply to a module of several functions, or with packed "
                    "or lifted parameters, since tvm.compile builds it as it is. Give --profile, or change the module."
                )
            return with_params_apart(model) if weights_apart else model.clone()
    apart = SourceWeights() if weights_apart else None
    return load_model(model, shapes, cast, keep=keep, keep_dynamic=keep_dynamic, apart=apart, state=state)


def _as_module(model: Any) -> tvm.IRModule:
    return model if isinstance(model, tvm.IRModule) else read_module(Path(model))


def cast_named(cast: Any) -> str | None:
    """The dtype that `--cast` names."""
    name = str(getattr(cast, "__name__", cast)).lower().removeprefix("torch.")
    if cast is not None and name not in ("float16", "fp16", "f16", "half"):
        raise Refused(unknown("cast", cast, ["float16"]))
    return None if cast is None else "float16"


def _import(model: Any, shapes: Any, keep_dynamic: bool, apart: SourceWeights | None, state: Any) -> tvm.IRModule:
    if isinstance(model, str | os.PathLike):
        model = Path(model)
    form = form_of(model)
    if state and form != "onnx":
        raise Refused("--state is for ONNX models. A PyTorch program's state is the buffers that it changes.")
    if form == "tvm":
        mod = import_module(_as_module(model), shapes)
        return mod if apart is None else with_weights_apart(mod, apart)
    if importlib.util.find_spec(form) is None:
        raise Refused(f"reading this model needs the {form} package. Run: {install_command(form)}")
    if form == "torch":
        from tcsched._compiler.frontend.torch.program import import_program

        return import_program(model, shapes, apart=apart)
    from tcsched._compiler.frontend.onnx.model import import_onnx

    return import_onnx(model, shapes, keep_dynamic=keep_dynamic, apart=apart, state=state)


def form_of(model: Any) -> str:
    """The library that a model belongs to: "onnx", "torch" or "tvm"."""
    return _form_of_file(Path(model)) if isinstance(model, str | os.PathLike) else _form_of_object(model)


def data_files_of(model: Any) -> list[Path]:
    """The other files that importing it reads."""
    if not isinstance(model, str | os.PathLike) or form_of(model) != "onnx" or importlib.util.find_spec("onnx") is None:
        return []
    from tcsched._compiler.frontend.onnx.external_data import files_beside

    return files_beside(Path(model))


def _form_of_file(path: Path) -> str:
    refuse_device(path)
    refuse_lookalike(path)
    try:
        path.open("rb").close()
    except OSError as error:
        raise Refused(f"cannot read the model {str(path)!r}: {error.strerror}.") from None
    if is_tvm_json(path):
        return "tvm"
    return "torch" if is_pytorch_program(path) else "onnx"


def _form_of_object(model: Any) -> str:
    if isinstance(model, tvm.IRModule):
        return "tvm"
    # Told by name, so that neither library is imported for the other's sake.
    classes = {kind.__name__ for kind in type(model).__mro__}
    if "ModelProto" in classes:
        return "onnx"
    if "ExportedProgram" in classes:
        return "torch"
    hint = " Export it first: torch.export.export(model.eval(), example_inputs)." if "Module" in classes else ""
    raise Refused(f"a model is {_FORMS}, not {type(model).__name__}.{hint}")
