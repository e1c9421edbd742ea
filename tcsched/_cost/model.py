"""The fitted model: physics, corrected by trees."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from tcsched._cost.kernels import Kernels, describe_kernels
from tcsched._cost.parameters import Levels, Parameters
from tcsched._cost.physics import Simulation, simulate
from tcsched._cost.trees import Forest
from tcsched._errors import Refused
from tcsched._gpus import GPUS, Gpu
from tcsched._runtime.kernel import Config
from tcsched._workloads.records import Workload

MODEL_FORMAT = 1
SHIPPED_MODEL = Path(__file__).with_name("fitted.json")

_NUDGE = 0.7
_Constants = TypeVar("_Constants", Parameters, Levels)


@dataclass(frozen=True)
class CostModel:
    parameters: Parameters = field(default_factory=Parameters)
    levels: Mapping[str, Levels] = field(default_factory=dict)  # by the GPU's name
    forest: Forest | None = None  # gives the logarithm of a factor on the physical time

    def levels_of(self, gpu: Gpu) -> Levels:
        """A bare arch, or a variant of a card, borrows from the table's GPU with the same chip."""
        same_chip = (
            known.name
            for known in GPUS.values()
            if (known.capability, known.l2_bytes) == (gpu.capability, gpu.l2_bytes)
        )
        name = gpu.name if gpu.name in self.levels or gpu.name in GPUS else next(same_chip, "")
        return self.levels.get(name, Levels())

    def simulate(self, kernels: Kernels, gpu: Gpu) -> Simulation:
        physical = simulate(kernels, gpu, self.parameters, self.levels_of(gpu))
        if self.forest is None:
            return physical
        return replace(physical, seconds=physical.seconds * np.exp(self.forest.predict(physical.features)))

    def sensitivities(self, kernels: Kernels, gpu: Gpu) -> np.ndarray:
        """A row for each constant: how far the logarithm of each kernel's time moves with the constant's."""
        parameters, levels = self.parameters, self.levels_of(gpu)
        variants = [(nudged, levels) for nudged in _each_nudged(parameters)]
        variants += [(parameters, nudged) for nudged in _each_nudged(levels)]
        seconds = np.array([simulate(kernels, gpu, *variant).seconds for variant in variants])
        return np.log(seconds / simulate(kernels, gpu, parameters, levels).seconds) / np.log(_NUDGE)

    def to_json(self) -> str:
        document = {"format": MODEL_FORMAT, **asdict(self)}
        lines = (
            f"{json.dumps(key)}: {json.dumps(value, default=np.ndarray.tolist)}" for key, value in document.items()
        )
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str) -> "CostModel":
        document = json.loads(text)
        if document["format"] != MODEL_FORMAT:
            raise Refused(f"the cost model has format {document['format']!r}, and this tcsched reads {MODEL_FORMAT}.")
        levels = {name: Levels(**values) for name, values in document["levels"].items()}
        forest = None
        if trees := document["forest"]:
            arrays = (np.array(trees[key]) for key in ("features", "thresholds", "leaves"))
            forest = Forest(tuple(trees["feature_names"]), *arrays)
        return cls(Parameters(**document["parameters"]), levels, forest)


def _each_nudged(constants: _Constants) -> list[_Constants]:
    return [replace(constants, **{name: value * _NUDGE}) for name, value in asdict(constants).items()]


@functools.cache
def shipped_model() -> CostModel:
    return CostModel.from_json(SHIPPED_MODEL.read_text(encoding="utf-8"))


def rank(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> np.ndarray:
    """The estimated seconds of each complete config, in the order given."""
    return shipped_model().simulate(describe_kernels(workload, gpu, configs), gpu).seconds


def estimate_seconds(workload: Workload, gpu: Gpu, config: Config) -> float:
    return float(rank(workload, gpu, [config])[0])
