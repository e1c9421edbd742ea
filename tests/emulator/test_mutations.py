"""Every barrier, wait, fence and bounds predicate of every template is needed, or is harmless for a stated reason.

A new template joins by adding cases. `pytest -s` prints the verdicts.
"""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Failed
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched.emulator import KernelFault
from tests.emulator.mutants import mutants, mutants_between_blocks, next_opcodes, next_uses_of_shared_memory

WARPS = {"block_m": 32, "block_n": 32, "block_k": 32, "warps_m": 2, "warps_n": 1, "stages": 3, "split_k": 1}
WARPGROUPS = {"block_m": 128, "block_n": 64, "warps_m": 8, "stages": 2, "split_k": 1}
TENSOR_MEMORY = {"template": "tcgen05", "block_m": 128, "block_n": 96, "warps_n": 1, "stages": 2, "split_k": 1}
# The last tile of each dimension is nearly empty, so that bounds matter, and K takes every stage more than once.
DENSE = "dense:m=33,n=40,k=200,epilogue=bias"
BATCH = "batch_matmul:b=2,m=33,n=40,k=264,epilogue=bias,dynamic=b+m+n+k"
CONV = "conv2d:n=1,h=3,w=11,ci=24,co=40,kernel=3,pad=1"
ATTENTION = "attention:b=1,heads=2,kv_heads=1,seq_q=17,seq_kv=81,head_dim=24"
CACHE = "attention:b=1,heads=1,seq_q=33,seq_kv=209,head_dim=24,causal=bottom_right,window=100,lengths=1,starts=1"
FLASH = {"template": "flash", "block_m": 32, "block_n": 16, "warps": 2, "split_k": 1}
SPECIALIZED = {"stages": 2, "split_k": 1}
CASES = {
    "flash": (ATTENTION + ",mask=bool", "a100", {**FLASH, "stages": 3}),
    "flash with one stage, causal": (
        "attention:b=1,heads=1,seq_q=33,seq_kv=81,head_dim=24,causal=bottom_right",
        "a100",
        {**FLASH, "stages": 1},
    ),
    "flash with a window and a soft cap": (
        "attention:b=1,heads=1,seq_q=33,seq_kv=161,head_dim=24,causal=bottom_right,window=90,soft_cap=3",
        "a100",
        {**FLASH, "stages": 2},
    ),
    "flash with split keys, merged by the last block": (ATTENTION, "a100", {**FLASH, "stages": 2, "split_k": 2}),
    "flash over a cache, with split keys": (CACHE, "a100", {**FLASH, "stages": 2, "split_k": 2}),
    "flash_wgmma with two consumers": (
        "attention:b=1,heads=1,seq_q=129,seq_kv=65,head_dim=24",
        "h100",
        {"template": "flash_wgmma", **SPECIALIZED, "block_m": 128, "block_n": 16},
    ),
    "flash_wgmma with gathered queries and a mask": (
        "attention:b=1,heads=3,kv_heads=1,seq_q=22,seq_kv=50,head_dim=24,mask=bool",
        "h100",
        {"template": "flash_wgmma", **SPECIALIZED, "block_m": 64, "block_n": 16},
    ),
    "flash_wgmma with a padding mask": (
        "attention:b=1,heads=3,kv_heads=1,seq_q=43,seq_kv=193,head_dim=24,mask=bool,mask_axes=bk",
        "h100",
        {"template": "flash_wgmma", **SPECIALIZED, "block_m": 128, "block_n": 32},
    ),
    "flash_tcgen05 with two consumers": (
        "attention:b=1,heads=1,seq_q=257,seq_kv=128,head_dim=16,scale=1",
        "b200",
        {"template": "flash_tcgen05", **SPECIALIZED, "block_m": 256, "block_n": 32},
    ),
    "flash_tcgen05 with one consumer and gathered queries": (
        "attention:b=1,heads=3,kv_heads=1,seq_q=43,seq_kv=128,head_dim=24,scale=1",
        "b200",
        {"template": "flash_tcgen05", **SPECIALIZED, "block_m": 128, "block_n": 32},
    ),
    "grouped": (
        "conv2d:n=1,h=7,w=7,ci=24,co=24,groups=6,kernel=3x1,pad=1x0,epilogue=bias+residual",
        "a100",
        {"template": "grouped", "block_m": 64, "block_groups": 8, "warps": 2, "stages": 3},
    ),
    "wmma with cp.async": (DENSE, "a100", {"template": "wmma", **WARPS}),
    "wmma through registers": (CONV, "t4", {"template": "wmma", **WARPS, "stages": 2}),
    "wmma with split-K": (DENSE, "t4", {"template": "wmma", **WARPS, "stages": 2, "split_k": 3}),
    "mma": (DENSE, "a100", {"template": "mma", **WARPS}),
    "mma with split-K by the last block": (CONV, "a100", {"template": "mma", **WARPS, "split_k": 2}),
    "mma through registers, with a residual": (
        "dense:m=17,n=24,k=67,epilogue=residual",
        "a100",
        {"template": "mma", **WARPS, "block_n": 16, "block_k": 16},
    ),
    "mma in int8": (
        "dense:m=33,n=48,k=400,dtype=int8",
        "a100",
        {"template": "mma", **WARPS, "block_k": 64},
    ),
    "mma with a gate, and a norm of run-time rows": (
        "dense:m=3,n=40,k=200,norm=rms(1e-05)+rounded,epilogue=bias,gate=silu,dynamic=m",
        "a100",
        {"template": "mma", **WARPS, "block_m": 16, "block_k": 64, "warps_m": 1, "warps_n": 2},
    ),
    "mma_packed": (
        "dense:m=17,n=33,k=288,weight_dtype=uint4,block=32,zero_point=packed,epilogue=bias",
        "a100",
        {"template": "mma_packed", **WARPS, "block_k": 64},
    ),
    "mma_packed with run-time rows and split-K by the last block": (
        "dense:m=3,n=33,k=424,weight_dtype=int8,block=424,dynamic=m",
        "h100",
        {"template": "mma_packed", **WARPS, "block_m": 16, "block_k": 64, "warps_m": 1, "warps_n": 2, "split_k": 2},
    ),
    "mma_packed on sm_75, with fragments in the stage": (
        "dense:m=13,n=33,k=208,weight_dtype=int4,block=128,zero_point=packed",
        "t4",
        {"template": "mma_packed", **WARPS, "block_m": 16, "block_k": 64, "warps_m": 1, "warps_n": 2, "stages": 2},
    ),
    "wgmma with TMA": ("dense:m=129,n=72,k=328,epilogue=scale+bias", "h100", {"template": "wgmma", **WARPGROUPS}),
    "wgmma in ping-pong, with a residual": (
        "dense:m=257,n=72,k=136,epilogue=scale+bias+residual",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "tiles_in_flight": 2},
    ),
    "wgmma with three consumers and an odd width": (
        "dense:m=193,n=120,k=136,epilogue=scale+bias+residual",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 192, "block_n": 112, "warps_m": 12},
    ),
    "wgmma with cp.async": (
        "conv2d:n=1,h=3,w=43,ci=24,co=72,kernel=3,pad=1",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "stages": 3},
    ),
    "wgmma in ping-pong, with split-K by the last block": (
        "dense:m=257,n=40,k=328,epilogue=bias",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "tiles_in_flight": 2, "split_k": 2},
    ),
    "tcgen05 with split-K by the last block": (
        "dense:m=384,n=72,k=328,epilogue=bias",
        "b200",
        {**TENSOR_MEMORY, "split_k": 2},
    ),
    "tcgen05 with TMA": ("dense:m=129,n=200,k=200,epilogue=bias,out=float32", "b200", TENSOR_MEMORY),
    "tcgen05 with cp.async": (
        "conv2d:n=1,h=3,w=43,ci=24,co=200,kernel=3,pad=1,kernel_layout=OHWI,epilogue=residual",
        "b200",
        {**TENSOR_MEMORY, "block_n": 128, "warps_n": 2},
    ),
    "wgmma in a cluster": (
        "dense:m=129,n=72,k=200,epilogue=scale+bias",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "cluster_m": 2},
    ),
    "wgmma in a cluster, in ping-pong with cp.async": (
        "conv2d:n=1,h=3,w=43,ci=24,co=72,kernel=3,pad=1",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "tiles_in_flight": 2, "cluster_m": 2},
    ),
    "wgmma with two blocks on an SM": (
        "dense:m=65,n=72,k=200,epilogue=scale+bias",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "blocks_per_sm": 2},
    ),
    "tcgen05 in a cluster": (
        "dense:m=257,n=104,k=136,epilogue=bias,out=float32",
        "b200",
        {**TENSOR_MEMORY, "cluster_m": 2},
    ),
    "wgmma with a conv by TMA": (
        "conv2d:n=2,h=10,w=18,ci=64,co=72,kernel=2,stride=2,pad=1,epilogue=scale+bias+residual",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "window_copy": 2},
    ),
    "tcgen05 with a conv by TMA": (
        "conv2d:n=1,h=9,w=17,ci=64,co=104,kernel=3x1,pad=1x0,kernel_layout=OHWI,epilogue=bias+gelu,out=float32",
        "b200",
        {**TENSOR_MEMORY, "window_copy": 2},
    ),
    "wmma with run-time extents": (BATCH, "t4", {"template": "wmma", **WARPS, "stages": 2, "split_k": 2}),
    "mma with run-time extents": (BATCH, "a100", {"template": "mma", **WARPS, "split_k": 2}),
    "mma with a run-time image": (CONV + ",dynamic=n+h+w", "a100", {"template": "mma", **WARPS}),
    "wgmma with run-time extents": (
        "dense:m=257,n=56,k=328,dynamic=m+n+k",
        "h100",
        {"template": "wgmma", **WARPGROUPS, "block_m": 64, "warps_m": 4, "tiles_in_flight": 2, "split_k": 2},
    ),
    "tcgen05 with run-time extents": ("dense:m=129,n=200,k=200,epilogue=bias,dynamic=m+n+k", "b200", TENSOR_MEMORY),
}
SLOW = {"tcgen05 with TMA", "wgmma with three consumers and an odd width", "mma through registers, with a residual"}
SLOW |= {case for case in CASES if "run-time" in case or "cache" in case or case.startswith(("flash_", "mma_packed"))}
SLOW |= {case for case in CASES if "cluster" in case or "conv by TMA" in case or "two blocks" in case}
SLOW |= {case for case in CASES if "last block" in case and not case.startswith(("mma", "flash"))}


