"""Our main loops beside CUTLASS's, Triton's and dlight's, at the same tile. Needs the `peers` extra.

With no GPU this prints instruction counts for an A100, an H100 and a B200; they are not speed. With a GPU it compiles
for that one, and also checks and times each kernel, beside cuBLAS or cuDNN.

python -m benchmarks.peer_kernels [--only TEXT] [--json]
"""

import importlib.metadata
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from benchmarks.peers.entrants import WARP_SPECIALIZED, Entrant, Tile, attention_entrants, entrants
from benchmarks.sass import Instruction, KernelCounts, count_cubin, innermost_loops
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._cuda.gpus import GPUS, WARP, Gpu, resolve_gpu
from tcsched._runtime.check import check_kernel, large_inputs
from tcsched._runtime.emulated import emulate
from tcsched._runtime.gpu import open_device
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.staged import StagedKernel
from tcsched._runtime.vendor import time_vendor
from tcsched._tools.cli.common import print_json, print_table, tracker
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import as_workload

_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cutlass", "triton", "apache-tvm")
_SECONDS_TO_TIME = 0.3
# ResNet-50's 3×3 convolutions: the input's side, the channels and the stride.
_RESNET_CONVS = ((56, 64, 1), (56, 128, 2), (28, 128, 1), (28, 256, 2), (14, 256, 1), (14, 512, 2), (7, 512, 1))
_RESNET_BATCH = 32


@dataclass(frozen=True)
class Case:
    label: str
    spec: str
    tile: Tile
    gpu: str = "a100"  # whose instructions it uses

    @property
    def is_warp_specialized(self) -> bool:
        return GPUS[self.gpu].capability in WARP_SPECIALIZED


def attention_cases() -> Iterator[Case]:
    kinds = {"": (2048, ""), " causal": (2048, ",causal=1"), " masked": (2048, ",mask=bool,mask_axes=bk")}
    for width, warps in ((64, 4), (128, 8)):
        for kind, (length, keys) in {**kinds, " ragged": (2001, "")}.items():
            spec = f"attention:b=2,heads=16,seq_q={length},seq_kv={length},head_dim={width}{keys}"
            yield Case(f"attention {length}²×{width}{kind}", spec, Tile((128, 64, width), (warps, 1), 3))
            yield Case(f"Hopper attention {length}²×{width}{kind}", spec, Tile((128, 128, width), (8, 1), 2), "h100")
            yield Case(f"Blackwell attention {length}²×{width}{kind}", spec, Tile((128, 128, width), (4, 1), 2), "b200")


def cases() -> Iterator[Case]:
    yield from attention_cases()
    for dtype, block_k in (("float16", 32), ("int8", 64)):
        square = Tile((128, 128, block_k), (2, 2), 4)
        yield Case(f"dense 4096³ {dtype}", f"dense:m=4096,n=4096,k=4096,dtype={dtype}", square)
        if dtype == "float16":
            yield Case("dense 4000×4008×4040 float16", "dense:m=4000,n=4008,k=4040", square)
        for side, channels, stride in _RESNET_CONVS:
            image = f"n={_RESNET_BATCH},h={side},w={side},ci={channels},co={channels}"
            spec = f"conv2d:{image},kernel=3,pad=1,stride={stride},kernel_layout=OHWI,dtype={dtype}"
            tile = Tile((128, min(channels, 128), block_k), (2, 2), 4)
            yield Case(f"conv {side}²×{channels} stride {stride} {dtype}", spec, tile)
    for dtype, block_k in (("float16", 64), ("int8", 128)):
        for size in (4096, 8192):
            spec, block = f"dense:m={size},n={size},k={size},dtype={dtype}", (128, 256, block_k)
            yield Case(f"Hopper dense {size}³ {dtype}", spec, Tile(block, (8, 1), 3), "h100")
            yield Case(f"Blackwell dense {size}³ {dtype}", spec, Tile(block, (4, 1), 4), "b200")


