"""Score the cost model on shapes and GPUs that its fit never saw, beside simpler ways to choose.

python -m benchmarks.cost.score DATA [--log measured.jsonl]...
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.cost.data import Sweep, all_sweeps
from benchmarks.cost.fit import DATA_ARGUMENT, LOG_OPTION, fit
from benchmarks.cost.regret import CHOICES, regret
from benchmarks.cost.vendor import VendorTable, vendor_tables
from tcsched._kernels.cost.model import CostModel

Regrets = dict[str, dict[Sweep, list[float]]]  # by method, then by sweep: one for each of CHOICES


def formula_scores(sweep: Sweep) -> np.ndarray:
    """waves × (block_m + block_n) × K"""
    kernels = sweep.kernels
    return np.ceil(kernels.blocks / sweep.gpu.sms) * kernels.tile.sum(axis=0) * kernels.depth / kernels.split_k


def fixed_config_scores(sweep: Sweep, known: Sequence[Sweep]) -> np.ndarray:
    """Each config's mean slowdown in the known sweeps. One that they never timed comes last."""
    slowdowns = defaultdict(list)
    for other in known:
        for name, seconds in zip(other.names, other.seconds, strict=True):
            slowdowns[name].append(seconds / other.seconds.min())
    return np.array([np.mean(slowdowns.get(name, np.inf)) for name in sweep.names])


def cross_validate(sweeps: Sequence[Sweep], vendors: Sequence[VendorTable], fold: Callable[..., Hashable]) -> Regrets:
    """Refit once for each value of `fold`, without the sweeps and vendor tables that have it."""
    regrets: Regrets = defaultdict(dict)
    for left_out in dict.fromkeys(map(fold, sweeps)):
        known = [sweep for sweep in sweeps if fold(sweep) != left_out]
        model = fit(known, [table for table in vendors if fold(table) != left_out])
        for sweep in (sweep for sweep in sweeps if fold(sweep) == left_out):
            scores = {
                "cost model": model.simulate(sweep.kernels, sweep.gpu).seconds,
                "unfitted": CostModel().simulate(sweep.kernels, sweep.gpu).seconds,
                "formula": formula_scores(sweep),
                "fixed config": fixed_config_scores(sweep, known),
                "random": np.zeros(len(sweep.seconds)),
            }
            for method, values in scores.items():
                regrets[method][sweep] = [regret(values, sweep.seconds, choices) for choices in CHOICES]
    return regrets


def print_regrets(title: str, regrets: Regrets) -> None:
    """A mean gives each shape the same weight, however many layouts and alignments it was timed in."""
    sweeps = list(regrets["random"])
    rows = {"All": sweeps, "CUTLASS": [sweep for sweep in sweeps if sweep.source == "cutlass"]}
    for sweep in sweeps:
        if sweep.is_aligned:
            rows.setdefault(f"{sweep.gpu}, {sweep.source}, aligned", []).append(sweep)
    click.echo(f"\n| {title} | Sweeps | {' | '.join(regrets)} |\n|{'---|' * (len(regrets) + 2)}")
    for label, chosen in rows.items():
        cells = []
        for by_sweep in regrets.values():
            by_shape = defaultdict(list)
            for sweep in chosen:
                by_shape[sweep.gpu, sweep.shape].append(by_sweep[sweep])
            means = np.mean([np.mean(values, axis=0) for values in by_shape.values()], axis=0)
            cells.append(" / ".join(f"{100 * mean:.1f}" for mean in means))
        click.echo(f"| {label} | {len(chosen)} | {' | '.join(cells)} |")


def print_vendor_ratios(model: CostModel, tables: Sequence[VendorTable]) -> None:
    click.echo("\n| Estimate over the vendor's time | Rows | 10th percentile | Median | 90th |\n|---|---|---|---|---|")
    for table in tables:
        ratios = model.simulate(table.best_kernels(model), table.gpu).seconds / table.seconds
        cells = " | ".join(f"{value:.2f}" for value in np.percentile(ratios, (10, 50, 90)))
        click.echo(f"| {table.gpu} | {len(ratios)} | {cells} |")


@click.command(help=__doc__)
@DATA_ARGUMENT
@LOG_OPTION
def main(data: Path, logs: tuple[Path, ...]) -> None:
    sweeps, vendors = all_sweeps(data, logs), vendor_tables(data)
    click.echo("Percent slower than the best measured config: the first choice / the best of the first three.")
    print_regrets("Shape left out", cross_validate(sweeps, vendors, lambda part: getattr(part, "shape", None)))
    print_regrets("GPU left out", cross_validate(sweeps, vendors, lambda part: part.gpu))
    print_vendor_ratios(fit(sweeps, vendors), vendor_tables(data, seed=1))


if __name__ == "__main__":
    main()