def build(case):
    kernel = tcsched.build(*CASES[case])
    if not kernel.program.launches[0].is_persistent:
        return kernel
    # One persistent block takes all the tiles, so that it has to reuse its buffers.
    # With counters there are two. Those cases have an odd number of tiles, so each block has one part of every tile.
    return kernel.with_first_launch(grid=(2 if kernel.program.counters else kernel.launches[0].cluster, 1, 1))


def bytes_moved(emulation, *opcodes):
    return sum(
        line.global_bytes for run in emulation.runs for line in run.counters.lines if line.opcode.startswith(opcodes)
    )


def why_harmless(mutant, original, mutated):
    """The reason why a mutant that raised no fault and changed no output is right on a GPU too, if there is one."""
    if mutant.kind == "bounds":
        if bytes_moved(mutated, "st", "wmma.store") != bytes_moved(original, "st", "wmma.store"):
            return None
        if bytes_moved(mutated, "") == bytes_moved(original, ""):
            return "the predicate holds for every thread at this shape"
        return "the extra loads stay inside the tensor, and their values reach no output"
    is_read_wait = mutant.kind.endswith("bulk.wait_group.read") or (
        mutant.kind == "bar.warp.sync" and re.search(r"wait_group\.read 0;[^;]*$", mutant.original[: mutant.start])
    )
    if is_read_wait and "cp.async.bulk.wait_group 0;" in mutant.original:
        return "each tile ends with a wait for all of its stores, and with a barrier"
    if mutant.kind in ("bar.sync", "bar.arrive") and re.match(r"\S+ %", mutant.original[mutant.start : mutant.end]):
        return "attention's consumers take turns only for speed" if "bar.arrive" in mutant.original else None
    is_pairs_wait = mutant.kind == "mbarrier.try_wait" and "cta_group::2" in mutant.original
    if is_pairs_wait and not next_opcodes(mutant, r"tcgen05|cp\.async|mbarrier\.arrive"):
        return "the epilogue waits for a later commit. Like CUTLASS, the kernel does not count on their order"
    uses = next_uses_of_shared_memory(mutant)
    if not uses and mutant.kind.removeprefix("short ").startswith(("bar.warp.sync", "cp.async.wait")):
        return "the thread never touches shared memory again"
    if mutant.kind == "bar.warp.sync" and all(".sync.aligned" in use for use in uses):
        return "the next access is a .sync.aligned one, which waits for the warp's lanes by itself"
    if mutant.kind.startswith("tcgen05.wait::ld") and next_opcodes(mutant, r"tcgen05\.(?:wait|fence)") == {
        "tcgen05.wait"
    }:
        return (
            "the ISA orders a load before its registers' uses, and another wait comes before the columns are released"
        )
    return None


