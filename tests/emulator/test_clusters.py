"""Clusters, distributed shared memory, multicast and pairs of blocks, in hand-written PTX."""

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched.emulator import KernelFault, launch
from tcsched.emulator._run import run
from tests.emulator import test_tcgen05 as tcgen05
from tests.emulator.support import kernel, per_thread, registers, small_integers, wait_for

MEET = "barrier.cluster.arrive; barrier.cluster.wait;"
MEET_RELAXED = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
MEET_AT_EXIT = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
INIT_FENCE = "fence.mbarrier_init.release.cluster;"
# %r0 is the rank, %r1 the next block's, %r2 this thread's word, and %r3 and %r4 that word and the mbarrier over there.
PROLOGUE = """
    mov.u32 %r0, %cluster_ctarank; add.u32 %r1, %r0, 1; rem.u32 %r1, %r1, %cluster_nctarank;
    mad.lo.u32 %r2, %t, 4, %s; mapa.shared::cluster.u32 %r3, %r2, %r1; mapa.shared::cluster.u32 %r4, %s, %r1;
    mad.lo.u32 %r5, %ctaid.x, 64, %t; mad.wide.u32 %d0, %r5, 4, %a0; mad.wide.u32 %d1, %r5, 4, %a1;
    ld.global.u32 %r6, [%d0];"""
PUBLISH = "ld.shared.u32 %r7, [%r2]; st.global.u32 [%d1], %r7;"


def set_up(count):
    return f"@%first mbarrier.init.shared.b64 [%s+256], {count}; {INIT_FENCE} {MEET_RELAXED}"


# Each passes a block's 64 words on, by this many blocks.
PASSING = {
    "load": (
        -1,
        f"st.shared.u32 [%r2], %r6; {MEET} ld.shared::cluster.u32 %r7, [%r3]; st.global.u32 [%d1], %r7; {MEET_AT_EXIT}",
    ),
    "generic load": (
        -1,
        f"""st.shared.u32 [%r2], %r6; {MEET} cvt.u64.u32 %d2, %r2; cvta.shared.u64 %d2, %d2; mapa.u64 %d2, %d2, %r1;
        ld.u32 %r7, [%d2]; st.global.u32 [%d1], %r7; {MEET_AT_EXIT}""",
    ),
    "store": (1, f"{MEET_RELAXED} st.shared::cluster.u32 [%r3], %r6; {MEET} {PUBLISH}"),
    "atomic": (
        1,
        f"""st.shared.u32 [%r2], 0; {MEET} red.shared::cluster.add.u32 [%r3], %r6;
        barrier.cluster.arrive.release; barrier.cluster.wait.acquire; {PUBLISH}""",
    ),
    "remote arrive": (
        1,
        f"""{set_up(64)} st.shared::cluster.u32 [%r3], %r6;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r4+256]; {wait_for("%s+256")} {PUBLISH}""",
    ),
    "fenced arrive": (
        1,
        f"""{set_up(64)} st.shared::cluster.u32 [%r3], %r6; fence.acq_rel.cluster;
        mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%r4+256]; {wait_for("%s+256")} {PUBLISH}""",
    ),
    "async store": (
        1,
        f"""{set_up(1)} @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+256], 256;
        st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r3], %r6, [%r4+256];
        {wait_for("%s+256")} {PUBLISH}""",
    ),
    "bulk copy": (
        1,
        f"""{set_up(1)} @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+256], 256;
        @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r4], [%d0], 256, [%r4+256];
        {wait_for("%s+256")} {PUBLISH}""",
    ),
}
MULTICAST = f"""{set_up(1)} @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+256], 256;
    or.b32 %r8, %r0, %t; setp.eq.u32 %p1, %r8, 0; mov.b16 %h0, 3;
    @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [%s], [%d0], 256, [%s+256], %h0;
    {wait_for("%s+256")} {PUBLISH}"""
BODIES = {name: body for name, (_, body) in PASSING.items()} | {"multicast": MULTICAST}


