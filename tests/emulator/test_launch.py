"""Arguments, counters, chosen blocks and lazily backed memory."""

import os
import signal
import threading

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched.emulator import KernelFault, launch
from tcsched.emulator._arrays import lazy_random, lazy_zeros
from tcsched.emulator._run import run
from tcsched.emulator._sampling import sample_blocks
from tests.emulator.support import kernel

SCALARS = """.entry scalars(.param .u64 out, .param .s8 a, .param .f32 b, .param .u64 c, .param .align 4 .b8 d[8]) {
    .reg .b32 %r; .reg .b64 %out, %x; ld.param.u64 %out, [out];
    ld.param.s8 %x, [a]; st.u64 [%out], %x; ld.param.f32 %r, [b]; cvt.rzi.s64.f32 %x, %r; st.u64 [%out+8], %x;
    ld.param.u64 %x, [c]; st.u64 [%out+16], %x; ld.param.u32 %x, [d+4]; st.u64 [%out+24], %x; }"""
# Each block copies 32 words that lie 2^20 words after those of the block before.
SPARSE_COPY = kernel("""
    mul.wide.u32 %d0, %ctaid.x, 4194304; mad.wide.u32 %d0, %t, 4, %d0; add.u64 %a0, %a0, %d0; add.u64 %a1, %a1, %d0;
    ld.global.u32 %r0, [%a0]; st.global.u32 [%a1], %r0;""")


@pytest.mark.parametrize("b", [7, 7.0, np.float32(7), np.float64(7), np.int32(7)])
def test_numbers_and_bytes_reach_the_kernel(b):
    out = np.zeros(4, np.int64)
    launch(SCALARS, grid=1, block=1, args=[out, -3, b, 2**40, b"\0\0\0\0\x09\0\0\0"])
    assert out.tolist() == [-3, 7, 2**40, 9]


@pytest.mark.parametrize(
    ("index", "value", "words"),
    [
        (0, np.zeros((4, 4))[:, 0], "C-contiguous"),
        (0, [1, 2], "a list is not"),
        (1, 256, "does not fit"),
        (3, 5.0, "is a float"),
        (3, np.float64(5), "is a float"),
        (2, np.zeros(4), "has 8 bytes"),
        (4, b"short", "has 5 bytes"),
    ],
)
def test_a_wrong_argument_is_refused(index, value, words):
    args = [np.zeros(4, np.int64), 0, 0, 0, bytes(8)]
    args[index] = value
    with pytest.raises(Refused, match=f"argument {index} of kernel scalars: .*{words}"):
        launch(SCALARS, grid=1, block=1, args=args)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"args": []}, "takes 5 arguments"),
        ({"grid": (1, 1, 1, 1)}, "grid must be"),
        ({"block": 1.5}, "block must be"),
        ({"shared_bytes": -1}, "shared_bytes"),
        ({"name": "scalar"}, "Did you mean 'scalars'"),
        ({"ptx": SCALARS + kernel("")}, "pass name="),
    ],
)
def test_a_wrong_launch_is_refused(change, words):
    with pytest.raises(Refused, match=words):
        launch(**{"ptx": SCALARS, "grid": 1, "block": 1, "args": [np.zeros(4), 0, 0, 0, bytes(8)]} | change)


def test_a_read_only_array_stays_as_it_is():
    out = np.frombuffer(bytes(32), np.int64)
    with pytest.raises(KernelFault, match="read-only"):
        launch(SCALARS, grid=1, block=1, args=[out, 1, 1, 1, bytes(8)])
    assert not out.any()


def test_ctrl_c_stops_a_launch():
    # Only a stop ends this launch: it has 2^31 - 1 blocks, which each count to 2^20.
    ptx = kernel(
        """mov.u32 %r0, 0; red.global.or.b32 [%a0], 1;
        again: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 1048576; @%p0 bra again;""",
        1,
    )
    started, over = np.zeros(1, np.uint32), threading.Event()

    def interrupt():
        while not over.wait(0.01):
            if started[0]:
                os.kill(os.getpid(), signal.SIGINT)
                return

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            launch(ptx, grid=2**31 - 1, block=1, args=[started])
    finally:
        over.set()
        signal.signal(signal.SIGINT, before)


