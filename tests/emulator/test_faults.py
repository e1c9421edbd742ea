"""Each kernel here is right as written, and one small edit gives it the fault under test."""

import pickle

import numpy as np
import pytest

from tcsched._base.errors import Failed
from tcsched.emulator import KernelFault, launch
from tcsched.emulator._run import run
from tests.emulator.support import kernel, wait_for

# %r0 is the thread's own word of shared memory, %r1 that of a thread in another warp, and %r2 its neighbour's.
# %a0 and %a1 point at its own word of the input and the output.
PROLOGUE = """
    mad.lo.u32 %r0, %t, 4, %s; xor.b32 %r1, %r0, 128; xor.b32 %r2, %r0, 4; setp.lt.u32 %p0, %t, 32;
    mad.wide.u32 %a0, %t, 4, %a0; mad.lo.u32 %r9, %ctaid.x, 128, %t; mad.wide.u32 %a1, %r9, 4, %a1;
"""
COPY = "ld.global.u32 %r3, [%a0]; st.global.u32 [%a1], %r3;"
EXCHANGE = """
    st.shared.u32 [%r0], %t; bar.sync 1;
    ld.shared.u32 %r3, [%r1]; bar.sync 2;
    st.shared.u32 [%r0], %r3; bar.warp.sync -1;
    ld.shared.u32 %r3, [%r2]; st.global.u32 [%a1], %r3;"""
OVERWRITE = "st.shared.u32 [%r0], %t; bar.sync 0; st.shared.u32 [%r1], %t;"
HAND_OVER = """
    setp.ge.u32 %p1, %t, 64; @%p1 ret;
    @!%p0 st.shared.u32 [%r0], %t; @!%p0 bar.arrive 3, 64;
    @%p0 bar.sync 3, 64; @%p0 ld.shared.u32 %r3, [%r1];"""
UNUSED_GARBAGE = """
    @%p0 st.shared.u32 [%r0], 1; ld.shared.f32 %r3, [%r0]; max.f32 %r3, %r3, 0f3F800000;
    @%p0 st.global.u32 [%a1], %r3;"""
ASYNC_COPY = """
    cp.async.ca.shared.global [%r0], [%a0], 4; cp.async.commit_group;
    cp.async.ca.shared.global [%r0+512], [%a0], 4, 2; cp.async.commit_group;
    cp.async.wait_group 1; ld.shared.u32 %r3, [%r0]; bar.sync 0; ld.shared.u32 %r3, [%r1];"""
SIGNALLED_COPY = f"""
    @%first mbarrier.init.shared.b64 [%s+4096], 128; bar.sync 0;
    cp.async.ca.shared.global [%r0], [%a0], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [%s+4096];
    {wait_for("%s+4096")} ld.shared.u32 %r3, [%r1];"""
BULK = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_LOAD = f"""
    setp.eq.u32 %p1, %t, 1;
    @%p1 mbarrier.init.shared.b64 [%s+4096], 1; fence.mbarrier_init.release.cluster; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], 512;
    @%first {BULK} [%s], [%a0], 256, [%s+4096]; @%first {BULK} [%s+256], [%a0+256], 256, [%s+4096];
    {wait_for("%s+4096")} ld.shared.u32 %r3, [%r0];"""
BULK_STORE = """
    st.shared.u32 [%r0], %t; fence.proxy.async; bar.sync 0;
    @%first cp.async.bulk.global.shared::cta.bulk_group [%a1], [%s], 512; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0; bar.sync 1; st.shared.u32 [%r0], 0;"""
