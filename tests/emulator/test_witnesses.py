"""Other compilers' kernels that use clusters and ordering are right in the emulator, and their mutants are not."""

import importlib
import re
from typing import Any, NamedTuple

import numpy as np
import pytest

from tcsched.emulator import KernelFault, Stream
from tests.emulator.mutants import mutants_between_blocks

pytestmark = pytest.mark.peers


class Case(NamedTuple):
    maker: str
    arguments: tuple[Any, ...]
    opcodes: tuple[str, ...]  # parts of those that it must run
    spare: int = 0  # how many of its barriers or waits another one covers
    closing: int = 0  # how many of its last cluster barriers keep a block alive for its peers


ROWS, COLUMNS, SQUARE, FOUR_ROWS = [[1, 0]], [[0, 1]], [[1, 0], [0, 1]], [[1, 0], [2, 0]]
MULTICAST = ("bytes.multicast::cluster", "barrier.cluster")
COMMITS = (*MULTICAST, "one.shared::cluster.multicast::cluster")
PAIR = ("2d.cta_group::2", "alloc.cta_group::2", "mma.cta_group::2", "commit.cta_group::2", "expect_tx.shared::cluster")
REMOTE_LOAD = ("mapa", "ld.shared::cluster")
# Gluon puts a cluster barrier before each reuse of shared memory and before the exit. After a multicast neither is
# needed, since each block waits for all that is written to it. A pair needs one of the two, before it frees.
CASES = {
    "multicast of B": Case("gluon.gemm", (90, ROWS), MULTICAST, 2),
    "multicast of A": Case("gluon.gemm", (90, COLUMNS, (64, 128)), MULTICAST, 2),
    "multicast of both": Case("gluon.gemm", (90, SQUARE), MULTICAST, 2),
    "multicast to four": Case("gluon.gemm", (90, FOUR_ROWS), MULTICAST, 2),
    "multicast to eight": Case("gluon.gemm", (90, [*SQUARE, [2, 0]]), MULTICAST, 2),
    "multicast of int8": Case("gluon.gemm", (90, COLUMNS, (64, 64), "int8"), MULTICAST, 2),
    "multicast to two warpgroups": Case("gluon.gemm", (90, ROWS, (128, 64), "float16", False, 8), MULTICAST, 2),
    "multicast commit": Case("gluon.gemm", (100, ROWS, (128, 64)), COMMITS, 2),
    "multicast commit to four": Case("gluon.gemm", (100, FOUR_ROWS, (128, 64)), COMMITS, 2),
    "pair": Case("gluon.gemm", (100, ROWS, (128, 64), "float16", True), PAIR, 2, 2),
    "pair of 256 columns": Case("gluon.gemm", (100, ROWS, (128, 256), "float16", True), PAIR, 2, 2),
    "pair of 128 rows": Case("gluon.gemm", (100, ROWS, (64, 128), "float16", True), PAIR, 2, 2),
    "pair of int8": Case("gluon.gemm", (100, ROWS, (128, 128), "int8", True), PAIR, 2, 2),
    "pairs that share A": Case("gluon.gemm", (100, SQUARE, (128, 64), "float16", True), PAIR + COMMITS, 2, 2),
    "pairs that share B": Case("gluon.gemm", (100, FOUR_ROWS, (128, 64), "int8", True), PAIR + COMMITS, 2, 2),
    "pair with A in tensor memory": Case("gluon.gemm_from_tensor_memory", (), (*PAIR, "tcgen05.st"), 1, 2),
    "remote loads": Case("gluon.exchanged", (2, "load"), REMOTE_LOAD, 0, 1),
    "remote loads by four": Case("gluon.exchanged", (4, "load"), REMOTE_LOAD, 0, 1),
    "remote stores": Case("gluon.exchanged", (4, "store"), ("st.shared::cluster",), 1),
    "async stores": Case("gluon.exchanged", (2, "async"), ("st.async",), 1),
    "async stores by four": Case("gluon.exchanged", (4, "async"), ("st.async",), 1),
    "sums over eight blocks": Case("gluon.row_sums", (8,), REMOTE_LOAD, 0, 1),
    "sums over sixteen blocks": Case("gluon.row_sums", (16,), REMOTE_LOAD, 0, 1),
    "maxima over two blocks": Case("triton.row_maxima", (2,), REMOTE_LOAD, 0, 1),
    "maxima over four blocks": Case("triton.row_maxima", (4,), REMOTE_LOAD, 0, 1),
    "remote atomics": Case("cuda.histogram", (3,), ("atom.shared::cluster", *REMOTE_LOAD), 0, 1),
    "last block adds on sm_80": Case("triton.split_k", (80, 3), ("acq_rel",)),
    "last block adds on sm_90": Case("triton.split_k", (90, 4), ("acq_rel",)),
    "last block adds on sm_100": Case("triton.split_k", (100, 2), ("acq_rel",)),
    "adding under a lock": Case("triton.split_k", (90, 3, True), ("acquire", "release")),
    "libcu++'s acq_rel": Case("cuda.last_block_adds", ("acq_rel",), ("acq_rel",)),
    "libcu++'s fences": Case("cuda.last_block_adds", ("one thread's fences",), ("fence.acq_rel.gpu",)),
    "__threadfence": Case("cuda.last_block_adds", ("every thread's fences",), ("atom.global",)),
    # It polls at two places, and blocks that run one after another never reach the second.
    "CUTLASS's semaphore": Case("cutlass.serial_split_k", (), ("acquire", "release"), 1),
    "4-D boxes on sm_90": Case("triton.convolution", (90, (8, 8)), ("4d.shared", "4d.global")),
    "4-D boxes on sm_100": Case("triton.convolution", (100, (4, 16)), ("4d.shared", "4d.global")),
    "5-D boxes": Case("triton.convolution", (100, (4, 4, 4)), ("5d.shared", "5d.global")),
    "attention by wgmma": Case("triton.attention", (90, 64), ("wgmma", "ex2")),
    "attention by tcgen05": Case("triton.attention", (100, 64), ("tcgen05.st", "f32x2"), 1),
    "packed arithmetic": Case("gluon.packed_arithmetic", (), ("add.f32x2", "sub.f32x2", "mul.f32x2", "fma.rn.f32x2")),
}
# A consumer tries each wait before it waits, and the last of the producer's closing waits covers the two before.
LONG_CASES = {
    "CUTLASS's cluster of 2 × 2": Case("cutlass.cluster_gemm", (2, 2), (*MULTICAST, "mapa", "griddepcontrol"), 4),
    "CUTLASS's cluster of 2 × 1": Case("cutlass.cluster_gemm", (2, 1), (*MULTICAST, "mapa", "griddepcontrol"), 4),
}
ALL_CASES = CASES | LONG_CASES
NAMES = [*CASES, *(pytest.param(name, marks=pytest.mark.full) for name in LONG_CASES)]


