"""Each compiler's kernel for one workload at one tile, as a record that tcsched can check and time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.peers.cutlass_conv import conv_op, cutlass_conv
from benchmarks.peers.cutlass_gemm import cutlass_gemm, gemm_op
from benchmarks.peers.dlight_gemm import dlight_gemm
from benchmarks.peers.kernel import PeerKernel
from benchmarks.peers.triton_attention import triton_attention
from benchmarks.peers.triton_gemm import triton_gemm
from tcsched._cuda.binary import Resources
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._kernels.build import build_kernel
from tcsched._kernels.configs.complete import complete_config
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import Launch, Program
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload

WARP_SPECIALIZED = {90: "wgmma", 100: "tcgen05"}  # our template, by compute capability


@dataclass(frozen=True)
class Tile:
    block: tuple[int, int, int]
    warps: tuple[int, int]
    stages: int

    def __str__(self) -> str:
        return "×".join(map(str, self.block))


@dataclass(frozen=True)
class Entrant:
    name: str
    cubin: bytes
    kernel: Kernel | None  # None if it can only be read, not launched


def entrants(workload: Workload, gpu: Gpu, tile: Tile, *, warp_specialized: bool, timed: bool) -> Iterator[Entrant]:
    """Those that use wgmma or tcgen05, as our `warp_specialized` templates do, or else mma.sync or wmma."""
    for template in (WARP_SPECIALIZED[gpu.capability],) if warp_specialized else ("mma", "wmma"):
        keys = ("block_m", "block_n", "block_k", "warps_m", "warps_n", "stages", "split_k")
        config = {"template": template, **dict(zip(keys, (*tile.block, *tile.warps, tile.stages, 1), strict=True))}
        kernel = build_kernel(workload, gpu, complete_config(workload, gpu, config))
        yield Entrant(f"tcsched {template}", kernel.cubin, kernel)
    options = {"dtype": workload.dtype, "tile": tile.block, "stages": tile.stages}
    options["half_output"] = workload.out == "float16"
    if not warp_specialized:
        warp_tile = (tile.block[0] // tile.warps[0], tile.block[1] // tile.warps[1])
        yield from _cutlass(workload, gpu, {**options, "warp_tile": warp_tile, "arch": gpu.arch}, timed=timed)
    if not isinstance(workload, Matmul):
        return
    options.update(capability=gpu.capability, warps=tile.warps[0] * tile.warps[1])
    # Triton always takes wgmma or tcgen05 where it can, so it has no entry among the others there.
    if warp_specialized == (gpu.capability in WARP_SPECIALIZED):
        for name in ("Triton", "Triton, TMA") if warp_specialized else ("Triton",):
            peer = triton_gemm((workload.m, workload.n, workload.k), tma="TMA" in name, **options)
            yield _of_peer(name, peer, workload, gpu)
    if workload.dtype == "float16" and not warp_specialized:
        yield _dlight(workload, gpu)


def attention_entrants(
    workload: Attention, gpu: Gpu, tile: Tile, *, warp_specialized: bool = False
) -> Iterator[Entrant]:
    """The tile is queries × keys × head size, and its warps are those that do the softmax."""
    options = {"warps": tile.warps[0], "stages": tile.stages}
    template = f"flash_{WARP_SPECIALIZED[gpu.capability]}" if warp_specialized else "flash"
    config = {"template": template, "block_m": tile.block[0], "block_n": tile.block[1], "split_k": 1, **options}
    if warp_specialized:
        del config["warps"]
    kernel = build_kernel(workload, gpu, config)
    yield Entrant(f"tcsched {template}", kernel.cubin, kernel)
    peer = triton_attention(workload, capability=gpu.capability, tile=tile.block[:2], **options)
    theirs = _of_peer("Triton", peer, workload, gpu)
    # A check reads the tile from the config.
    yield replace(theirs, kernel=replace(theirs.kernel, config={**config, "template": theirs.name}))


def _cutlass(workload: Workload, gpu: Gpu, options: dict[str, Any], *, timed: bool) -> Iterator[Entrant]:
    is_conv = isinstance(workload, Conv)
    yield Entrant("CUTLASS", (conv_op if is_conv else gemm_op)(**options).shipped_cubin(), None)
    if not is_conv:
        peer = cutlass_gemm((workload.m, workload.n, workload.k), **options)
        yield _of_peer("CUTLASS, fixed shape", peer, workload, gpu)
    elif timed:  # each takes ten seconds to compile, and has much the same main loop as the shipped one
        yield _of_peer("CUTLASS, fixed shape", cutlass_conv(workload, **options), workload, gpu)


def _dlight(dense: Matmul, gpu: Gpu) -> Entrant:
    program = dlight_gemm(dense, gpu)
    binary = compile_cuda(program.source, gpu.arch)
    return _launchable("dlight, own tile", binary.ptx, binary.cubin, program.launches[0], dense, gpu)


def _of_peer(name: str, peer: PeerKernel, workload: Workload, gpu: Gpu) -> Entrant:
    launch = Launch(peer.name, peer.grid, (peer.threads, 1, 1), peer.shared_bytes, peer.launch_args)
    return _launchable(name, peer.ptx, peer.cubin, launch, workload, gpu)


def _launchable(name: str, ptx: str, cubin: bytes, launch: Launch, workload: Workload, gpu: Gpu) -> Entrant:
    kernel = Kernel(
        workload=workload,
        gpu=gpu,
        config={"template": name, "split_k": 1},
        origin="given",
        program=Program("", (launch,)),
        ptx=ptx,
        cubin=cubin,
        resources=Resources(0, 0, 0),  # the benchmark reads these from the cubin
    )
    return Entrant(name, cubin, kernel)
