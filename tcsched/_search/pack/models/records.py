"""What a pack says about each of its models. It is plain data, which any version of Python or PyTorch can read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# The files in a model's folder. The stored tensors are those of the graph that are not weights, such as a mask.
LIBRARY_FILE, GRAPH_FILE, STORED_FILE = "model.so", "graph.json", "stored.npz"
RUNTIME_FOLDER = "runtime"


@dataclass(frozen=True)
class RandomTensor:
    """Its values are uniform from `low` to `high`."""

    dtype: str
    shape: list[int]
    low: float
    high: float

    def drawn(self, *seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        if self.dtype.startswith("float"):
            values = generator.random(self.shape, np.float32) * np.float32(self.high - self.low) + np.float32(self.low)
            return np.asarray(values).astype(self.dtype)
        return np.asarray(generator.integers(int(self.low), int(self.high), self.shape, endpoint=True), self.dtype)


@dataclass(frozen=True)
class Case:
    """One set of the inputs' shapes."""

    label: str
    inputs: list[RandomTensor]

    def drawn(self, seed: int = 0) -> list[np.ndarray]:
        arrays = [each.drawn(1, seed, index) for index, each in enumerate(self.inputs)]
        for each, array in zip(self.inputs, arrays, strict=True):
            if (each.low, each.high) == (0, 1):  # it may be a mask, and one that hides everything has no right answer
                array[(..., slice(1)) if each.shape else ()] = 1
        return arrays


@dataclass(frozen=True)
class PackedModel:
    name: str
    folder: str  # in the pack
    checksum: str  # the library's, which tells its results from those of another pack's
    tensor_core_share: float
    tolerance: float
    cases: list[Case]
    outputs: list[str]
    weights: list[RandomTensor]
    # As in the library's manifest.
    body: str
    errors: list[str]
    transforms: list[dict[str, Any]]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "PackedModel":
        cases = [Case(case["label"], [RandomTensor(**each) for each in case["inputs"]]) for case in fields["cases"]]
        return cls(**{**fields, "cases": cases, "weights": [RandomTensor(**each) for each in fields["weights"]]})

    def weight(self, index: int) -> np.ndarray:
        return self.weights[index].drawn(0, 0, index)
