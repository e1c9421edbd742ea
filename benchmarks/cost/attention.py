"""The cost model's times for attention, over those published for TensorRT-LLM's. Nothing was fitted to these.

python -m benchmarks.cost.attention DATA
"""

import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from benchmarks.cost.data import read_rows
from benchmarks.cost.fit import DATA_ARGUMENT
from benchmarks.cost.vendor import AICONFIGURATOR_GPUS
from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._workloads.attention.operands import HEADS_LAST
from tcsched._workloads.attention.workload import TOP_LEFT, Attention

_SHORTEST_SECONDS = 200e-6  # a single token takes 10 to 20 µs in these tables

Times = dict[Attention, float]


def published_times(folder: Path) -> dict[tuple[str, str, int], Times]:
    """By GPU, kind and head size. bfloat16 stands for float16, whose rates are the same."""
    tables: dict[tuple[str, str, int], Times] = defaultdict(dict)
    for kind, causal in (("causal", TOP_LEFT), ("encoder", "")):
        for row in read_rows(folder / f"vendor_{kind}_attention_aiconfigurator.csv"):
            b, heads, length, width = (int(row[key]) for key in ("batch_size", "num_heads", "seq", "head_dim"))
            gpu, seconds = AICONFIGURATOR_GPUS.get(row["gpu"]), float(row["time_ms"]) / 1e3
            if gpu and seconds >= _SHORTEST_SECONDS:
                shape = {"b": b, "heads": heads, "seq_q": length, "seq_kv": length, "head_dim": width}
                tables[gpu, kind, width][Attention(**shape, causal=causal, layout=(HEADS_LAST,))] = seconds
    return tables


def ratios(gpu: Gpu, times: Times, rows: int) -> np.ndarray:
    """Two for each workload of a sample: of its whole time, and of what it takes beyond twice half its length.

    The tables time a whole operator, whose work for each token, such as filling a cache, cancels in the second.
    """
    halves = {one: replace(one, seq_q=one.seq_q // 2, seq_kv=one.seq_kv // 2) for one in times if one.seq_q >= 1024}
    pairs = [pair for pair in halves.items() if pair[1] in times]
    found = []
    for whole, half in random.Random(0).sample(pairs, min(rows, len(pairs))):
        ours, of_half = (rank(one, gpu, legal_configs(one, gpu)).min() for one in (whole, half))
        found.append((ours / times[whole], (ours - 2 * of_half) / (times[whole] - 2 * times[half])))
    return np.array(found).T


@click.command(help=__doc__)
@DATA_ARGUMENT
@click.option("--rows", default=50, help="The size of the seeded sample of each table.")
def main(data: Path, rows: int) -> None:
    click.echo("The best estimate over the published time: the median (10th to 90th percentile).\n")
    click.echo("| GPU | Kind | Head size | Whole | Quadratic part |\n|---|---|---|---|---|")
    for (gpu, kind, width), times in sorted(published_times(data).items()):
        percentiles = (np.percentile(values, (50, 10, 90)) for values in ratios(GPUS[gpu], times, rows))
        cells = " | ".join("{:.2f} ({:.2f} to {:.2f})".format(*values) for values in percentiles)
        click.echo(f"| {gpu} | {kind} | {width} | {cells} |")


if __name__ == "__main__":
    main()