def rows_of(case: Case, gpu: Gpu, *, timed: bool) -> Iterator[dict[str, Any]]:
    workload = as_workload(case.spec)
    heading = {"case": case.label, "gpu": gpu.name, "tile": str(case.tile)}
    if isinstance(workload, Attention):
        found = attention_entrants(workload, gpu, case.tile, warp_specialized=case.is_warp_specialized)
    else:
        found = entrants(workload, gpu, case.tile, warp_specialized=case.is_warp_specialized, timed=timed)
    for entrant in found:
        counts = count_cubin(entrant.cubin)
        if isinstance(workload, Attention) and case.is_warp_specialized:
            yield {
                **heading,
                "kernel": entrant.name,
                **_tile_of_keys(counts, case.tile),
                **_measured(entrant, workload, timed),
            }
            continue
        yield {
            **heading,
            "kernel": entrant.name,
            "other per MMA": round(counts.other_per_mma, 2) if counts.loop else None,
            "other": counts.others,
            "MMA": counts.mmas,
            "barriers": counts.barriers,
            "registers": counts.registers,
            "stack bytes": counts.stack_bytes,
            **({"bank conflicts": _bank_conflicts(entrant.kernel)} if isinstance(workload, Attention) else {}),
            **_measured(entrant, workload, timed),
        }
    if timed and (vendor := time_vendor(workload, budget_seconds=_SECONDS_TO_TIME)):
        yield {**heading, "tile": "its own", "kernel": vendor.library, **_speed(workload, vendor.timing.seconds)}


def _tile_of_keys(counts: KernelCounts, tile: Tile) -> dict[str, Any]:
    """What all of a block's warps run for a tile that needs no edge, both sides of each branch included.

    The warps of the softmax run one loop. Any other loop that issues MMAs or TMA loads is one warp's.
    """

    def loads(body: Sequence[Instruction]) -> bool:
        return any(each.family == "UTMALDG" for each in body)

    def others(body: Sequence[Instruction]) -> int:
        return sum(not each.is_mma for each in body)

    def is_softmax(body: Sequence[Instruction]) -> bool:
        return sum(each.opcode == "MUFU.EX2" for each in body) >= tile.block[0] * tile.block[1] // (
            WARP * tile.warps[0]
        )

    softmax = min(map(others, innermost_loops(counts.instructions, is_softmax)))
    issuing = 0 if is_softmax(counts.loop) else counts.others
    # Of the loops that load, the longest two stand for K's and V's.
    loading = sorted(map(others, innermost_loops(counts.instructions, loads)))[-2:]
    # ptxas serializes wgmma by waiting for each one, which makes more groups than the two matmuls.
    groups = sum(each.family == "HGMMA" and "gsb0" in each.operands for each in counts.loop)
    return {
        "other for a tile of keys": softmax * tile.warps[0] + issuing + sum(loading),
        "other": softmax,
        "MMA": counts.mmas,
        "serialized": "yes" if groups > 2 else "no",
        "registers": counts.registers,
        "stack bytes": counts.stack_bytes,
    }


def _bank_conflicts(kernel: Kernel) -> int:
    """Of the first block and the last, by the emulator's count. One of them has the most keys, and one any edge."""
    inputs = large_inputs(kernel.workload, exact=True)
    (run,) = emulate(kernel, inputs, blocks=lambda _, grid: [0, math.prod(grid) - 1]).runs
    return run.counters.bank_conflicts


def _measured(entrant: Entrant, workload: Workload, timed: bool) -> dict[str, Any]:
    if entrant.kernel is None or not timed:
        return {}
    check = check_kernel(entrant.kernel, "gpu")
    if check.failure:
        return {"check": str(check)}
    with StagedKernel(open_device(), entrant.kernel, large_inputs(workload, exact=False)) as staged:
        return {"check": "ok", **_speed(workload, staged.time(_SECONDS_TO_TIME).seconds)}


def _speed(workload: Workload, seconds: float) -> dict[str, Any]:
    return {"measured µs": round(seconds * 1e6, 1), "TFLOP/s": round(2 * workload.macs / seconds / 1e12, 1)}


def _gpu_with_a_clock() -> Gpu | None:
    try:
        return None if local_device().is_mock else resolve_gpu("local")
    except NoGpu:
        return None


@click.command(help=__doc__)
@click.option("--only", default="", help="Keep the cases whose label holds this text.")
@click.option("--json", "as_json", is_flag=True)
def main(only: str, as_json: bool) -> None:
    local = _gpu_with_a_clock()
    if local and local.capability < 80:
        click.echo(f"These kernels need sm_80, and {local} is {local.arch}, so none is timed.", err=True)
        local = None
    rows: list[dict[str, Any]] = []
    for case in tracker("Compiling")([case for case in cases() if only in case.label]):
        timed = local is not None and (local.capability == GPUS[case.gpu].capability or not case.is_warp_specialized)
        gpu = local if local and timed else GPUS[case.gpu]
        rows += rows_of(case, gpu, timed=timed)
    versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
    if as_json:
        print_json({"versions": versions, "rows": rows})
        return
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print_table(columns, ([row.get(column, "") for column in columns] for row in rows))
    click.echo("Counts are for one trip of one warp through the main loop. They are not speed.")
    click.echo(", ".join(f"{package} {version}" for package, version in versions.items()))


if __name__ == "__main__":
    main()
