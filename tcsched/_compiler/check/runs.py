"""Running a library on the inputs of a check."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcsched._base.errors import CheckFailed, Refused
from tcsched._base.sizes import evaluate
from tcsched._base.steps import begin_step
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.model.run import checked_inputs, outputs_of
from tcsched._runtime.model.samples import sample_cases, sample_inputs, small_sizes
from tcsched._runtime.serve.model import Model, open_session

Arrays = dict[str, np.ndarray]


class Library(NamedTuple):
    path: Path
    checkpoint: Path | None  # if its weights are apart
    manifest: Manifest


@dataclass(frozen=True)
class Calls:
    """The calls that a check makes. A model with state has two, since the second reads what the first wrote."""

    device: str
    inputs: list[Arrays]
    first_state: Arrays  # what an ONNX model is given at first for each input that is state

    def outputs_of(self, library: Library) -> list[Arrays]:
        with _loaded(library, self.device) as model:
            return [outputs_of(model, library.manifest, inputs) for inputs in self.inputs]


def first_run(library: Library, device: str, given: Any) -> tuple[Calls, list[Arrays]]:
    """The calls that the library takes, and its outputs in each. `given` has the inputs, or is True."""
    manifest = library.manifest
    cases = [[_by_name(manifest, given)]] if given is not True else sample_cases(manifest)
    with _loaded(library, device) as model:
        try:
            calls, found = _first_that_run(model, manifest, cases)
        except CheckFailed as error:
            raise CheckFailed(f"cannot check on {'random' if given is True else 'these'} inputs: {error}") from None
        inputs = calls[0]
        if manifest.state:
            again = _next_inputs(manifest) if given is True and manifest.growth else inputs
            with contextlib.suppress(CheckFailed, Refused):  # the cache has no room for them, or its mask must grow
                found.append(outputs_of(model, manifest, again))
                calls.append(again)
    return Calls(device, calls, dict(_first_state(manifest, inputs))), found


def _first_that_run(
    model: Model, manifest: Manifest, cases: Iterable[Iterable[Arrays]]
) -> tuple[list[Arrays], list[Arrays]]:
    """Of each case that has any, with their outputs. A model with state takes one case."""
    calls: list[Arrays] = []
    found, errors = [], []
    for case in cases:
        for inputs in () if calls and manifest.state else case:
            try:
                found.append(outputs_of(model, manifest, inputs))
            except CheckFailed as error:
                errors.append(error)
                model.reset()
            else:
                calls.append(inputs)
                break
    if not calls:
        raise errors[0]
    return calls, found


def _loaded(library: Library, device: str) -> Model:
    begin_step(f"running the library on the {device}")
    path, checkpoint, manifest = library
    return Model(manifest, open_session(path, manifest, device, cuda_graph=False, checkpoint=checkpoint))


def _by_name(manifest: Manifest, inputs: Any) -> Arrays:
    return {wanted.name: array for wanted, array in zip(manifest.inputs, checked_inputs(manifest, inputs), strict=True)}


def _next_inputs(manifest: Manifest) -> Arrays:
    sizes = small_sizes(manifest)
    lengths = {axis: evaluate(length, sizes) for axis, (length, _) in manifest.growth.items()}
    return sample_inputs(manifest, small_sizes(manifest, lengths))


def _first_state(manifest: Manifest, inputs: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    shapes = (zip(each.shape or (), inputs[each.name].shape, strict=False) for each in manifest.inputs)
    sizes: dict[Any, int] = dict.fromkeys(manifest.growth, 0) | {axis: size for own in shapes for axis, size in own}
    for each in manifest.state:
        shape = [0 if at == each.grows_along else size for at, size in enumerate(each.shape_at(sizes))]
        yield each.name, np.zeros(shape, each.dtype)
