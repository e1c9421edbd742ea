"""Finding and counting a main loop, in written listings and in real cubins."""

import tcsched
from benchmarks.sass import count_cubin, main_loop, parse_instructions


def loop_of(*lines):
    listing = "\n".join(f"        /*{16 * index:04x}*/    {line} ;  /* 0x00 */" for index, line in enumerate(lines))
    return [instruction.family for instruction in main_loop(parse_instructions(listing))]


def test_the_innermost_loop_with_an_mma_is_taken():
    lines = ("HMMA.16816.F32 R0", "LDSM R4", "HMMA.16816.F32 R0", "@P0 BRA 0x10", "STG R0", "@!P1 BRA 0x40", "BRA 0x0")
    assert loop_of(*lines) == ["LDSM", "HMMA", "BRA"]


def test_the_jump_back_from_an_mbarrier_retry_is_no_loop():
    loop = ("IADD3 R1", "@!P0 BRA 0x50", "HGMMA.64x256x16.F32 R24", "@P1 BRA 0x0", "EXIT")
    retry = ("SYNCS.PHASECHK.TRANS64.TRYWAIT P0", "@!P0 BRA 0x50", "BRA 0x20")
    assert loop_of(*loop, *retry) == ["IADD3", "BRA", "HGMMA", "BRA"]


def test_a_real_loop_has_the_mmas_that_its_tile_needs():
    kernel = tcsched.build("dense:m=4096,n=4096,k=4096", "a100", {"template": "wmma"})
    counts = count_cubin(kernel.cubin)
    assert counts.mmas == (64 // 16) * (64 // 8) * (32 // 16)  # a warp's 64×64×32, in m16n8k16
    assert (counts.barriers, counts.registers, counts.stack_bytes) == (1, kernel.resources.registers, 0)
