"""What GEMM kernels do around their main loops, counted in the SASS. None of this is a time.

    python -m benchmarks.around_main_loop [--only steps] [--gpu a100]

It exits 1 if a target is missed.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import click

import tcsched
from benchmarks.sass import Instruction, count_cubin, stall_cycles
from tcsched._cuda.gpus import WARP
from tcsched._kernels.configs.rank import describe_kernels
from tcsched._kernels.cost.occupancy import occupancy_of
from tcsched._kernels.hardware import MMA_M
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import TensorMap
from tcsched._tools.cli.common import print_table
from tcsched._tools.inspect.facts import facts_of
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.suites import SUITES

Row: TypeAlias = tuple[str, object, bool | None]  # what was counted, its value, and whether that meets its target

MMA = {"template": "mma", "block_m": 128, "block_n": 128, "warps_m": 2, "warps_n": 2, "stages": 4, "split_k": 1}
WGMMA = {"template": "wgmma", "block_m": 128, "block_n": 256, "warps_m": 8, "stages": 3, "split_k": 1}
TCGEN05 = {"template": "tcgen05", "block_m": 128, "block_n": 256, "warps_n": 2, "stages": 3, "split_k": 1}
ONE_GROUP_A_BLOCK = {**MMA, "block_n": 16, "block_k": 32, "warps_n": 1, "stages": 2}  # mma's best estimate
TILES = {"a100": MMA, "h100": WGMMA}
STEP_TILES = {**TILES, "b200": TCGEN05}
OUTPUTS_OF_A_THREAD = 128  # with each of these tiles
SQUARE = "dense:m=4096,n=4096,k=4096"
STEM = "conv2d:n=32,h=224,w=224,ci=3,co=64,kernel=7,stride=2,pad=3"
CONV = "conv2d:n=32,h=14,w=14,ci=256,co=256,kernel=3,pad=1,kernel_layout=OHWI"
RESNEXT = "conv2d:n=32,h=56,w=56,ci=128,co=128,groups=32,kernel=3,pad=1,kernel_layout=OHWI,epilogue=bias+relu"
MORE_MODEL_SHAPES = (
    "dense:m=12288,n=3072,k=768,epilogue=bias+gelu",  # BERT-base, 32 sequences of 384 tokens
    "dense:m=128,n=768,k=3072,epilogue=bias+residual",  # and one of 128
    "dense:m=100352,n=384,k=96,epilogue=bias+gelu",  # ConvNeXt-T's first two stages, batch 32
    "dense:m=25088,n=768,k=192,epilogue=bias+gelu",
    RESNEXT,
)
MOST_INSTRUCTIONS = {"gelu": 12, "gelu_tanh": 12, "silu": 12, "requantize": 5, "requantize(-7)": 5}
# A narrower output takes fewer of these, which is no merit of the step's.
_NOT_ARITHMETIC = ("NOP", "STG", "STS", "STSM", "UTMA", "FENCE", "MEMBAR", "DEPBAR", "WARPSYNC", "BSSY", "BSYNC")


def instructions(kernel: Kernel) -> tuple[Instruction, ...]:
    return count_cubin(kernel.cubin).instructions


def count(listing: Sequence[Instruction], *families: str) -> int:
    return sum(instruction.family in families for instruction in listing)


def steps(gpu: str) -> Iterator[Row]:
    """The instructions that a step adds to a kernel, for each output."""

    def arithmetic(spec: str) -> int:
        listing = instructions(tcsched.build(spec, gpu, STEP_TILES[gpu]))
        return sum(not one.family.startswith(_NOT_ARITHMETIC) for one in listing)

    for step, most in MOST_INSTRUCTIONS.items():
        base = f"{SQUARE},dtype={'int8' if 'requantize' in step else 'float16'},epilogue=bias"
        each = (arithmetic(f"{base}+{step}") - arithmetic(base)) / OUTPUTS_OF_A_THREAD
        yield f"{step}: instructions an output", f"{each:.1f}", each <= most
    plain, gelu = (tcsched.build(f"{SQUARE},epilogue={steps}", gpu, STEP_TILES[gpu]) for steps in ("bias", "bias+gelu"))
    cycles = (stall_cycles(gelu.cubin) - stall_cycles(plain.cubin)) / OUTPUTS_OF_A_THREAD
    yield "gelu: a lone warp's cycles an output", f"{cycles:.1f}", None


def loops(gpu: str) -> Iterator[Row]:
    for spec in (SQUARE, f"{SQUARE},dtype=int8", *[CONV] * (gpu == "a100")):
        counts = count_cubin(tcsched.build(spec, gpu, TILES[gpu]).cubin)
        yield f"{spec}: other instructions per MMA", f"{counts.other_per_mma:.2f}", None
    loop = count_cubin(tcsched.build(STEM, gpu, {**MMA, "block_n": 64, "block_k": 32, "stages": 2}).cubin).loop
    after_loads = loop[max(index for index, one in enumerate(loop) if one.family == "LDG") :]
    hiding = after_loads[: next(index for index, one in enumerate(after_loads) if one.family == "STS")]
    yield "stem: MMAs between the last load and its store", count(hiding, "HMMA"), count(hiding, "HMMA") > 0
    for width in (112, 208) if gpu == "h100" else ():
        rounds = count(instructions(tcsched.build(SQUARE, gpu, {**WGMMA, "block_n": width})), "UTMASTG")
        yield f"wgmma, {width} wide: TMA stores of a warp", rounds, None


def groups(gpu: str) -> Iterator[Row]:
    """The instructions that all warps issue for ResNeXt-50's first 3×3 conv, whose groups have four channels."""

    def issued(kernel: Kernel) -> int:
        counts, config, launch = count_cubin(kernel.cubin), kernel.config, kernel.launches[0]
        depth = view_of(kernel.workload).shape[-1]
        trips = math.ceil(depth / config["block_k"]) if "block_k" in config else config["block_m"] // MMA_M
        each = sum(one.family != "NOP" for one in counts.instructions) + len(counts.loop) * (trips - 1)
        return each * math.prod(launch.grid) * math.prod(launch.block) // WARP

    before, now = (issued(tcsched.build(RESNEXT, gpu, config)) for config in (ONE_GROUP_A_BLOCK, None))
    yield "ResNeXt: millions of instructions, one group a block", f"{before / 1e6:.1f}", None
    yield "ResNeXt: millions of instructions, by default", f"{now / 1e6:.1f}", now <= before / 3