def make(maker, *arguments):
    module, function = maker.split(".")
    return getattr(importlib.import_module(f"tests.emulator.witnesses.{module}_kernels"), function)(*arguments)


def is_caught(witness, ptx):
    """A mutant that is not caught must still give the right result."""
    try:
        witness.check(ptx, threads=1)
    except KernelFault:
        return True
    return False


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_matches_numpy_and_its_mutants_are_caught(name):
    case = ALL_CASES[name]
    witness = make(case.maker, *case.arguments)
    executed = " ".join({line.opcode for line in witness.check().lines})
    assert [part for part in case.opcodes if part not in executed] == []

    mutants = mutants_between_blocks(witness.ptx)
    missed = [mutant for mutant in mutants if not is_caught(witness, mutant.ptx)]
    assert len(missed) <= case.spare, list(map(str, missed))
    assert {mutant.kind for mutant in missed} <= {mutant.kind for mutant in mutants if mutant not in missed}

    if case.closing:
        early_exit = witness.ptx
        for mutant in [mutant for mutant in mutants if mutant.kind == "cluster barrier"][: -case.closing - 1 : -1]:
            early_exit = early_exit[: mutant.start] + mutant.replacement + early_exit[mutant.end :]
        with pytest.raises(KernelFault, match=r"race: .*(may have exited|frees column|of the block of rank)"):
            witness.check(early_exit)


def test_attention_keeps_its_probabilities_in_registers_or_in_tensor_memory():
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]+\}, \{", make("triton.attention", 90, 64).ptx)
    assert re.search(r"tcgen05\.mma\S+ \[[^]]+\], \[", make("triton.attention", 100, 64).ptx)


def test_a_multicast_asks_l2_once_for_the_tile_that_blocks_share():
    shared_b, shared_both = (make("gluon.gemm", 90, split) for split in (ROWS, SQUARE))
    for witness in (shared_b, shared_both):
        a, b, _ = witness.arrays
        # Two clusters need each row, however many blocks they have.
        assert witness.check().l2_read_bytes == 2 * (a.nbytes + b.nbytes)


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize("launches_dependents_first", [False, True])
def test_a_chain_of_dependent_launches_needs_each_wait(capability, launches_dependents_first):
    layer = make("triton.layer", capability, launches_dependents_first)
    x, weights, _ = layer.arrays

    def chain(*kernels):
        stream, buffers = Stream(), [x.copy(), np.zeros_like(x)]
        for ptx in kernels:
            layer.launch([buffers[0], weights, buffers[1]], ptx, stream=stream, programmatic=True)
            buffers.reverse()
        return buffers[0]

    np.testing.assert_array_equal(chain(*[layer.ptx] * 3), x @ weights @ weights @ weights)
    with pytest.raises(KernelFault, match=r"race between launches: .* before griddepcontrol\.wait"):
        chain(layer.ptx, re.sub(r"griddepcontrol\.wait\s*;", "", layer.ptx))
    with pytest.raises(KernelFault, match=r"race between launches: .* by ld\.global\.nc"):
        chain(layer.ptx, layer.ptx.replace("ld.global.", "ld.global.nc."))
