"""Data crosses between blocks only by a release and an acquire, and between launches only by griddepcontrol.wait."""

import itertools

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched.emulator import KernelFault, Stream, launch
from tcsched.emulator._run import run
from tests.emulator.support import kernel, wait_for

BLOCKS = 6
STORE = "st.global.u32 [%d0], %r0;"
ARRIVE = "@%first atom.acq_rel.gpu.global.add.u32 %r1, [%a1], 1;"
RELAXED = ARRIVE.replace("acq_rel", "relaxed")
# Each block stores 64 numbers. The last to arrive adds them up, and clears the counter for the next launch.
LAST_BLOCK_ADDS = f"""
    mad.lo.u32 %r0, %ctaid.x, 64, %t; mad.wide.u32 %d0, %r0, 4, %a0; {STORE}
    bar.sync 0; {ARRIVE} @%first st.shared.u32 [%s], %r1; bar.sync 1;
    ld.shared.u32 %r1, [%s]; setp.ne.u32 %p1, %r1, {BLOCKS - 1}; @%p1 exit;
    mad.wide.u32 %d1, %t, 4, %a0; mov.u32 %r2, 0;
    {" ".join(f"ld.global.u32 %r3, [%d1+{256 * block}]; add.u32 %r2, %r2, %r3;" for block in range(BLOCKS))}
    st.global.u32 [%d1], %r2; @%first st.global.u32 [%a1], 0;"""
BY_TMA = """mad.lo.u32 %r4, %t, 4, %s; st.shared.u32 [%r4+16], %r0; fence.proxy.async; bar.sync 2;
    @%first cp.async.bulk.global.shared::cta.bulk_group [%d0], [%s+16], 256; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0;"""
RIGHT = {
    "acq_rel": ("", ""),
    "one thread's fences": (ARRIVE, f"fence.acq_rel.gpu; {RELAXED} fence.sc.sys;"),
    "a release and a fence": (ARRIVE, ARRIVE.replace("acq_rel", "release") + "fence.acquire.gpu;"),
    "a fence before the barrier": (f"bar.sync 0; {ARRIVE}", f"membar.gl; bar.sync 0; {RELAXED} membar.gl;"),
    "a finished TMA store": (STORE, BY_TMA + "cp.async.bulk.wait_group 0;"),
    "garbage that is thrown away": (STORE, STORE + "ld.shared.u32 %r9, [%s+8];"),
}
WRONG = {
    "relaxed": (ARRIVE, RELAXED, "no release and acquire"),
    "no acquire": ("acq_rel", "release", "no release and acquire"),
    "no release": ("acq_rel", "acquire", "no release and acquire"),
    "one block's scope": ("acq_rel.gpu", "acq_rel.cta", r"atom\.acq_rel\.cta"),
    "a cluster's scope": ("acq_rel.gpu", "acq_rel.cluster", r"atom\.acq_rel\.cluster"),
    "no fence before": (ARRIVE, f"{RELAXED} fence.acq_rel.gpu;", "no release and acquire"),
    "no fence after": (ARRIVE, f"fence.acq_rel.gpu; {RELAXED}", "no release and acquire"),
    "one block's fences": (ARRIVE, f"fence.acq_rel.cta; {RELAXED} fence.acq_rel.cta;", "no release and acquire"),
    "no barrier before the release": ("bar.sync 0;", "", "no release and acquire"),
    "a store after the release": ("bar.sync 1;", "bar.sync 1;" + STORE, "no release and acquire"),
    "a non-coherent load": ("ld.global.u32", "ld.global.nc.u32", r"ld\.global\.nc is only for"),
    "a TMA store that has only been read": (STORE, BY_TMA, r"without \.read"),
    "every block clears the counter": ("bar.sync 1;", "bar.sync 1; @%first st.global.u32 [%a1], %r0;", "writes"),
}


