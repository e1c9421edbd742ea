"""Checking one call's tensors against what the model was compiled for."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._errors import Refused, unknown
from tcsched._model.manifest import Manifest, TensorInfo
from tcsched._model.relations import check_relations
from tcsched._model.serve.views import View, read_input, read_target


def read_inputs(manifest: Manifest, inputs: Mapping[str, Any]) -> list[View]:
    """The inputs in the model's order."""
    try:
        given = [inputs[wanted.name] for wanted in manifest.inputs]
    except (LookupError, TypeError):
        raise _wrong_names(manifest, inputs) from None
    if len(inputs) != len(given):
        raise _wrong_names(manifest, inputs)
    views = []
    sizes: dict[str, int] = {}
    for wanted, tensor in zip(manifest.inputs, given, strict=True):
        views.append(view := read_input(wanted.name, tensor))
        if view.dtype != wanted.dtype or not (view.shape == wanted.shape or _fits(wanted, view.shape, sizes)):
            bound = "".join(f", with {axis} = {sizes[axis]}" for axis in wanted.shape or () if axis in sizes)
            raise Refused(f"the input {wanted.name!r} is {_typed(view)}, and the model takes {wanted.type}{bound}.")
    if sizes:
        check_sizes(manifest, sizes)
    return views


def check_sizes(manifest: Manifest, sizes: Mapping[str, int]) -> None:
    for axis, size in sizes.items():
        low, high = manifest.range_of(axis)
        if not low <= size <= (high or size):
            limits = f"{low} to {high}" if high else f"{low} or more"
            raise Refused(f"the axis {axis} has size {size}, and the model is compiled for {limits}.")
    check_relations(manifest, sizes)


def _wrong_names(manifest: Manifest, inputs: Any) -> Refused:
    names = [wanted.name for wanted in manifest.inputs]
    if not isinstance(inputs, Mapping):
        listed = ", ".join(map(repr, names))
        return Refused(f"the inputs are a dict by the model's names ({listed}), not {type(inputs).__name__}.")
    for name in inputs:
        if name not in names:
            return Refused(unknown("input", name, names))
    missing = (f"{wanted.name!r} ({wanted.type})" for wanted in manifest.inputs if wanted.name not in inputs)
    return Refused(f"missing input: {', '.join(missing)}.")


def _fits(wanted: TensorInfo, shape: tuple[int, ...], sizes: dict[str, int]) -> bool:
    if wanted.shape is None:
        return True
    return len(wanted.shape) == len(shape) and all(
        size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        for axis, size in zip(wanted.shape, shape, strict=True)
        if axis is not None
    )


def read_targets(out: Mapping[str, Any]) -> dict[str, View]:
    if not isinstance(out, Mapping):
        raise Refused(f"out is a dict by the model's output names, not {type(out).__name__}.")
    targets = {name: read_target(name, tensor) for name, tensor in out.items()}
    if len(targets) > 1:
        spans = sorted((view.address, view.nbytes, name) for name, view in targets.items() if view.nbytes)
        for (start, nbytes, name), (later, _, other) in itertools.pairwise(spans):
            if later < start + nbytes:
                raise Refused(f"out[{name!r}] and out[{other!r}] overlap.")
    return targets


def check_target(name: str, target: View, result: View) -> View:
    if target.dtype != result.dtype or target.shape != result.shape:
        raise Refused(f"out[{name!r}] is {_typed(target)}, and the model gives {_typed(result)}.")
    return target


def leading_view(views: Sequence[View], gpu: int | None) -> tuple[View | None, bool]:
    """The tensor whose stream a call runs on, which is the first on a GPU; and whether any is in host memory."""
    leader, on_host = None, False
    for view in views:
        if view.gpu is None:
            on_host = True
        elif gpu is None:
            raise Refused('the emulator takes tensors in host memory. Load the model with device="gpu", or copy them.')
        elif view.gpu != gpu:
            raise Refused(f'a tensor is on GPU {view.gpu}, and the model on GPU {gpu}. Use device="gpu:{view.gpu}".')
        elif leader is None:
            leader = view
        elif leader.framework and view.framework and view.framework is not leader.framework:
            raise Refused(
                f"the GPU tensors are from both {leader.framework.name} and {view.framework.name}, whose streams may "
                "differ. Convert them to one with its from_dlpack."
            )
    return leader or (views[0] if views else None), on_host


def _typed(view: View) -> str:
    return TensorInfo("", view.dtype, view.shape).type