def requests_inputs_early(kernel: Kernel) -> bool:
    """Whether the epilogue loads nothing after the last MMA, or only what was prefetched before it."""
    listing = instructions(kernel)
    last_mma = max(index for index, one in enumerate(listing) if one.is_mma)
    return not count(listing[last_mma:], "LDG") or count(listing[:last_mma], "CCTL") > 0


def defaults(gpu: str) -> Iterator[Row]:
    """The kernels that the suites get with no log of the user's."""
    specs = dict.fromkeys(spec for suite in SUITES.values() for spec, _ in suite)
    offered = [spec for spec in specs if gpu in TILES or not spec.startswith("attention")]
    kernels = [tcsched.build(spec, gpu) for spec in dict.fromkeys((*offered, *MORE_MODEL_SHAPES))]

    def share(what: str, holds: Sequence[bool]) -> Row:
        return what, f"{sum(holds)} of {len(holds)}", all(holds)

    yield share("no spill", [kernel.resources.defect is None for kernel in kernels])
    modelled = [
        occupancy_of(describe_kernels(one.workload, one.gpu, [one.config]), one.gpu).blocks[0] for one in kernels
    ]
    fitting = [facts_of(kernel).blocks_per_sm for kernel in kernels]
    yield share("blocks an SM are as modelled", [a == b for a, b in zip(fitting, modelled, strict=True)])
    yield "fewer blocks an SM than modelled", sum(a < b for a, b in zip(fitting, modelled, strict=True)), None
    gemms = [kernel for kernel in kernels if kernel.workload.op != "attention"]
    fused = [kernel for kernel in gemms if kernel.workload.inputs[2:] and kernel.config.get("split_k", 1) == 1]
    if gpu in TILES:
        yield share("bias and residual are requested before the last MMA", list(map(requests_inputs_early, fused)))
    if gpu == "h100":
        residuals = [one for one in fused if one.config["template"] == "wgmma" and "residual" in str(one.workload)]
        maps = [[arg.tensor for arg in one.launches[0].args if isinstance(arg, TensorMap)] for one in residuals]
        yield share("wgmma reads the residual by TMA", ["residual" in tensors for tensors in maps])
    used = Counter(
        name for kernel in kernels for name, is_one in VARIANTS.get(gpu, {}).items() if is_one(kernel.config)
    )
    yield from ((f"shapes whose default has {name}", used[name], used[name] > 0) for name in VARIANTS.get(gpu, {}))


VARIANTS: dict[str, dict[str, Callable[[dict[str, int]], bool]]] = {
    "t4": {"split-K": lambda config: config.get("split_k", 1) > 1},
    "h100": {
        "ping-pong consumers": lambda config: config.get("tiles_in_flight", 1) > 1,
        "192 rows": lambda config: config.get("warps_m") == 12,
    },
}
SECTIONS = {"steps": steps, "loops": loops, "groups": groups, "defaults": defaults}
ONLY_SECTION = {"t4": "defaults", "b200": "steps"}


@click.command(help=__doc__)
@click.option(
    "--gpu", "gpus", multiple=True, type=click.Choice([*TILES, *ONLY_SECTION]), default=[*TILES, *ONLY_SECTION]
)
@click.option("--only", multiple=True, type=click.Choice(list(SECTIONS)), default=list(SECTIONS))
def main(gpus: tuple[str, ...], only: tuple[str, ...]) -> None:
    rows = [
        (gpu, *row)
        for gpu in gpus
        for name in only
        if ONLY_SECTION.get(gpu, name) == name
        for row in SECTIONS[name](gpu)
    ]
    verdicts = {True: "met", False: "missed", None: ""}
    print_table(("GPU", "count", "value", "target"), [(*row[:3], verdicts[row[3]]) for row in rows])
    sys.exit(any(row[3] is False for row in rows))


if __name__ == "__main__":
    main()