MMA_ASYNC = "wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r4, %r5}, %d0, %d0, 1, 1, 1, 0, 0;"
WGMMA = f"""
    st.shared.u32 [%r0], 0; fence.proxy.async; bar.sync 0; shr.u32 %r3, %s, 4; cvt.u64.u32 %d0, %r3;
    mov.b32 %r4, 0; mov.b32 %r5, 0; wgmma.fence.sync.aligned; {MMA_ASYNC}
    wgmma.commit_group.sync.aligned; mov.b32 %r6, %r4; wgmma.wait_group.sync.aligned 0; add.u32 %r4, %r6, 1;
    wgmma.fence.sync.aligned; /* again */ {MMA_ASYNC}
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; /* done */ bar.sync 1; st.shared.u32 [%r0], 1;"""
COUNT = """
    st.shared.u32 [%r0], 0; bar.sync 1; red.shared.add.u32 [%r1], 1; red.shared.add.u32 [%r0], 1; bar.sync 2;
    ld.shared.u32 %r3, [%r0]; bar.sync 3; setp.eq.u32 %p1, %t, 32; @%p1 red.shared.add.u32 [%r1], 1;"""
LOOP = "mov.u32 %r3, 0; again: add.u32 %r3, %r3, 2; setp.ne.u32 %p1, %r3, 10; @%p1 bra again;"
LOCAL = ".local .align 4 .b8 stack[8]; st.local.u32 [stack+4], %t;"

