"""The instructions that a convolution's producer runs for one K tile, counted in the SASS.

    python -m benchmarks.conv_producers [--gpu h100] [--batch 32]

Each of ResNet-50's convolutions that TMA can load is built with the cost model's best config that does so, and with its
best that gathers. A gather is run by 128 threads, and TMA's loop by one. It exits 1 if a target is missed.
"""

import sys
from collections.abc import Iterator

import click

import tcsched
from benchmarks.sass import count_cubin, innermost_loops
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.complete import describe
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._runtime.kernel import Kernel
from tcsched._tools.cli.common import print_table
from tcsched._workloads.gemm.pixel_boxes import BY_TMA, GATHER
from tcsched._workloads.spec import as_workload
from tcsched._workloads.suites import SUITES

MOST_INSTRUCTIONS = 60
SUITE_OF_BATCH = {"1": "resnet50-ohwi", "32": "resnet50-batch32-ohwi"}


def producer_instructions(kernel: Kernel) -> int:
    """The length of the loop that waits for a stage and fills it."""
    listing = count_cubin(kernel.cubin).instructions
    loops = innermost_loops(listing, lambda body: {"UTMALDG", "SYNCS"} <= {one.family for one in body})
    return max(len(loop) for loop in loops if not any(one.family == "UTMASTG" for one in loop))


def rows(gpu: str, batch: str) -> Iterator[tuple[object, ...]]:
    for workload in dict.fromkeys(as_workload(spec) for spec, _ in SUITES[SUITE_OF_BATCH[batch]]):
        configs = legal_configs(workload, resolve_gpu(gpu))
        if not any(config.get("window_copy") == BY_TMA for config in configs):
            continue
        ranked = sorted(zip(rank(workload, resolve_gpu(gpu), configs), configs, strict=True), key=lambda pair: pair[0])
        best = [next(pair for pair in ranked if pair[1].get("window_copy") == copy) for copy in (GATHER, BY_TMA)]
        gathered, by_tma = (producer_instructions(tcsched.build(workload, gpu, config)) for _, config in best)
        shape = str(workload).partition(":")[2].partition(",kernel_layout")[0]
        estimates = " -> ".join(f"{seconds * 1e6:.1f}" for seconds, _ in best)
        verdict = "met" if by_tma <= MOST_INSTRUCTIONS else "missed"
        yield gpu, shape, f"{gathered} -> {by_tma}", estimates, describe(ranked[0][1]), verdict


@click.command(help=__doc__)
@click.option("--gpu", "gpus", multiple=True, type=click.Choice(["h100", "b200"]), default=["h100", "b200"])
@click.option("--batch", "batches", multiple=True, type=click.Choice(list(SUITE_OF_BATCH)), default=["32"])
def main(gpus: tuple[str, ...], batches: tuple[str, ...]) -> None:
    table = [row for gpu in gpus for batch in batches for row in rows(gpu, batch)]
    print_table(("GPU", "convolution", "gathered -> by TMA", "estimated µs", "first choice", "target"), table)
    sys.exit(any(row[-1] == "missed" for row in table))


if __name__ == "__main__":
    main()
