"""`--check`: running a compiled model and its source on the same inputs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import CheckFailed, Failed, Refused
from tcsched._base.sizes import evaluate
from tcsched._base.steps import begin_step
from tcsched._compiler.check.references import Source, reference_calls
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.model.agreement import compare
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.model.run import checked_inputs, outputs_of
from tcsched._runtime.model.samples import sample_inputs, small_sizes
from tcsched._runtime.serve.model import Model, open_session, why_no_gpu

Arrays = dict[str, np.ndarray]


def check_library(
    library: Path, weights: Path | None, manifest: Manifest, gpu: Gpu, tolerance: float, source: Source, given: Any
) -> dict[str, Any]:
    """`given` has the inputs, or is True. A model with state is called twice, since the second call reads that."""
    inputs = _by_name(manifest, sample_inputs(manifest) if given is True else given)
    device = "emulator" if why_no_gpu(gpu.arch) else "gpu"
    begin_step(f"running the library on the {device}")
    # The library runs first, since it names the layer of a bad index, and a reference may crash on a zero divisor.
    with Model(manifest, open_session(library, manifest, device, cuda_graph=False, checkpoint=weights)) as model:
        try:
            calls, found = [inputs], [outputs_of(model, manifest, inputs)]
        except CheckFailed as error:
            raise CheckFailed(f"cannot check on {'random' if given is True else 'these'} inputs: {error}") from None
        if manifest.state:
            again = _next_inputs(manifest) if given is True and manifest.growth else inputs
            with contextlib.suppress(CheckFailed, Refused):  # the cache has no room for them, or its mask must grow
                found.append(outputs_of(model, manifest, again))
                calls.append(again)
    begin_step("running the source model")
    reference, wanted = reference_calls(source, calls, _first_state(manifest, inputs), manifest.written_inputs)
    if len(found[0]) != len(wanted[0]):
        raise Failed(f"the compiled model has {len(found[0])} outputs, and {reference} gives {len(wanted[0])}.")
    outputs = [
        compare(name + suffix, array, right, tolerance)
        for suffix, ours, theirs in zip(("", " (second call)"), found, wanted, strict=False)
        for (name, array), right in zip(ours.items(), theirs, strict=True)
    ]
    return {
        "ok": all(output.ok for output in outputs),
        "reference": reference,
        "device": device,
        "tolerance": tolerance,
        "outputs": list(map(dataclasses.asdict, outputs)),
    }


def _by_name(manifest: Manifest, inputs: Any) -> Arrays:
    return {wanted.name: array for wanted, array in zip(manifest.inputs, checked_inputs(manifest, inputs), strict=True)}


def _next_inputs(manifest: Manifest) -> Arrays:
    sizes = small_sizes(manifest)
    lengths = {axis: evaluate(length, sizes) for axis, (length, _) in manifest.growth.items()}
    return sample_inputs(manifest, small_sizes(manifest, lengths))


def _first_state(manifest: Manifest, inputs: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    """What an ONNX model is given at first for each input that is state."""
    shapes = (zip(each.shape or (), inputs[each.name].shape, strict=False) for each in manifest.inputs)
    sizes: dict[Any, int] = dict.fromkeys(manifest.growth, 0) | {axis: size for own in shapes for axis, size in own}
    for each in manifest.state:
        shape = [0 if at == each.grows_along else size for at, size in enumerate(each.shape_at(sizes))]
        yield each.name, np.zeros(shape, each.dtype)