def add_blocks(right, other, threads):
    assert right in LAST_BLOCK_ADDS
    partials, counter = np.zeros((BLOCKS, 64), np.uint32), np.zeros(1, np.uint32)
    ptx = kernel(LAST_BLOCK_ADDS.replace(right, other))
    run(ptx, grid=BLOCKS, block=64, args=[partials, counter], shared_bytes=272, threads=threads)
    return partials[0], counter[0]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", RIGHT)
def test_the_last_block_may_read_what_the_others_released(name, threads):
    totals, counter = add_blocks(*RIGHT[name], threads)
    np.testing.assert_array_equal(totals, np.arange(BLOCKS * 64).reshape(BLOCKS, 64).sum(0))
    assert counter == 0


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", WRONG)
def test_data_that_crosses_without_a_release_and_an_acquire_is_a_race(name, threads):
    right, wrong, words = WRONG[name]
    with pytest.raises(KernelFault, match=f"(?s)^race between blocks: .*{words}"):
        add_blocks(right, wrong, threads)


def test_garbage_that_reaches_a_store_is_found_in_a_block_with_atomics():
    with pytest.raises(KernelFault, match="unwritten shared memory"):
        add_blocks(STORE, "ld.shared.u32 %r0, [%s+8];" + STORE, 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_of_flags_orders_its_ends_only_if_no_link_is_relaxed(seed):
    """Each block waits for the flag of the one before. Only the first and the last touch the value."""
    generator = np.random.default_rng(seed)
    links = generator.integers(1, 6)
    releases, acquires = generator.random((2, links)) < 0.85
    body = "setp.eq.u32 %p1, %ctaid.x, 0; @%p1 st.global.u32 [%a0], 7;"
    for link, (release, acquire) in enumerate(zip(releases, acquires, strict=True)):
        body += f"""setp.eq.u32 %p1, %ctaid.x, {link}; setp.eq.u32 %p2, %ctaid.x, {link + 1};
        @%p1 st.{"release" if release else "relaxed"}.gpu.global.u32 [%a1+{4 * link}], 1;
        {{ again: @%p2 ld.{"acquire" if acquire else "relaxed"}.gpu.global.u32 %r0, [%a1+{4 * link}];
        setp.eq.and.u32 %p3, %r0, 0, %p2; @%p3 bra again; }}"""
    body += "@%p2 ld.global.u32 %r0, [%a0]; @%p2 st.global.u32 [%a0+4], %r0;"
    values = np.zeros(2, np.uint32)
    arguments = {"grid": int(links) + 1, "block": 1, "args": [values, np.zeros(links, np.uint32)]}
    if releases.all() and acquires.all():
        launch(kernel(body), **arguments)
        assert values.tolist() == [7, 7]
    else:
        with pytest.raises(KernelFault, match=r"race between blocks: reads .* block \(0, 0, 0\) writes"):
            launch(kernel(body), **arguments)


def test_a_cluster_barrier_orders_global_memory_within_its_cluster_alone():
    body = """mad.wide.u32 %d0, %ctaid.x, 4, %a0; st.global.u32 [%d0], %ctaid.x;
        barrier.cluster.arrive; barrier.cluster.wait;
        xor.b32 %r0, %ctaid.x, {other}; mad.wide.u32 %d0, %r0, 4, %a0; ld.global.u32 %r0, [%d0];
        mad.wide.u32 %d1, %ctaid.x, 4, %a1; st.global.u32 [%d1], %r0;"""
    values, out = np.zeros((2, 4), np.uint32)
    launch(kernel(body.format(other=1)), grid=4, cluster=2, block=1, args=[values, out])
    assert out.tolist() == [1, 0, 3, 2]
    for wrong in (body.format(other=2), body.format(other=1).replace("arrive", "arrive.relaxed")):
        with pytest.raises(KernelFault, match="race between blocks"):
            launch(kernel(wrong), grid=4, cluster=2, block=1, args=[values, out])


STEPS = {
    "wait": "griddepcontrol.wait;",
    "signal": "griddepcontrol.launch_dependents;",
    **{f"read_{name}": f"ld.global.u32 %r0, [%a0+{4 * at}];" for at, name in enumerate("xy")},
    **{f"nc_{name}": f"ld.global.nc.u32 %r0, [%a0+{4 * at}];" for at, name in enumerate("xy")},
    **{f"write_{name}": f"st.global.u32 [%a0+{4 * at}], 1;" for at, name in enumerate("xy")},
}


def launch_chain(text):
    """Launches are parted by `>` if the second is programmatic, and by `|` if not."""
    stream, words = Stream(), np.zeros(2, np.uint32)
    for group in text.split("|"):
        for steps, programmatic in zip(
            group.split(">"), itertools.chain([False], itertools.repeat(True)), strict=False
        ):
            ptx = kernel(" ".join(STEPS[step] for step in steps.split()), 1)
            launch(ptx, grid=1, block=1, args=[words], stream=stream, programmatic=programmatic)


@pytest.mark.parametrize(
    "chain",
    [
        "signal write_x > wait read_x",
        "signal read_x > wait write_x",
        "signal write_x read_y > nc_y read_y wait",  # y is a weight
        "signal write_x > write_y",
        "read_x > write_x",  # with no signal, all the blocks have exited
        "signal write_x | nc_x",
        "signal write_x > wait signal > nc_x",
        "signal write_x > wait > read_x",
        "signal write_x > signal wait > wait read_x",
        "signal write_x > signal | signal > read_x",
    ],
)
def test_a_launch_may_touch_what_no_running_launch_contests(chain):
    launch_chain(chain)


@pytest.mark.parametrize(
    ("chain", "words"),
    [
        ("signal write_x > read_x wait", "reads offset 0 .* writes, before griddepcontrol.wait"),
        ("write_y > read_y", "reads offset 4 .* writes, before"),
        ("signal write_x > write_x wait", "writes .* writes, before"),
        ("signal read_x > write_x wait", "writes .* reads, before"),
        ("signal write_x > wait nc_x", "by ld.global.nc"),
        ("signal write_x > signal wait > read_x wait", "before griddepcontrol.wait"),
        ("signal read_x > signal wait > write_x wait", "before griddepcontrol.wait"),
        ("signal write_x > signal wait > wait nc_x", "by ld.global.nc"),
        ("signal write_x > write_y > wait read_x", "a launch between the two has no griddepcontrol.wait"),
    ],
)
def test_touching_an_earlier_launchs_bytes_too_soon_is_a_race(chain, words):
    with pytest.raises(KernelFault, match=f"race between launches: .*{words}"):
        launch_chain(chain)


@pytest.mark.parametrize(
    "meeting",
    [
        "bar.sync 0;",
        f"""@%first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%a0], 16, [%s+16];
        {wait_for("%s+16")}""",
    ],
)
def test_one_warps_wait_covers_the_warps_that_wait_for_it(meeting):
    body = """@%first mbarrier.init.shared.b64 [%s+16], 1; bar.sync 1;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+16], 16; @%first griddepcontrol.wait;
        {} setp.eq.u32 %p1, %t, 32; @%p1 st.global.u32 [%a0], 2;"""

    def overwrite(meeting):
        stream, words = Stream(), np.zeros(4, np.uint32)
        launch(kernel(STEPS["write_x"], 1), grid=1, block=1, args=[words], stream=stream)
        shape = {"grid": 1, "block": 64, "shared_bytes": 24}
        launch(kernel(body.format(meeting), 1), args=[words[:]], **shape, stream=stream, programmatic=True)
        return words[0]

    assert overwrite(meeting) == 2
    with pytest.raises(KernelFault, match="race between launches"):
        overwrite("")


def test_a_programmatic_launch_needs_its_stream():
    with pytest.raises(Refused, match="stream must be"):
        launch(kernel("", 1), grid=1, block=1, args=[0], programmatic=True)