CASES = {
    "read past the end": (COPY, "[%a0]", "[%a0+4]", "out of bounds", "offset 512 of an allocation of 512"),
    "write before the start": (COPY, "[%a1]", "[%a1+-4]", "out of bounds", "writes 4 bytes at offset -4"),
    "past shared memory": (EXCHANGE, "[%r1]", "[%r1+8000]", "out of bounds", "shared memory"),
    "past local memory": (LOCAL, "+4", "+8", "out of bounds", "local memory"),
    "misaligned load": (COPY, "[%a0]", "[%a0+2]", "misaligned", "multiple of 4"),
    "misaligned bulk copy": (BULK_LOAD, "[%s+256]", "[%s+264]", "misaligned", "multiple of 16"),
    "two blocks, one output": (COPY, "st.global.u32 [%a1]", "st.global.u32 [%a0]", "race between blocks", "another"),
    "read after write": (EXCHANGE, "bar.sync 1;", "", "race", "no barrier since"),
    "write after read": (EXCHANGE, "bar.sync 2;", "", "race", "no barrier since"),
    "inside a warp": (EXCHANGE, "bar.warp.sync -1;", "", "race", "lane 1 of warp"),
    "write after write": (OVERWRITE, "bar.sync 0;", "", "race", "writes shared address .* wrote it"),
    "read after atomics": (COUNT, "bar.sync 2;", "", "race", "atomically"),
    "atomic after a read": (COUNT, "bar.sync 3;", "", "race", "atomically updates .* read it"),
    "nobody arrives": (HAND_OVER, "@!%p0 bar.arrive 3, 64;", "", "deadlock", "waits warp 0"),
    "an arrive orders nothing after it": (HAND_OVER, "@%p0 bar.sync", "@%p0 bar.arrive", "race", "read it"),
    "different barriers": (OVERWRITE, "bar.sync 0;", "@%p0 bar.sync 0; @!%p0 bar.sync 1;", "deadlock", "1, 2, 3"),
    "garbage is stored": (UNUSED_GARBAGE, "@%p0 st.global", "st.global", "unwritten shared memory", "depends on it"),
    "short wait": (ASYNC_COPY, "wait_group 1", "wait_group 2", "race", "without having waited"),
    "a wait covers only its own thread": (ASYNC_COPY, "bar.sync 0;", "", "race", "no barrier since|having waited"),
    "two copies to one place": (ASYNC_COPY, "[%r0+512], [%a0], 4, 2", "[%r0], [%a0], 4, 0", "race", "writes shared"),
    "no wait for signalled copies": (
        SIGNALLED_COPY,
        wait_for("%s+4096"),
        "bar.sync 0;",
        "race",
        "without having waited",
    ),
    "too many arrivals expected": (SIGNALLED_COPY, "128;", "129;", "deadlock", "lacks 1 of 129 arrivals"),
    "mbarrier not yet visible": (BULK_LOAD, "bar.sync 0;", "", "race", "no barrier since"),
    "no fence after set-up": (BULK_LOAD, "fence.mbarrier_init.release.cluster;", "", "missing fence", "mbarrier.init"),
    "no wait for a bulk load": (BULK_LOAD, wait_for("%s+4096"), "bar.sync 0;", "race", "without having waited"),
    "wrong parity": (
        BULK_LOAD,
        wait_for("%s+4096"),
        "bar.sync 0;" + wait_for("%s+4096", 1),
        "race",
        "without having waited",
    ),
    "too few bytes expected": (BULK_LOAD, "512;", "256;", "race", "without having waited"),
    "too many bytes expected": (BULK_LOAD, "512;", "528;", "deadlock", "and 16 bytes"),
    "no fence before a bulk store": (BULK_STORE, "fence.proxy.async;", "", "missing fence", "fence.proxy.async"),
    "a bulk load over unfenced stores": (
        "st.shared.u32 [%r0], 0; fence.proxy.async;" + BULK_LOAD,
        "fence.proxy.async;",
        "",
        "missing fence",
        "fence.proxy.async",
    ),
    "source reused too early": (BULK_STORE, "read 0", "read 1", "race", "bulk store may still"),
    "others reuse the source": (
        BULK_STORE,
        "cp.async.bulk.wait_group.read 0; bar.sync 1;",
        "bar.sync 1; cp.async.bulk.wait_group.read 0;",
        "race",
        "bulk store may still",
    ),
    "other lanes reuse the source": (
        BULK_STORE,
        "bar.sync 1; st.shared",
        "setp.lt.u32 %p1, %t, 32; @%p1 st.shared",
        "race",
        "bulk store may still",
    ),
    "exit during a bulk store": (BULK_STORE, "cp.async.bulk.commit_group;", "ret;", "race", "block ends"),
    "no fence before wgmma reads": (WGMMA, "fence.proxy.async;", "", "missing fence", "fence.proxy.async"),
    "no first wgmma.fence": (WGMMA, "0; wgmma.fence.sync.aligned;", "0;", "missing fence", "first wgmma"),
    "no second wgmma.fence": (WGMMA, "wgmma.fence.sync.aligned; /*", "/*", "missing fence", "these registers"),
    "accumulator read early": (WGMMA, "aligned 0; add", "aligned 1; add", "race", "register of the wgmma"),
    "operand overwritten early": (WGMMA, "aligned 0; /*", "aligned 1; /*", "race", "wgmma may still"),
    "some lanes have left": (WGMMA, "mov.b32 %r4, 0;", "@%first ret;", "divergence", "32 lanes"),
    "endless loop": (LOOP, "10", "11", "endless loop", "warp instructions"),
    "endless loop of copies": (
        ASYNC_COPY,
        "[%a0], 4; cp.async.commit_group;",
        "[%a0], 4; again: cp.async.ca.shared.global [%r0], [%a0], 4; bra again;",
        "endless loop",
        "warp instructions|queued",
    ),
    "trap": (COPY, "st.global.u32 [%a1], %r3", "trap", "trap", "stopped"),
}


def run_body(body):
    args = [np.arange(1, 129, dtype=np.uint32), np.zeros(256, np.uint32)]
    run(kernel(PROLOGUE + body), grid=2, block=128, args=args, shared_bytes=8192, max_steps=200_000)
    return args[1]


@pytest.mark.parametrize("case", CASES)
def test_one_edit_makes_the_fault(case):
    body, old, new, kind, words = CASES[case]
    run_body(body)
    assert body.count(old) == 1
    with pytest.raises(KernelFault, match=words) as caught:
        run_body(body.replace(old, new))
    assert caught.value.kind == kind


def test_threads_may_write_one_value_to_one_place():
    written = run_body("st.shared.u32 [%s], 7; bar.sync 0; ld.shared.u32 %r3, [%s]; st.global.u32 [%a1], %r3;")
    assert (written == 7).all()


