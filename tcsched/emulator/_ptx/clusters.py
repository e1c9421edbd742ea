"""Addresses in other blocks' shared memory. As on a GPU, the top byte of a shared address is its block's rank."""

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction
from tcsched.emulator._ptx.program import RANK_SHIFT
from tcsched.emulator._ptx.syntax import BITS

_RANK_BITS = 8


def _take_type(i: Instruction) -> str:
    return i.need("u32", "u64") if i.take("shared::cluster") else i.need("u64")


def _map_address(b: Builder, i: Instruction) -> None:
    type = _take_type(i)
    target, address, rank = i.expect(3)
    row = b.read(rank, "u32")
    row = b.compute("cvt.u64.u32", 64, row) if type == "u64" else row
    field = b.constant(RANK_SHIFT), b.constant(_RANK_BITS)
    b.assign(target, type, b.compute(f"bfi.{type}", BITS[type], row, b.read(address, type), *field))


def _rank_of_address(b: Builder, i: Instruction) -> None:
    type = _take_type(i)
    target, address = i.expect(2)
    low_word = b.read(address, type)
    low_word = b.compute("cvt.u32.u64", 32, low_word) if type == "u64" else low_word
    b.assign(target, "u32", b.compute("shr.u32", 32, low_word, b.constant(RANK_SHIFT)))


DECODERS: dict[str, Decoder] = {"mapa": _map_address, "getctarank": _rank_of_address}
