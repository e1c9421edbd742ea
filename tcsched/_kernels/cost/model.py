"""The cost model: the physics with its fitted constants."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.parameters import GpuParameters, Parameters
from tcsched._kernels.cost.physics import Simulation, simulate

MODEL_FORMAT = 1
SHIPPED_MODEL = Path(__file__).with_name("fitted.json")

_PERTURBATION = 0.7  # the factor on a constant in a finite difference
_Constants = TypeVar("_Constants", Parameters, GpuParameters)


@dataclass(frozen=True)
class CostModel:
    parameters: Parameters = field(default_factory=Parameters)
    per_gpu: Mapping[str, GpuParameters] = field(default_factory=dict)  # by the GPU's name

    def gpu_parameters(self, gpu: Gpu) -> GpuParameters:
        """A bare arch, or a variant of a card, borrows from a fitted GPU with the same chip."""
        same_chip = (name for name in self.per_gpu if name in GPUS and _chip(GPUS[name]) == _chip(gpu))
        first = min(same_chip, key=list(GPUS).index, default="")
        return self.per_gpu.get(gpu.name) or self.per_gpu.get(first, GpuParameters())

    def simulate(self, kernels: Kernels, gpu: Gpu) -> Simulation:
        return simulate(kernels, gpu, self.parameters, self.gpu_parameters(gpu))

    def sensitivities(self, kernels: Kernels, gpu: Gpu) -> np.ndarray:
        """The derivative of each kernel's log time by each constant's log, with a row for each constant."""
        shared, of_gpu = self.parameters, self.gpu_parameters(gpu)
        variants = [(perturbed, of_gpu) for perturbed in _each_perturbed(shared)]
        variants += [(shared, perturbed) for perturbed in _each_perturbed(of_gpu)]
        seconds = np.array([simulate(kernels, gpu, *variant).seconds for variant in variants])
        return np.log(seconds / self.simulate(kernels, gpu).seconds) / np.log(_PERTURBATION)

    def to_json(self) -> str:
        return json.dumps({"format": MODEL_FORMAT, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "CostModel":
        document = json.loads(text)
        if document["format"] != MODEL_FORMAT:
            raise Refused(f"the cost model has format {document['format']!r}, and this tcsched reads {MODEL_FORMAT}.")
        per_gpu = {name: GpuParameters(**values) for name, values in document["per_gpu"].items()}
        return cls(Parameters(**document["parameters"]), per_gpu)


def _chip(gpu: Gpu) -> tuple[int, int]:
    """An arch with 2,048 threads an SM has one chip. The others have several, which their L2 tells apart."""
    return (gpu.capability // 10, 0) if gpu.threads_per_sm == 2048 else (gpu.capability, gpu.l2_bytes)


def _each_perturbed(constants: _Constants) -> list[_Constants]:
    return [replace(constants, **{name: value * _PERTURBATION}) for name, value in asdict(constants).items()]


@functools.cache
def shipped_model() -> CostModel:
    return CostModel.from_json(SHIPPED_MODEL.read_text(encoding="utf-8"))
