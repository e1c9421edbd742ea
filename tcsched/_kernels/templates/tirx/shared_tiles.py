"""How tiles lie in shared memory. A tile is lines of bytes, laid out so that eight lines meet all 32 banks.

A thread works out one `offset` from its own line and byte. Each of its addresses is that offset, `moved` by constants.
"""

from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import round_up
from tcsched._kernels.hardware import BANKS_BYTES, LINE_BYTES, MMA_K_BYTES, SWIZZLE_ALIGNMENT
from tcsched._kernels.templates.tirx.builder import KernelBuilder, total, typed, unsigned
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES

_DESCRIPTOR_UNIT = 16  # a matrix descriptor counts addresses and strides in these bytes
DESCRIPTOR_STRIDE = SWIZZLE_ALIGNMENT // _DESCRIPTOR_UNIT  # between groups of eight lines


def aligned_shared_memory(kernel: KernelBuilder) -> PrimExpr:
    """Dynamic shared memory promises less alignment than the swizzle needs, so a launch asks for that much more."""
    return kernel.let("aligned", (kernel.shared_memory() + (SWIZZLE_ALIGNMENT - 1)) & -SWIZZLE_ALIGNMENT)


@dataclass(frozen=True)
class PaddedTile:
    """Lines that start `pitch` bytes apart."""

    pitch: int

    def offset(self, line: PrimExpr, byte: PrimExpr) -> PrimExpr:
        return line * self.pitch + byte

    def moved(self, stage: PrimExpr, offset: PrimExpr, lines: int, nbytes: int) -> PrimExpr:
        return total([stage, offset, self.offset(lines, nbytes)])


@dataclass(frozen=True)
class SwizzledTile:
    """Lines of `line_bytes`, whose chunks are permuted by XOR with the line's number.

    For 16-byte chunks and lines of 32, 64 and 128 bytes this is the layout that TMA and wgmma call by those sizes.
    """

    line_bytes: int
    chunk_bytes: int = VECTOR_BYTES  # the part of a line that one instruction reads

    def offset(self, line: PrimExpr, byte: PrimExpr) -> PrimExpr:
        lines_per_row = max(1, BANKS_BYTES // self.line_bytes)
        chunks = min(self.line_bytes, BANKS_BYTES) // self.chunk_bytes
        twist = line // lines_per_row % chunks * self.chunk_bytes
        return line * self.line_bytes + (twist ^ byte if isinstance(byte, int) else byte ^ twist)

    def moved(self, stage: PrimExpr, offset: PrimExpr, lines: int, nbytes: int) -> PrimExpr:
        """The address of a thread's `offset`, moved by constants that share no bit with its own line and byte.

        XOR is linear, so only the chunk bits need an instruction; the rest becomes an immediate.
        """
        constant = self.offset(lines, nbytes)
        chunk_bits = constant & (BANKS_BYTES - VECTOR_BYTES)
        return total([stage, offset ^ chunk_bits if chunk_bits else offset, constant - chunk_bits])


@dataclass(frozen=True)
class OperandTile:
    """`extent` rows of A or columns of B by `k_bytes` of K, as TMA writes them and as wgmma and tcgen05 read them.

    It has the 128-byte swizzle. If K is contiguous, it is a box for each 128 bytes of K, with a line for each row.
    Otherwise it is a box for each line's width of rows, with a line for each k.
    """

    dtype: str
    extent: int
    k_major: bool
    start: int = 0  # in its stage
    k_bytes: int = LINE_BYTES
    run: int = 0  # if only so many rows are neighbours in global memory, a box has no more

    @property
    def nbytes(self) -> int:
        return self.extent * (round_up(self.k_bytes, LINE_BYTES) if self.k_major else self.k_bytes)

    @property
    def depth(self) -> int:
        return self.k_bytes // itemsize(self.dtype)

    @property
    def box_lines(self) -> int:
        return (self.run or self.extent) if self.k_major else self.depth

    @property
    def box_starts(self) -> range:
        """The rows at which boxes start."""
        return range(0, self.extent, self.box_lines if self.k_major else LINE_BYTES // itemsize(self.dtype))

    @property
    def k_steps(self) -> range:
        """Each is one MMA's share of K."""
        return range(self.k_bytes // MMA_K_BYTES)

    def offset(self, row: PrimExpr, k_step: int = 0) -> PrimExpr:
        """If K is contiguous, a step moves along the lines, and then to the next box. Otherwise it moves down them."""
        if self.k_major:
            box, byte = divmod(k_step * MMA_K_BYTES, LINE_BYTES)
            return total([row * LINE_BYTES, box * self.extent * LINE_BYTES, byte])
        return total([row * self.k_bytes, k_step * MMA_K_BYTES // itemsize(self.dtype) * LINE_BYTES])

    def address(self, stage: PrimExpr, row: PrimExpr) -> PrimExpr:
        """Of a row that starts a box or, if K is contiguous, a group of eight lines."""
        return stage + (self.start + self.offset(row))

    def descriptor(self, kernel: KernelBuilder, stage: PrimExpr, row: PrimExpr = 0) -> "MatrixDescriptor":
        start = kernel.let("matrix_start", (self.address(stage, row) & 0x3FFFF) // _DESCRIPTOR_UNIT)
        return MatrixDescriptor(self, start)


@dataclass(frozen=True, eq=False)
class MatrixDescriptor:
    """How wgmma and tcgen05 name the part of a tile that one MMA reads."""

    tile: OperandTile
    start: PrimExpr  # in a descriptor's units
    offset: int = 0  # in bytes

    def at(self, k_step: int, row: int = 0) -> "MatrixDescriptor":
        return MatrixDescriptor(self.tile, self.start, self.tile.offset(row, k_step))

    @property
    def low_word(self) -> PrimExpr:
        """The address and the leading offset, which is the distance between boxes."""
        leading = 1 if self.tile.k_major else self.tile.box_lines * LINE_BYTES // _DESCRIPTOR_UNIT
        return unsigned(self.start + (self.offset // _DESCRIPTOR_UNIT + (leading << 16)))

    def encoded(self, high_word: int) -> PrimExpr:
        """The high word has `DESCRIPTOR_STRIDE`, and the swizzle's code, in which wgmma and tcgen05 differ."""
        return self.low_word.astype("uint64") | typed(high_word << 32, "uint64")