def verdict(run, mutant, original):
    """`run` emulates a PTX text."""
    try:
        mutated = run(mutant.ptx)
    except KernelFault as fault:
        return f"caught: {fault.kind}"
    except Failed:
        return "caught: outputs left unwritten"
    if np.array_equal(mutated.output, original.output):
        reason = why_harmless(mutant, original, mutated)
        return reason and f"harmless: {reason}"
    # A load of the wrong element is no fault in itself. A missing wait must be one, whatever the values.
    return "caught: wrong result" if mutant.kind == "bounds" else None


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES])
def test_each_mutant_is_caught_or_harmless(case):
    kernel = build(case)
    inputs = sample_inputs(kernel.workload, exact=True)
    original = emulate(kernel, inputs)
    assert mismatch(kernel.workload, inputs, original.output, exact=True) is None

    def run(ptx):
        return emulate(replace(kernel, ptx=ptx), inputs, threads=1)

    launched = {launch.name for launch in kernel.launches}
    between_blocks = [each for each in mutants_between_blocks(kernel.ptx) if each.kind == "cluster barrier"]
    tried = [each for each in mutants(kernel.ptx) + between_blocks if each.function in launched]
    verdicts = {each: verdict(run, each, original) for each in tried}
    assert [str(mutant) for mutant, found in verdicts.items() if not found] == []
    print(f"\n{case}: {dict(Counter(verdicts.values()))}")

    # The reasons must stay the exception, for bounds and for synchronization alike.
    for is_bounds in (True, False):
        caught = [
            found.startswith("caught") for mutant, found in verdicts.items() if (mutant.kind == "bounds") == is_bounds
        ]
        assert sum(caught) > len(caught) / 2


def test_every_template_has_a_case():
    assert set(TEMPLATES) == {config["template"] for _, _, config in CASES.values()}