def pass_words(body, size, **options):
    words = np.arange(2 * size * 64, dtype=np.uint32).reshape(2, size, 64)
    out = np.zeros_like(words)
    shape = {"grid": 2 * size, "cluster": size, "block": 64, "shared_bytes": 264}
    return words, out, run(kernel(PROLOGUE + body), args=[words, out], **shape, **options)


@pytest.mark.parametrize("size", [1, 2, 3, 16])
@pytest.mark.parametrize("name", PASSING)
def test_blocks_pass_words_around_their_cluster(name, size):
    shift, body = PASSING[name]
    words, out, _ = pass_words(body, size)
    np.testing.assert_array_equal(out, np.roll(words, shift, 1))


def test_a_multicast_fills_each_block_and_reads_once():
    words, out, result = pass_words(MULTICAST, 2)
    np.testing.assert_array_equal(out, words[:, [0, 0]])
    assert result.counters.l2_read_bytes == words.nbytes + words[:, 0].nbytes  # the prologue loads every word


BROKEN = {
    "no barrier before a load": ("load", MEET, MEET_RELAXED, "race", "no barrier since .* of rank"),
    "an exit while a peer reads": ("load", MEET_AT_EXIT, "", "race", "may have exited"),
    "an exit after arriving only": ("load", MEET_AT_EXIT, "barrier.cluster.arrive;", "race", "may have exited"),
    "a store before the peer starts": ("store", MEET_RELAXED, "", "race", "has started"),
    "a block's barrier": ("store", MEET, "bar.sync 0;", "race", "no barrier since"),
    "a relaxed barrier": ("atomic", "arrive.release", "arrive.relaxed", "race", "atomically"),
    "a local load of a peer's address": ("load", "ld.shared::cluster", "ld.shared", "out of bounds", "shared::cta"),
    "a rank outside the cluster": ("load", "%r3, %r2, %r1", "%r3, %r2, 2", "out of bounds", "none of the cluster's"),
    "two arrivals": ("load", MEET, "barrier.cluster.arrive;" + MEET, "bad operand", "again"),
    "a wait with no arrival": ("load", MEET, "barrier.cluster.wait;", "deadlock", "block of rank 1"),
    "an mbarrier that is not published": ("remote arrive", INIT_FENCE, "", "race", "no barrier since"),
    "a relaxed arrive": ("remote arrive", "release.cluster.shared", "relaxed.cluster.shared", "race", "no barrier"),
    "a fence of one block": ("fenced arrive", "acq_rel.cluster", "acq_rel.cta", "race", "no barrier"),
    "an arrive that nobody awaits": (
        "remote arrive",
        f"{wait_for('%s+256')} {PUBLISH}",
        "",
        "race",
        "may have exited",
    ),
    "no wait for an async store": ("async store", wait_for("%s+256"), "", "race", "shared address"),
    "an async store's own mbarrier": ("async store", "%r6, [%r4+256]", "%r6, [%s+256]", "bad operand", "mbarrier"),
    "a copy's own mbarrier": ("bulk copy", "256, [%r4+256]", "256, [%s+256]", "bad operand", "cannot signal"),
    "a multicast before the set-up": ("multicast", MEET_RELAXED, "bar.sync 0;", "race", "has started"),
    "a multicast that misses a block": ("multicast", "%h0, 3", "%h0, 1", "deadlock", "256 bytes"),
    "a multicast past the cluster": ("multicast", "%h0, 3", "%h0, 7", "bad operand", "mask 0x7"),
    "an exit before a multicast lands": ("multicast", f"{wait_for('%s+256')} {PUBLISH}", MEET, "race", "nobody has"),
    "unwritten words of a peer": ("load", "st.shared.u32 [%r2], %r6;", "", "unwritten shared memory", "depends"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_rule_is_a_fault(name):
    body, right, wrong, kind, words = BROKEN[name]
    ptx = PROLOGUE + BODIES[body]
    assert right in ptx
    arguments = {"grid": 2, "cluster": 2, "block": 64, "shared_bytes": 264}
    with pytest.raises(KernelFault, match=words) as caught:
        launch(kernel(ptx.replace(right, wrong)), args=[np.arange(128, dtype="u4"), np.zeros(128, "u4")], **arguments)
    assert caught.value.kind == kind


def test_the_special_registers_place_a_block_in_its_cluster():
    vectors = [
        f"%{name}.{axis}" for name in ("clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid") for axis in "xyz"
    ]
    names = [*vectors, "%cluster_ctarank", "%cluster_nctarank", "%r1", "%r2"]
    body = """mad.lo.u32 %r0, %ctaid.z, %nctaid.y, %ctaid.y; mad.lo.u32 %r0, %r0, %nctaid.x, %ctaid.x;
        mad.wide.u32 %d0, %r0, 64, %a0; getctarank.shared::cluster.u32 %r1, %s;
        selp.u32 %r2, 1, 0, %is_explicit_cluster;"""
    body += " ".join(f"st.global.u32 [%d0+{4 * n}], {name};" for n, name in enumerate(names))
    out = np.zeros((4, 9, 2, len(names)), np.uint32)
    launch(kernel(body, 1), grid=(2, 9, 4), cluster=(2, 3, 2), block=1, args=[out])
    for z, y, x in np.ndindex(out.shape[:3]):
        rank = x + 2 * (y % 3) + 6 * (z % 2)
        assert out[z, y, x].tolist() == [0, y // 3, z // 2, 1, 3, 2, x, y % 3, z % 2, 2, 3, 2, rank, 12, rank, 1]


def test_a_sample_of_blocks_runs_their_whole_clusters():
    shift, body = PASSING["load"]
    words, out, result = pass_words(body, 4, blocks=[5, 6])
    assert (result.blocks_run, result.blocks_total) == (4, 8) and not out[0].any()
    np.testing.assert_array_equal(out[1], np.roll(words[1], shift, 0))


def with_directive(directive):
    return kernel("st.volatile.global.u32 [%a0], %cluster_nctarank;", 1).replace(") {", f") {directive} {{", 1)


@pytest.mark.parametrize(
    ("directive", "grid", "cluster", "words"),
    [
        ("", 3, 2, "whole number of clusters"),
        ("", 17, 17, "1 to 16 blocks"),
        ("", 2, 0, "1 to 16 blocks"),
        (".explicitcluster", 2, None, "must give a cluster"),
        (".reqnctapercluster 2", 4, 4, "differs"),
        (".reqnctapercluster 1, 2", 2, None, "whole number of clusters"),
        (".maxclusterrank 2", 4, 4, "maxclusterrank"),
    ],
)
def test_a_cluster_must_fit_the_grid_and_the_kernel(directive, grid, cluster, words):
    with pytest.raises(KernelFault, match=f"launch limits: .*{words}"):
        launch(with_directive(directive), grid=grid, cluster=cluster, block=1, args=[np.zeros(1, np.uint32)])


def test_a_kernel_may_name_its_own_cluster():
    size = np.zeros(1, np.uint32)
    launch(with_directive(".explicitcluster .reqnctapercluster 2, 3"), grid=(2, 6), block=1, args=[size])
    assert size == 6
    with pytest.raises(Refused, match="cluster must be"):
        launch(with_directive(""), grid=2, cluster=2.0, block=1, args=[size])


COLUMNS = 64
LAST_MEETING = f"{tcgen05.BEFORE} {MEET} {tcgen05.AFTER}"
PAIR_COMMIT = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%s+8], %h0;"


def pair_matmul(rows):
    """Returns the PTX, what each block copies into its shared memory, and the product."""
    a, b = small_integers((rows, 16), "float16"), small_integers((COLUMNS, 16), "float16", 1)
    images = np.zeros((2, 128 * 48), np.uint8)
    for operand, at in ((a, 0), (b, tcgen05.B_AT - tcgen05.A_AT)):
        for image, half in zip(images, np.split(operand, 2), strict=True):
            image[at : at + half.nbytes] = np.frombuffer(tcgen05.core_matrices(half, False)[0], np.uint8)
    copies = " ".join(f"st.shared.v4.b32 [%r193+{tcgen05.A_AT + 4 * n}], {registers(n, 4)};" for n in (0, 4, 8))
    columns = COLUMNS * rows // 256
    body = f"""mov.u32 %r194, %cluster_ctarank; mad.wide.u32 %a0, %r194, {128 * 48}, %a0;
    mad.wide.u32 %a1, %r194, {512 * columns}, %a1; setp.lt.u32 %p1, %t, 32;
    @%first mbarrier.init.shared.b64 [%s+8], 1; {INIT_FENCE} {MEET_RELAXED}
    @%p1 tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%s], 64;
    {per_thread("ld", "%a0", 0, 12)} mad.lo.u32 %r193, %t, 48, %s; {copies} fence.proxy.async; bar.sync 0;
    barrier.cluster.arrive.release; barrier.cluster.wait;
    ld.shared.b32 %r190, [%s]; and.b32 %r191, %t, 96; mad.lo.u32 %r191, %r191, 65536, %r190;
    or.b32 %r195, %r194, %t; setp.eq.u32 %p2, %r195, 0; mov.b16 %h0, 3;
    {tcgen05.descriptor("%d1", tcgen05.A_AT, 128, 256)} {tcgen05.descriptor("%d2", tcgen05.B_AT, 128, 256)}
    @%p2 tcgen05.mma.cta_group::2.kind::f16 [%r190], %d1, %d2, {tcgen05.instruction_descriptor(m=rows, n=COLUMNS)}, 0;
    @%p2 {PAIR_COMMIT} {wait_for("%s+8")} {tcgen05.AFTER}
    tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {registers(0, columns)}, [%r191]; {tcgen05.WAIT_LD}
    {per_thread("st", "%a1", 0, columns)} {LAST_MEETING}
    @%p1 tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r190, 64;"""
    return kernel(body), images, a.astype(float) @ b.T


def run_pair(ptx, images, size, cluster=2):
    out = np.zeros(size, np.float32)
    return out, launch(ptx, grid=2, cluster=cluster, block=128, args=[images, out], shared_bytes=8192)


@pytest.mark.parametrize("rows", [128, 256])
def test_a_pair_multiplies_both_blocks_operands(rows):
    ptx, images, product = pair_matmul(rows)
    out, counters = run_pair(ptx, images, product.size)
    # With 64 rows a block, the last 64 lanes hold the right half of the columns.
    out = out.reshape(2, 2, 64, -1).transpose(0, 2, 1, 3) if rows == 128 else out
    np.testing.assert_array_equal(out.reshape(product.shape), product)
    assert counters.macs == product.size * 16


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("barrier.cluster.arrive.release; barrier.cluster.wait;", "", "race: "),
        ("fence.proxy.async;", "", "missing fence: "),
        ("%h0, 3", "%h0, 1", "deadlock: "),
        (LAST_MEETING, f"{tcgen05.BEFORE} bar.sync 0; {tcgen05.AFTER}", "race: writes or frees"),
        (MEET_RELAXED, "", "race: allocates for a pair"),
        ("@%p1 tcgen05.dealloc", "setp.lt.and.u32 %p1, %r194, 1, %p1; @%p1 tcgen05.dealloc", "deadlock: "),
        (str(tcgen05.instruction_descriptor(m=256, n=64)), str(tcgen05.instruction_descriptor(m=64)), "an M other"),
    ],
)
def test_a_pair_that_breaks_a_rule_is_a_fault(right, wrong, words):
    ptx, images, product = pair_matmul(256)
    assert right in ptx
    with pytest.raises(KernelFault, match=words):
        run_pair(ptx.replace(right, wrong), images, product.size)


def test_a_pair_needs_a_cluster():
    ptx, images, product = pair_matmul(256)
    with pytest.raises(KernelFault, match="launch limits: cta_group::2"):
        run_pair(ptx, images, product.size, cluster=None)
