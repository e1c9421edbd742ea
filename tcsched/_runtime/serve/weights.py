"""A model whose last inputs are weights, which its caller owns and may change or move between calls."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcsched._cuda.tensors.view import View
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.serve.arguments import InputReader
from tcsched._runtime.serve.model import Model, open_session


class ModelWithWeights(Model):
    """A model has hundreds of weights, so each is given by its address alone, and the caller answers for its type.

    They are contiguous, and on the model's device. A call runs on the stream of the first other input that is there.
    """

    def __init__(self, path: Path, device: str, weight_count: int, cuda_graph: bool = True) -> None:
        manifest = read_manifest(path)
        super().__init__(manifest, open_session(path, manifest, device, cuda_graph))
        others = manifest.inputs[: len(manifest.inputs) - weight_count]
        self._names = [each.name for each in others]
        self._reader = InputReader(dataclasses.replace(manifest, inputs=others))

    def read(self, tensors: Sequence[Any]) -> list[View]:
        """Check the other inputs."""
        return self._reader.read(dict(zip(self._names, tensors, strict=True)))

    def run(self, inputs: list[View], weights: tuple[int, ...]) -> list[Any]:
        return list(self._call(inputs, {}, weights).values())
