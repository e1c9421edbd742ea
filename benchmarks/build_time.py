"""The CPU time of building one kernel, with an empty cache, for each template. It also shows the default wmma kernel.

Each template builds its default config for the distinct workloads of the suites, as many as `--count` allows, evenly
spaced. Importing TVM happens once a process, and is shown apart. The exit status is 1 if a target is missed.

python -m benchmarks.build_time [--count N] [--template NAME]
"""

import importlib
import os
import statistics
import sys
import tempfile
import time

import click

import tcsched
from benchmarks.around_main_loop import RESNEXT
from benchmarks.sass import count_cubin
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._tools.cli.common import print_table
from tcsched._workloads.spec import as_workload
from tcsched._workloads.suites import SUITES

MOST_MEDIAN_SECONDS = 1.5
MOST_OTHER_PER_MMA = 1.5
SQUARE = "dense:m=4096,n=4096,k=4096"


def build_seconds(template: str, count: int) -> tuple[str, list[float]]:
    gpu = GPUS[{"wgmma": "h100", "tcgen05": "b200"}.get(template, "a100")]
    specs = dict.fromkeys([*(spec for suite in SUITES.values() for spec, _ in suite), RESNEXT])
    accepted = [spec for spec in specs if TEMPLATES[template].accepts(as_workload(spec))]
    accepted = [spec for spec in accepted if TEMPLATES[template].why_not(as_workload(spec), gpu) is None]
    count = min(count, len(accepted))
    seconds = []
    for index in range(count):
        start = time.process_time()
        tcsched.build(accepted[index * len(accepted) // count], gpu.name, {"template": template})
        seconds.append(time.process_time() - start)
    return gpu.name, seconds


def wmma_square_is_lean() -> bool:
    kernel = tcsched.build(SQUARE, "a100", {"template": "wmma"})
    counts, resources = count_cubin(kernel.cubin), kernel.resources
    click.echo(
        f"wmma, {SQUARE} on a100: {counts.other_per_mma:.2f} other instructions per MMA "
        f"(at most {MOST_OTHER_PER_MMA}), {resources.stack_bytes} bytes of stack, {resources.spill_bytes} spilled"
    )
    return counts.other_per_mma <= MOST_OTHER_PER_MMA and resources.defect is None


@click.command(help=__doc__)
@click.option("--count", default=15, show_default=True, type=click.IntRange(min=1), help="Builds for each template.")
@click.option("--template", "templates", multiple=True, type=click.Choice(list(TEMPLATES)))
def main(count: int, templates: tuple[str, ...]) -> None:
    start = time.process_time()
    importlib.import_module("tcsched._kernels.templates.gemm.problem")
    click.echo(f"Importing TVM took {time.process_time() - start:.1f} s of CPU.")
    rows, met = [], True
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TCSCHED_CACHE_DIR"] = empty
        for template in templates or TEMPLATES:
            gpu, seconds = build_seconds(template, count)
            rows.append((template, gpu, len(seconds), f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}"))
            met = met and statistics.median(seconds) <= MOST_MEDIAN_SECONDS
        print_table(("template", "gpu", "builds", f"median CPU s (at most {MOST_MEDIAN_SECONDS})", "slowest"), rows)
        met = wmma_square_is_lean() and met
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
