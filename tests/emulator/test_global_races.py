"""A block's read races with another's write, whichever of them the emulator runs first."""

import numpy as np
import pytest

from tcsched.emulator import KernelFault
from tcsched.emulator._run import run
from tests.emulator.support import kernel

# Each block fills its own 32 words of the first array from the second.
SHIFT = """
    mad.lo.u32 %r0, %ctaid.x, 32, %t; mad.wide.u32 %a0, %r0, 4, %a0; mad.wide.u32 %a1, %r0, 4, %a1;
    ld.global.u32 %r1, [%a1+{shift}];
    add.u32 %r1, %r1, 1; st.global.u32 [%a0+128], %r1;"""


def shift(by, blocks, threads):
    values = np.zeros(32 * (blocks + 2), np.uint32)
    run(kernel(SHIFT.format(shift=128 + by)), grid=blocks, block=32, args=[values, values], threads=threads)
    return values[32:-32]


@pytest.mark.parametrize("threads", [1, 3])
def test_an_update_in_place_is_no_race(threads):
    assert (shift(0, 2000, threads) == 1).all()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("by", [-128, -4, 4, 128])
def test_reading_a_neighbours_output_is_a_race(by, threads):
    with pytest.raises(KernelFault, match=r"race between blocks: reads offset (?s:.*) ld\.global"):
        shift(by, 4, threads)


def test_a_read_that_ran_first_is_named():
    with pytest.raises(KernelFault, match=r"offset 256 (?s:.*) block \(0, 0, 0\), thread \(31, 0, 0\)"):
        shift(4, 2, 1)


def test_an_atomic_may_order_a_read_before_a_write():
    body = """
        ld.global.u32 %r0, [%a0]; fence.acq_rel.gpu;
        atom.global.add.u32 %r1, [%a1], 1; setp.eq.u32 %p1, %r1, 3; fence.acq_rel.gpu; @%p1 st.global.u32 [%a0], 9;"""
    value = np.zeros(1, np.uint32)
    run(kernel(body), grid=4, block=1, args=[value, np.zeros(1, np.uint32)])
    assert value[0] == 9