def test_a_compare_and_swap_may_start_from_a_plain_read():
    counts = run_body("""
        st.shared.u32 [%r0], 0; bar.sync 0; ld.shared.u32 %r3, [%s];
        again: add.u32 %r4, %r3, 1; atom.shared.cas.b32 %r5, [%s], %r3, %r4;
        setp.ne.u32 %p1, %r5, %r3; mov.u32 %r3, %r5; @%p1 bra again; st.global.u32 [%a1], %r4;""")
    assert sorted(counts[:128]) == sorted(counts[128:]) == list(range(1, 129))


def test_the_thread_that_sets_up_an_mbarrier_may_arm_it_without_a_fence():
    armer, fence = "%p1, %t, 1", "fence.mbarrier_init.release.cluster;"
    assert armer in BULK_LOAD and fence in BULK_LOAD
    run_body(BULK_LOAD.replace(armer, "%p1, %t, 0").replace(fence, ""))


def test_a_warp_waits_for_registers_that_nobody_gives_up():
    body = (
        "setp.lt.u32 %p0, %t, 128; @%p0 setmaxnreg.dec.sync.aligned.u32 40; @!%p0 setmaxnreg.inc.sync.aligned.u32 {};"
    )
    launch(kernel(body.format(232), 0), grid=1, block=384, args=[])
    with pytest.raises(KernelFault, match="deadlock"):
        launch(kernel(body.format(240), 0), grid=1, block=384, args=[])


def test_checking_for_garbage_leaves_an_update_in_place_done_once():
    body = "ld.shared.u32 %r3, [%r0]; ld.global.u32 %r3, [%a1]; add.u32 %r3, %r3, 1; st.global.u32 [%a1], %r3;"
    values = np.arange(128, dtype=np.uint32)
    launch(kernel(PROLOGUE + body), grid=1, block=128, args=[values, values], shared_bytes=512)
    np.testing.assert_array_equal(values, np.arange(1, 129))


def test_a_fault_names_kernel_block_thread_and_line():
    ptx = kernel(
        """mad.lo.u32 %r0, %ctaid.y, 100, %tid.y; mad.lo.u32 %r0, %r0, 100, %t; setp.eq.u32 %p0, %r0, 20503;
        @%p0 st.global.u32 [%a0+64], %t;""",
        1,
    )
    with pytest.raises(KernelFault) as caught:
        launch(ptx, grid=(1, 3), block=(8, 8), args=[np.zeros(16, np.uint32)])
    assert str(caught.value) == (
        "out of bounds: writes 4 bytes at offset 64 of an allocation of 64 bytes\n"
        "  in kernel test, block (0, 2, 0), thread (3, 5, 0), PTX line 9: @%p0 st.global.u32 [%a0+64], %t;"
    )
    assert isinstance(caught.value, Failed)
    assert pickle.loads(pickle.dumps(caught.value)).kind == "out of bounds"


@pytest.mark.parametrize(
    "change",
    [
        {"block": 1025},
        {"block": (1, 1, 65)},
        {"block": (32, 33)},
        {"block": 0},
        {"grid": (1, 65536)},
        {"grid": (1, 1, 65536)},
        {"grid": 2**31},
        {"grid": 2**32 + 1},
        {"shared_bytes": 227 * 1024 + 1},
        {"shared_bytes": 64 * 1024 + 1, "max_shared_bytes": 64 * 1024},
    ],
)
def test_a_launch_past_the_limits(change):
    with pytest.raises(KernelFault, match="launch limits"):
        run(kernel("", 0), **{"grid": 1, "block": 32, "args": []} | change)


@pytest.mark.parametrize("directive", [".maxntid 32, 1, 1", ".reqntid 128"])
def test_a_block_that_the_kernel_forbids(directive):
    with pytest.raises(KernelFault, match=directive.split()[0]):
        launch(f".entry k() {directive} {{ ret; }}", grid=1, block=64, args=[])
