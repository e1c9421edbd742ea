"""Spills, bank conflicts and wasted sectors of the kernel that each workload gets by default.

    python -m benchmarks.default_configs resnet50 model.onnx --gpu a100 [--shape NAME=1x128] [--cast float16]

Registers and spills are ptxas's. Conflicts and sectors are the emulator's model of the PTX. None of this is a time.
"""

import click

import tcsched
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.complete import describe
from tcsched._runtime.emulated import emulate
from tcsched._runtime.kernel import Kernel
from tcsched._tools.cli.common import cast_option, gpu_option, print_table, shape_option, targets_argument
from tcsched._tools.targets import ModelOptions, workloads_of
from tcsched._workloads.samples import sample_inputs

SECTOR_BYTES = 32


def memory_figures(kernel: Kernel) -> tuple[int, float]:
    """The bank conflicts of the whole kernel, and the share of the bytes in fetched sectors that it uses."""
    counters = [run.counters for run in emulate(kernel, sample_inputs(kernel.workload, exact=True)).runs]
    reads = [line for each in counters for line in each.lines if line.opcode.startswith(("ld.global", "cp.async"))]
    used = sum(line.global_bytes for line in reads) / (SECTOR_BYTES * sum(line.global_sectors for line in reads))
    return sum(each.bank_conflicts for each in counters), used


@click.command(help=__doc__)
@targets_argument
@gpu_option
@shape_option
@cast_option
@click.option("--template", help="Take this template's own defaults, rather than the strategy's choice.")
def main(targets: tuple[str, ...], gpu: str, shapes: tuple[str, ...], cast: str | None, template: str | None) -> None:
    rows = []
    for workload, _ in workloads_of(targets, resolve_gpu(gpu), ModelOptions(shapes, cast=cast)):
        kernel = tcsched.build(str(workload), gpu, {"template": template} if template else None)
        conflicts, used = memory_figures(kernel)
        registers, local = kernel.resources.registers, kernel.resources.stack_bytes + kernel.resources.spill_bytes
        rows.append((workload, describe(kernel.config), registers, local, conflicts, f"{used:.1%}"))
    print_table(("workload", "config", "registers", "stack + spill bytes", "bank conflicts", "sector use"), rows)


if __name__ == "__main__":
    main()
