"""Checking one call's tensors against what the model was compiled for."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tcsched._base.errors import Refused, unknown
from tcsched._cuda.tensors.layout import REMEMBERED_LAYOUTS, Layout
from tcsched._cuda.tensors.view import (
    EXPORT_ERRORS,
    View,
    read_view,
    require_host_memory,
    require_one_stream,
    require_writable,
    view_of_array,
)
from tcsched._runtime.model.manifest import Manifest, TensorInfo
from tcsched._runtime.model.relations import check_relations


class InputReader:
    """It checks each set of dtypes and shapes once."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._labels = {wanted.name: repr(wanted.name) for wanted in manifest.inputs}
        self._accepted: set[Hashable] = set()

    def read(self, inputs: Mapping[str, Any]) -> list[View]:
        """The inputs in the model's order."""
        try:
            given = [inputs[name] for name in self._labels]
        except (LookupError, TypeError):
            raise _wrong_names(self._manifest, inputs) from None
        if len(inputs) != len(given):
            raise _wrong_names(self._manifest, inputs)
        views = list(map(_read_input, self._labels.values(), given))
        if (types := tuple([(view.layout.dtype, view.layout.shape) for view in views])) not in self._accepted:
            _check_types(self._manifest, views)
            if len(self._accepted) >= REMEMBERED_LAYOUTS:
                self._accepted.clear()
            self._accepted.add(types)
        return views


def read_inputs(manifest: Manifest, inputs: Mapping[str, Any]) -> list[View]:
    return InputReader(manifest).read(inputs)


def _check_types(manifest: Manifest, views: Sequence[View]) -> None:
    sizes: dict[str, int] = {}
    for wanted, view in zip(manifest.inputs, views, strict=True):
        found = view.layout
        if found.dtype != wanted.dtype or not _fits(wanted, found.shape, sizes):
            bound = "".join(f", with {axis} = {sizes[axis]}" for axis in wanted.shape or () if axis in sizes)
            raise Refused(f"the input {wanted.name!r} is {found}, and the model takes {wanted.type}{bound}.")
    if sizes and not manifest.growth:  # else some are known only to the state, which checks them all
        check_sizes(manifest, sizes)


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


def _read_input(name: str, tensor: Any) -> View:
    """A strided tensor is copied, by its own framework. Nothing is converted: a cast could lose something unasked."""
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack__"):
        try:
            tensor = np.asarray(tensor, order="C")
        except EXPORT_ERRORS as error:
            raise Refused(f"the input {name} is not a tensor: {error}") from None
    view = read_view(name, tensor)
    if not view.layout.is_contiguous:
        view = read_view(name, view.contiguous_copy())
        if not view.layout.is_contiguous:
            raise Refused(f"the input {name} is not stored row by row, and neither is its framework's copy of it.")
    return view


def read_targets(out: Mapping[str, Any]) -> dict[str, View]:
    if not isinstance(out, Mapping):
        raise Refused(f"out is a dict by the model's output names, not {type(out).__name__}.")
    targets = {}
    for name, tensor in out.items():
        targets[name] = view = read_view(label := f"out[{name!r}]", tensor)
        require_writable(label, view)
        if not view.layout.is_contiguous:
            raise Refused(f"{label} is not contiguous. Leave it out, and a new tensor is returned.")
    if len(targets) > 1:
        spans = sorted((view.address, view.layout.nbytes, name) for name, view in targets.items() if view.layout.nbytes)
        for (start, nbytes, name), (later, _, other) in itertools.pairwise(spans):
            if later < start + nbytes:
                raise Refused(f"out[{name!r}] and out[{other!r}] overlap.")
    return targets


def target_for(name: str, result: Layout, given: View | None, leader: View | None) -> View:
    """Where an output goes: to the tensor that `out` gave, or to a new one that is like the call's leading tensor."""
    if given is None:
        try:
            return leader.new_tensor(result) if leader else view_of_array(np.empty(result.shape, result.dtype))
        except Refused as error:
            raise Refused(f"cannot return an output: {error} A NumPy array in out= can take it.") from None
    if given.layout.dtype != result.dtype or given.layout.shape != result.shape:
        raise Refused(f"out[{name!r}] is {given.layout}, and the model gives {result}.")
    return given


def leading_view(views: Sequence[View], gpu: int | None) -> tuple[View | None, bool]:
    """The tensor whose stream a call runs on, which is the first on a GPU; and whether any is in host memory."""
    leader, on_host = None, False
    for view in views:
        if (found := view.layout.gpu) is None:
            on_host = True
        elif gpu is None:
            require_host_memory("a tensor", view)
        elif found != gpu:
            raise Refused(f'a tensor is on GPU {found}, and the model on GPU {gpu}. Use device="gpu:{found}".')
        elif leader is None:
            leader = view
        else:
            require_one_stream("the first on the GPU", leader, "another", view)
    return leader or (views[0] if views else None), on_host
