"""Replay the search on 2,000 recorded trials of TOPI's dense on a V100, with a model fitted without them.

python -m benchmarks.cost.replay DATA [--seeds 20]
"""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.cost.data import TOPI_WORKLOAD, V100, cutlass_sweeps, describe_topi, topi_trials
from benchmarks.cost.fit import DATA_ARGUMENT, fit
from benchmarks.cost.vendor import vendor_tables
from tcsched._kernels.configs.rank import describe_tilings
from tcsched._kernels.cost.model import CostModel
from tcsched._runtime.kernel import Config
from tcsched._search.log.record import config_key
from tcsched._search.tuner.search import Search

BUDGETS = (8, 16, 32, 64)
Trial = tuple[Config, float | None]


def searched(trials: Sequence[Trial], model: CostModel, describe: Callable, seed: int, batch: int) -> list[Trial]:
    """The trials that the search asks for, in order. Its space is shuffled, so the log's order tells it nothing."""
    recorded = {config_key(config): seconds for config, seconds in trials}
    search = Search(
        TOPI_WORKLOAD,
        V100,
        [config for config, _ in shuffled(trials, seed)],
        seed=seed,
        model=model,
        describe=describe,
    )
    made: list[Trial] = []
    while len(made) < BUDGETS[-1]:
        for config in search.ask(batch):
            made.append((config, recorded[config_key(config)]))
            search.tell(*made[-1])
    return made


def shuffled(trials: Sequence[Trial], seed: int) -> list[Trial]:
    return random.Random(seed).sample(trials, len(trials))


def best_seconds(trials: Sequence[Trial]) -> float:
    return min(seconds or math.inf for _, seconds in trials)


@click.command(help=__doc__)
@DATA_ARGUMENT
@click.option("--seeds", default=20)
@click.option("--batch", default=8, help="Configs asked for between two trainings.")
def main(data: Path, seeds: int, batch: int) -> None:
    trials = topi_trials(data)
    model = fit(cutlass_sweeps(data), [table for table in vendor_tables(data) if table.gpu != V100])
    estimates = model.simulate(describe_topi(TOPI_WORKLOAD, V100, [config for config, _ in trials]), V100).seconds
    methods = {
        "the search": [searched(trials, model, describe_topi, seed, batch) for seed in range(seeds)],
        "the search, with TOPI's load width, padding and block order not modelled": [
            searched(trials, model, describe_tilings, seed, batch) for seed in range(seeds)
        ],
        "the model's order alone": [[trials[index] for index in np.argsort(estimates, kind="stable")]],
        "random choice": [shuffled(trials, seed) for seed in range(50 * seeds)],
        "the recorded order": [trials],
    }
    click.echo(f"Percent slower than the best of {len(trials)} trials, as the mean (and worst) of {seeds} seeds.\n")
    click.echo(f"| Trials | {' | '.join(map(str, BUDGETS))} |\n|{'---|' * (len(BUDGETS) + 1)}")
    best = best_seconds(trials)
    for method, runs in methods.items():
        regrets = 100 * (np.array([[best_seconds(run[:budget]) for budget in BUDGETS] for run in runs]) / best - 1)
        worst = [f" ({value:.1f})" if len(runs) == seeds else "" for value in regrets.max(axis=0)]
        cells = (f"{mean:.1f}{note}" for mean, note in zip(regrets.mean(axis=0), worst, strict=True))
        click.echo(f"| {method} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
