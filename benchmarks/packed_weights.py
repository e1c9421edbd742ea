"""Counts of the kernels that dense with packed 4-bit weights gets by default, at 16 rows.

python -m benchmarks.packed_weights [--gpu a100] [--rows 16]

The instructions are those of the main loop's SASS. The bank conflicts and the bytes are the emulator's, for one block.
"""

from dataclasses import dataclass

import click

import tcsched
from benchmarks.sass import count_cubin
from tcsched._kernels.configs.complete import describe
from tcsched._kernels.hardware import MMA_M
from tcsched._kernels.templates.checks import is_turing
from tcsched._runtime.emulated import emulate
from tcsched._runtime.kernel import Kernel
from tcsched._workloads.samples import sample_inputs
from tcsched.emulator._arrays import lazy_random

FORMATS = {
    "MatMulNBits, MLC": "weight_dtype=uint4,block=32,zero_point=8",
    "packed zero points": "weight_dtype=uint4,block=32,zero_point=packed",
    "blocks of 128, packed zero points": "weight_dtype=uint4,block=128,zero_point=packed",
    "signed, by channel": "weight_dtype=int4,block=65536",
    "offsets": "weight_dtype=uint4,block=128,zero_point=8,offset=1",
    "float zero points": "weight_dtype=uint4,block=64,zero_point=float",
    "a norm": "weight_dtype=uint4,block=32,zero_point=8,norm=rms(1e-05)",
    "float32 scales": "weight_dtype=uint4,block=32,zero_point=8,scale_dtype=float32",
}
SHAPES = {"SmolLM2 QKV": (960, 576), "Llama-1B down": (2048, 8192), "Llama-8B gate and up": (28672, 4096)}
MOST_INSTRUCTIONS = 3  # for each weight, unless it is computed in float32, which alone takes 3.6
_WEIGHTS_IN_FRAGMENT = 4  # a lane's


@dataclass(frozen=True)
class Counts:
    instructions_per_weight: float
    registers: int
    local_accesses: int
    bank_conflicts: int


def count(kernel: Kernel) -> Counts:
    sass, config = count_cubin(kernel.cubin, kernel.launches[0].name), kernel.config
    mmas = sass.mmas / (2 if is_turing(kernel.gpu) else 1)  # its instruction takes half a fragment
    weights = mmas * _WEIGHTS_IN_FRAGMENT / (config["block_m"] // config["warps_m"] // MMA_M)
    inputs = sample_inputs(kernel.workload.at(), exact=True, make=lazy_random)
    first_block = emulate(kernel, inputs, blocks=lambda index, grid: [0]).runs[0]
    return Counts(len(sass.loop) / weights, sass.registers, sass.local_accesses, first_block.counters.bank_conflicts)


@click.command(help=__doc__)
@click.option("--gpu", "gpus", multiple=True, default=("a100", "h100"), show_default=True)
@click.option("--rows", default=16, show_default=True)
@click.option("--dynamic", is_flag=True, help="Read the number of rows at run time.")
def main(gpus: tuple[str, ...], rows: int, dynamic: bool) -> None:
    click.echo("| GPU | Format | Shape | Config | Instructions a weight | Registers | Spills | Bank conflicts |")
    click.echo("|---" * 8 + "|")
    misses = 0
    for gpu in gpus:
        for name, keys in FORMATS.items():
            for shape, (n, k) in SHAPES.items():
                kernel = tcsched.build(f"dense:m={rows},n={n},k={k},{keys}{',dynamic=m' * dynamic}", gpu)
                counts = count(kernel)
                is_long = "float32" not in keys and counts.instructions_per_weight > MOST_INSTRUCTIONS
                misses += is_long or counts.local_accesses > 0 or counts.bank_conflicts > 0
                click.echo(
                    f"| {gpu} | {name} | {shape} | {describe(kernel.config)} | {counts.instructions_per_weight:.2f} "
                    f"| {counts.registers} | {counts.local_accesses} | {counts.bank_conflicts} |"
                )
    if misses:
        raise click.ClickException(f"{misses} kernels miss a target.")


if __name__ == "__main__":
    main()
