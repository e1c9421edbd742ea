"""Fit the cost model's constants to measured times.

python -m benchmarks.cost.fit DATA [--log measured.jsonl]... [--out tcsched/_kernels/cost/fitted.json]
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import click
import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost.data import Sweep, all_sweeps
from benchmarks.cost.vendor import VendorTable, vendor_tables
from tcsched._base.files import write_text
from tcsched._cuda.gpus import OLDEST_CAPABILITY, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.model import SHIPPED_MODEL, CostModel
from tcsched._kernels.cost.parameters import GpuParameters, Parameters

# Errors are logarithms of estimated over measured time. One beyond this counts in proportion, not as its square.
_OUTLIER = 0.1
# Others' kernels are not ours, so their times on a shape matter more against each other than outright.
_BIAS_WEIGHT = 0.4  # on a shape's mean error
_VENDOR_WEIGHT = 0.5  # of one GPU's vendor table, where one shape's sweeps weigh 1
_NARROW_LOAD_WEIGHT = 0.4
_VOLTA_WEIGHT = 0.25  # its tensor cores work unlike those of any GPU that tcsched supports
# How much error it must save to move a constant from its default by a factor of e.
_PRIOR_WEIGHT = 0.003
_GPU_PRIOR_WEIGHTS = GpuParameters(launch_seconds=0.003, tensor_share=0.03, l2_bytes_per_cycle=0.005, dram_share=0.03)
# A B200's SM has a port twice as wide, so its L2 starts from about twice what the fit finds on Hopper.
_PRIOR = CostModel(per_gpu={"b200": GpuParameters(l2_bytes_per_cycle=72)})
_ROUNDS = 2  # of choosing the kernel that stands for each vendor time, and fitting


@dataclass(frozen=True)
class _Timings:
    """All that was measured on one GPU."""

    gpu: Gpu
    kernels: Kernels
    seconds: np.ndarray
    weights: np.ndarray
    shapes: np.ndarray  # which shape's sweeps each time is from; 0 for a vendor's

    def errors(self, model: CostModel) -> np.ndarray:
        errors = np.log(model.simulate(self.kernels, self.gpu).seconds / self.seconds)
        totals = np.maximum(np.bincount(self.shapes, self.weights), 1e-12)
        biases = np.bincount(self.shapes, errors * self.weights) / totals
        return errors - (1 - _BIAS_WEIGHT) * biases[self.shapes] * (self.shapes > 0)


def fit(sweeps: Sequence[Sweep], vendors: Sequence[VendorTable]) -> CostModel:
    model, weights = _PRIOR, _weights_of(sweeps)
    for _ in range(_ROUNDS if vendors else 1):
        model = _fit_constants(_timings_by_gpu(weights, vendors, model), model)
    return model


def _weights_of(sweeps: Sequence[Sweep]) -> dict[Sweep, np.ndarray]:
    """Every shape weighs the same, however many kernels were timed on it, and its fast kernels weigh the most."""
    shares = {sweep: 1 if sweep.is_aligned else _NARROW_LOAD_WEIGHT for sweep in sweeps}
    totals: dict[tuple[Gpu, str], float] = defaultdict(float)
    for sweep, share in shares.items():
        totals[sweep.gpu, sweep.shape] += share / (_VOLTA_WEIGHT if sweep.gpu.capability < OLDEST_CAPABILITY else 1)
    return {
        sweep: share / totals[sweep.gpu, sweep.shape] / sweep.seconds / np.sum(1 / sweep.seconds)
        for sweep, share in shares.items()
    }


def _timings_by_gpu(
    weights: dict[Sweep, np.ndarray], vendors: Sequence[VendorTable], model: CostModel
) -> list[_Timings]:
    parts: dict[Gpu, list[tuple[Kernels, np.ndarray, np.ndarray, np.ndarray]]] = {}
    numbers: dict[str, int] = {}
    for sweep, weight in weights.items():
        number = np.full(len(weight), numbers.setdefault(sweep.shape, len(numbers) + 1))
        parts.setdefault(sweep.gpu, []).append((sweep.kernels, sweep.seconds, weight, number))
    for table in vendors:
        count = len(table.seconds)
        part = (table.best_kernels(model), table.seconds, np.full(count, _VENDOR_WEIGHT / count), np.zeros(count, int))
        parts.setdefault(table.gpu, []).append(part)
    timings = []
    for gpu, of_gpu in parts.items():
        kernels, *columns = zip(*of_gpu, strict=True)
        timings.append(_Timings(gpu, Kernels.joined(kernels), *map(np.concatenate, columns)))
    return timings


def _fit_constants(timings: Sequence[_Timings], start: CostModel) -> CostModel:
    """Least squares on the logarithm of each constant over its default, which keeps it positive."""
    names = [part.gpu.name for part in timings]
    shared, each = len(fields(Parameters)), len(fields(GpuParameters))

    def values_of(model: CostModel) -> np.ndarray:
        return np.concatenate(
            [astuple(model.parameters), *(astuple(model.per_gpu.get(n, GpuParameters())) for n in names)]
        )

    def model_of(values: np.ndarray) -> CostModel:
        per_gpu = {
            name: GpuParameters(*row) for name, row in zip(names, values[shared:].reshape(-1, each), strict=True)
        }
        return CostModel(Parameters(*values[:shared]), per_gpu)

    defaults = values_of(_PRIOR)
    priors = np.sqrt([*[_PRIOR_WEIGHT] * shared, *astuple(_GPU_PRIOR_WEIGHTS) * len(names)])

    def residuals(log_ratios: np.ndarray) -> np.ndarray:
        model = model_of(defaults * np.exp(log_ratios))
        weighted = [_soft_l1(part.errors(model)) * np.sqrt(part.weights) for part in timings]
        return np.concatenate([*weighted, priors * log_ratios])

    # A GPU's parameters affect only its own timings, so one evaluation differentiates the same one for every GPU.
    gpu_indices = np.concatenate([np.full(len(part.seconds), index) for index, part in enumerate(timings)])
    depends = np.hstack(
        [np.ones((len(gpu_indices), shared)), np.repeat(gpu_indices[:, None] == np.arange(len(names)), each, 1)]
    )
    sparsity = np.vstack([depends, np.eye(len(defaults))])
    solution = least_squares(
        residuals, np.log(values_of(start) / defaults), jac_sparsity=sparsity, ftol=3e-3, max_nfev=15
    )
    return model_of(np.array([float(f"{value:.4g}") for value in defaults * np.exp(solution.x)]))


def _soft_l1(errors: np.ndarray) -> np.ndarray:
    return errors * np.sqrt(2 / (1 + np.sqrt(1 + (errors / _OUTLIER) ** 2)))


DATA_ARGUMENT = click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
LOG_OPTION = click.option(
    "--log", "logs", multiple=True, type=click.Path(exists=True, path_type=Path), help="A log with measured records."
)


@click.command(help=__doc__)
@DATA_ARGUMENT
@LOG_OPTION
@click.option("--out", type=click.Path(path_type=Path), default=SHIPPED_MODEL)
def main(data: Path, logs: tuple[Path, ...], out: Path) -> None:
    sweeps, vendors = all_sweeps(data, logs), vendor_tables(data)
    write_text(out, fit(sweeps, vendors).to_json())
    kernels, times = sum(len(sweep.seconds) for sweep in sweeps), sum(len(table.seconds) for table in vendors)
    click.echo(f"Fitted to {kernels} kernels in {len(sweeps)} sweeps and {times} vendor times; wrote {out}.")


if __name__ == "__main__":
    main()
