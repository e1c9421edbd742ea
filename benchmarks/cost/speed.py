"""How long it takes to list and rank a whole space, and to propose a batch. It needs no data.

python -m benchmarks.cost.speed
"""

import importlib
import time
from collections.abc import Callable
from typing import Any

import click

from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._search.tuner.search import Search
from tcsched._workloads.spec import as_workload

TARGET_SECONDS = 0.5
SPECS = (
    "dense:m=4096,n=4096,k=4096",
    "dense:m=256,n=256,k=16384",
    "conv2d:n=1,h=14,w=14,ci=256,co=256,kernel=3,pad=1",
    "conv2d:n=1,h=14,w=14,ci=512,co=256,kernel=3,pad=1,dtype=int8",
)
_TRIALS, _BATCH = 64, 8


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*args), time.process_time() - start


def measure(spec: str, gpu: Gpu) -> tuple[int, float, float, float]:
    workload = as_workload(spec)
    configs, listing = timed(legal_configs, workload, gpu)
    seconds, ranking = timed(rank, workload, gpu, configs)
    search = Search(workload, gpu, configs)
    for config in search.ask(_TRIALS):
        search.tell(config, seconds[configs.index(config)])
    return len(configs), listing, ranking, timed(search.ask, _BATCH)[1]


@click.command(help=__doc__)
def main() -> None:
    importlib.import_module("xgboost")  # a search pays for this once, and ranking never does
    click.echo(f"| CPU seconds | GPU | Configs | List | Rank | Propose {_BATCH} after {_TRIALS} |\n|{'---|' * 6}")
    slowest = 0.0
    for spec in SPECS:
        for gpu in ("a100", "h100"):
            count, listing, ranking, asking = measure(spec, GPUS[gpu])
            slowest = max(slowest, listing + ranking)
            click.echo(f"| {spec} | {gpu} | {count} | {listing:.3f} | {ranking:.3f} | {asking:.3f} |")
    click.echo(f"\nListing and ranking took at most {slowest:.3f} s; the target is {TARGET_SECONDS} s.")
    raise SystemExit(slowest >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
