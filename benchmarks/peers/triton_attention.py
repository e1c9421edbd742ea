"""Fused attention in Triton, compiled ahead of time, with the savings that our kernel has.

The shape is compiled in, the scale joins the exponent's FMA, and only tiles at an edge compare indices. Unlike ours, it
spends nothing on huge scores.
"""

# Triton reads annotations as part of a kernel's signature, so its tensors have none.
# ruff: noqa: ANN001, ANN201

import math
from dataclasses import replace

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from benchmarks.peers.kernel import PeerKernel
from tcsched._runtime.program import Pointer
from tcsched._workloads.attention.workload import TOP_LEFT, Attention

_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def take_keys(
    state,
    q,
    k,
    v,
    mask,
    rows,
    first,
    end,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASK: tl.constexpr,
    AT_EDGE: tl.constexpr,
):
    maximum, total, output = state
    keys = tl.arange(0, TILE[1])
    offsets = (first + keys)[:, None] * SIZES[2] + tl.arange(0, SIZES[2])[None, :]
    k, v = k + offsets, v + offsets
    for start in range(first, end, TILE[1]):
        key = tl.multiple_of(start, TILE[1]) + keys
        exists = key < SIZES[1] if AT_EDGE else tl.full((TILE[1],), True, tl.int1)
        scores = tl.dot(q, tl.load(k, exists[:, None], 0).T)
        if MASK == "bool":
            scores = tl.where(tl.load(mask + key, exists, 0)[None, :] != 0, scores, -float("inf"))
        if AT_EDGE:
            scores = tl.where(key[None, :] <= rows[:, None] if CAUSAL else exists[None, :], scores, -float("inf"))
        raised = tl.maximum(maximum, tl.max(scores, 1) * (SCALE * _LOG2_E))
        weights, decay = tl.exp2(scores * (SCALE * _LOG2_E) - raised[:, None]), tl.exp2(maximum - raised)
        maximum, total = raised, total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(tl.float16), tl.load(v, exists[:, None], 0), output * decay[:, None])
        k += TILE[1] * SIZES[2]
        v += TILE[1] * SIZES[2]
    return maximum, total, output


@triton.jit
def attention(
    q,
    k,
    v,
    mask,
    out,
    HEADS: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASK: tl.constexpr,
):
    QUERIES: tl.constexpr = SIZES[0]
    KEYS: tl.constexpr = SIZES[1]
    WIDTH: tl.constexpr = SIZES[2]
    first_row, head = tl.program_id(0) * TILE[0], tl.program_id(1)
    rows = first_row + tl.arange(0, TILE[0])
    offsets, exists = (head * QUERIES + rows)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], rows[:, None] < QUERIES
    tensors = (
        tl.load(q + offsets, exists, 0),
        k + head * KEYS * WIDTH,
        v + head * KEYS * WIDTH,
        mask + head // HEADS * KEYS,
    )
    maximum = tl.full((TILE[0],), _FLOAT32_MIN, tl.float32)
    state = maximum, tl.zeros((TILE[0],), tl.float32), tl.zeros((TILE[0], WIDTH), tl.float32)
    edge = (first_row if CAUSAL else KEYS) // TILE[1] * TILE[1]
    state = take_keys(state, *tensors, rows, 0, edge, SIZES, TILE, SCALE, CAUSAL, MASK, False)
    if CAUSAL or KEYS % TILE[1]:
        end = tl.minimum(first_row + TILE[0], KEYS) if CAUSAL else KEYS
        state = take_keys(state, *tensors, rows, edge, end, SIZES, TILE, SCALE, CAUSAL, MASK, True)
    tl.store(out + offsets, state[2] * tl.where(state[1] == 0, 0, 1 / state[1])[:, None], exists)


def triton_attention(
    workload: Attention, *, capability: int, tile: tuple[int, int], warps: int, stages: int
) -> PeerKernel:
    """For self-attention on plain tensors, which may be causal, or have a bool mask of each sequence's keys."""
    length, width = workload.seq_kv, workload.head_dim
    plain = Attention(b=workload.b, heads=workload.heads, seq_q=length, seq_kv=length, head_dim=width)
    if workload not in (plain, replace(plain, causal=TOP_LEFT), replace(plain, mask="bool", mask_axes="bk")):
        raise ValueError(f"the Triton kernel does not compute {workload}")
    signature = {"q": "*fp16", "k": "*fp16", "v": "*fp16", "mask": "*i8", "out": "*fp16"}
    constants = {
        "HEADS": workload.heads,
        "SIZES": (length, length, width),
        "TILE": tile,
        "SCALE": workload.score_scale,
        "CAUSAL": bool(workload.causal),
        "MASK": workload.mask,
    }
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = triton.compiler.ASTSource(attention, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    # The last two are Triton's scratch memory. Like a mask that is not there, they are never read.
    names = "q", "k", "v", "mask" if workload.mask else "out", "out", "out", "out"
    return PeerKernel(
        name=compiled.metadata.name,
        ptx=compiled.asm["ptx"],
        cubin=compiled.asm["cubin"],
        grid=(triton.cdiv(length, tile[0]), workload.b * workload.heads, 1),
        threads=32 * compiled.metadata.num_warps,
        shared_bytes=compiled.metadata.shared,
        launch_args=tuple(map(Pointer, names)),
    )