def test_a_view_keeps_its_misalignment():
    ptx, whole = kernel("ld.global.v2.u32 {%r0, %r1}, [%a0];", 1), np.zeros(8, np.uint32)
    launch(ptx, grid=1, block=1, args=[whole[2:]])
    with pytest.raises(KernelFault, match="misaligned"):
        launch(ptx, grid=1, block=1, args=[whole[1:]])


@pytest.mark.parametrize(
    ("vector", "stride", "wavefronts", "conflicts"),
    [(1, 4, 1, 0), (1, 0, 1, 0), (1, 8, 2, 1), (1, 128, 32, 31), (1, 132, 1, 0), (4, 16, 4, 0), (4, 64, 16, 12)],
)
def test_bank_conflicts(vector, stride, wavefronts, conflicts):
    store = "st.shared.u32 [%s], 0;" if vector == 1 else "st.shared.v4.u32 [%s], {0, 0, 0, 0};"
    counters = launch(
        kernel(f"mad.lo.u32 %s, %t, {stride}, %s; {store}", 0), grid=1, block=32, args=[], shared_bytes=8192
    )
    assert (counters.shared_wavefronts, counters.bank_conflicts) == (wavefronts, conflicts)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "used"), [(4, 0, 4, 128), (4, 4, 5, 128), (0, 0, 1, 4), (64, 0, 32, 128)]
)
def test_global_sectors(stride, offset, sectors, used):
    ptx = kernel(f"mad.wide.u32 %a0, %t, {stride}, %a0; ld.global.u32 %r0, [%a0+{offset}];", 1)
    counters = launch(ptx, grid=3, block=32, args=[np.zeros(512, np.uint32)])
    assert (counters.global_sectors, counters.global_bytes) == (3 * sectors, 3 * used)
    assert [line.opcode for line in counters.lines if line.global_sectors] == ["ld.global.u32"]


def test_instructions_are_counted_once_for_each_warp():
    ptx = """.entry k() { .reg .b16 %h; .reg .b32 %i; .reg .pred %p; mov.u32 %i, 0;
        again: fma.rn.f16 %h, %h, %h, %h; bar.sync 0; add.u32 %i, %i, 1; setp.lt.u32 %p, %i, 5; @%p bra again; ret; }"""
    counted = launch(ptx, grid=2, block=96, args=[]).instructions
    per_warp = {"move": 1, "arithmetic": 15, "synchronization": 5, "control": 5, "tensor": 0, "memory": 0, "warp": 0}
    assert counted == {name: 6 * count for name, count in per_warp.items()}


@pytest.mark.parametrize("threads", [1, 3])
def test_chosen_blocks_on_arrays_of_eight_gigabytes(threads):
    shape = (2049, 1 << 20)
    source = lazy_random(shape, np.uint32, lambda count: np.arange(1, count + 1))
    target, blocks = lazy_zeros(shape, np.uint32), sample_blocks(2049, 6)
    result = run(SPARSE_COPY, grid=2049, block=32, args=[source, target], blocks=blocks, threads=threads)
    assert (result.blocks_run, result.blocks_total) == (6, 2049)
    np.testing.assert_array_equal(target[blocks, :32], source[blocks, :32])
    assert len(set(target[blocks, 0])) == 6
    np.testing.assert_array_equal(
        result.written(target), (np.array(blocks)[:, None] * shape[1] + np.arange(32)).ravel()
    )


def test_a_sample_holds_the_corners_and_each_edge():
    blocks = sample_blocks((100, 50), 12, seed=1)
    points = {divmod(block, 100) for block in blocks}
    corners = {(y, x) for y in (0, 49) for x in (0, 99)}
    assert len(points) == 12
    assert corners <= points
    assert {0, 49} <= {y for y, _ in points - corners}
    assert {0, 99} <= {x for _, x in points - corners}
    assert blocks == sample_blocks((100, 50), 12, seed=1) != sample_blocks((100, 50), 12, seed=2)
    assert sample_blocks(3, 12) == [0, 1, 2]
