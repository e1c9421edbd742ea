"""The bytes that a large GEMM requests from L2, with and without clusters.

    python -m benchmarks.l2_traffic [SPEC]

The cost model's best config with clusters is compared with the same tile without them, and with the best config without
them. The emulator runs the grid's first two blocks and counts their requests, which are then scaled to the whole
output. It models no cache, and none of this is a time.
"""

import sys

import click

import tcsched
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.complete import describe
from tcsched._kernels.configs.rank import rank
from tcsched._runtime.emulated import emulate
from tcsched._runtime.kernel import Config, Kernel
from tcsched._tools.cli.common import print_table
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tcsched.emulator._arrays import lazy_random

MOST_WITH_CLUSTERS = 0.75


def requested_bytes(kernel: Kernel) -> float:
    inputs = sample_inputs(kernel.workload, exact=True, make=lazy_random)
    emulation = emulate(kernel, inputs, blocks=lambda *_: [0, 1])
    (run,) = emulation.runs
    return run.counters.l2_read_bytes * emulation.output.size / run.written_count(emulation.output)


def best_config(spec: str, gpu: str, cluster: int) -> Config:
    configs = [each for each in tcsched.space(spec, gpu) if each.get("cluster_m") == cluster and each["split_k"] == 1]
    return configs[rank(as_workload(spec), resolve_gpu(gpu), configs).argmin()]


@click.command(help=__doc__)
@click.argument("spec", default="dense:m=4096,n=4096,k=4096")
def main(spec: str) -> None:
    rows, ratios = [], []
    for gpu in ("h100", "b200"):
        clustered = best_config(spec, gpu, cluster=2)
        same_tile = {key: value for key, value in clustered.items() if key not in ("cluster_m", "stages")}
        kernels = [tcsched.build(spec, gpu, each) for each in (clustered, same_tile, best_config(spec, gpu, cluster=1))]
        counts = list(map(requested_bytes, kernels))
        ratios += [counts[0] / count for count in counts[1:]]
        for kernel, count in zip(kernels, counts, strict=True):
            rate = 2 * kernel.workload.macs / tcsched.estimate(spec, gpu, kernel.config) / 1e12
            figures = f"{count / 1e6:,.0f}", f"{counts[0] / count:.2f}", f"{rate:,.0f}"
            rows.append((gpu, describe(kernel.config), *figures))
    print_table(("GPU", "config", "MB from L2", "the cluster's share", "estimated TFLOP/s"), rows)
    if max(ratios) > MOST_WITH_CLUSTERS:
        sys.exit(f"A cluster should request at most {MOST_WITH_CLUSTERS} of the bytes.")


if __name__ == "__main__":
    main()
