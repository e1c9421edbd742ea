"""Which output tile a block works on, and how a tile of an operand lies in shared memory."""

from dataclasses import dataclass

from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.grid import group_rows, k_tiles_per_split
from tcsched._templates.tirx.builder import KernelBuilder, divide, minimum, total
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import Size, ceil_div

_BANKS_BYTES = 128


@dataclass(frozen=True, eq=False)
class Tile:
    """One block's share of the work."""

    batch: PrimExpr
    split: PrimExpr
    row: PrimExpr
    column: PrimExpr
    k_start: PrimExpr
    k_end: PrimExpr
    k_tiles: PrimExpr

    def start(self, role: Role) -> PrimExpr:
        return self.row if role == Role.ROW else self.column


def tiling(view: GemmView, config: Config) -> list[tuple[Size, int]]:
    """(size, tile) pairs, whose tile counts multiply to the number of `Tile`s."""
    return [
        (view.extent(Role.BATCH) * config["split_k"], 1),
        (view.extent(Role.ROW), config["block_m"]),
        (view.extent(Role.COLUMN), config["block_n"]),
    ]


def locate_tile(kernel: KernelBuilder, view: GemmView, config: Config, index: PrimExpr) -> Tile:
    planes, tiles_m, tiles_n = (ceil_div(kernel.size(size), tile) for size, tile in tiling(view, config))
    plane, index = (0, index) if _is(planes, 1) else divide(index, kernel.let("plane_tiles", tiles_m * tiles_n))
    split, batch = (0, plane) if config["split_k"] == 1 else divide(kernel.let("plane", plane), view.shape[Role.BATCH])
    tile_m, tile_n = _swizzled_tile(kernel, kernel.let("tile", index), tiles_m, tiles_n, view, config)
    depth = kernel.size(view.extent(Role.REDUCTION))
    if config["split_k"] == 1:
        k_start, k_end, k_tiles = 0, depth, ceil_div(depth, config["block_k"])
    else:
        k_tiles = k_tiles_per_split(view, config)
        k_start = kernel.let("k_start", split * (k_tiles * config["block_k"]))
        k_end = kernel.let("k_end", minimum(k_start + k_tiles * config["block_k"], depth))
    return Tile(
        batch=kernel.let("batch", batch),
        split=kernel.let("split", split),
        row=kernel.let("tile_row", tile_m * config["block_m"]),
        column=kernel.let("tile_column", tile_n * config["block_n"]),
        k_start=k_start,
        k_end=k_end,
        k_tiles=k_tiles,
    )


def _swizzled_tile(
    kernel: KernelBuilder, index: PrimExpr, tiles_m: PrimExpr, tiles_n: PrimExpr, view: GemmView, config: Config
) -> tuple[PrimExpr, PrimExpr]:
    """Walk down a group of rows, then across it."""
    if group_rows(view, config) == 1:
        return divide(index, tiles_n)
    full_height = minimum(group_rows(view, config), tiles_m)
    group, index = divide(index, full_height * tiles_n)
    top = kernel.let("group_top", group * full_height)
    all_full = isinstance(tiles_m, int) and tiles_m % full_height == 0
    across, down = divide(index, full_height if all_full else minimum(full_height, tiles_m - top))
    return top + down, across


def _is(value: PrimExpr, number: int) -> bool:
    return isinstance(value, int) and value == number


@dataclass(frozen=True)
class Swizzle:
    """Lines of `line_bytes`, whose 16-byte chunks are permuted by XOR so that eight lines meet all 32 banks.

    For lines of 32, 64 and 128 bytes this is the layout that TMA and wgmma call by those sizes.
    """

    line_bytes: int

    def offset(self, line: PrimExpr, byte: PrimExpr) -> PrimExpr:
        lines_per_row = max(1, _BANKS_BYTES // self.line_bytes)
        chunks = min(self.line_bytes, _BANKS_BYTES) // VECTOR_BYTES
        twist = line // lines_per_row % chunks * VECTOR_BYTES
        return line * self.line_bytes + (twist ^ byte if isinstance(byte, int) else byte ^ twist)

    def moved(self, stage: PrimExpr, offset: PrimExpr, lines: int, nbytes: int) -> PrimExpr:
        """The address of a thread's `offset`, moved by constants that share no bit with its own line and byte.

        XOR is linear, so only the chunk bits need an instruction; the rest becomes an immediate.
        """
        constant = self.offset(lines, nbytes)
        chunk_bits = constant & (_BANKS_BYTES - VECTOR_BYTES)
        return total([stage, offset ^ chunk_bits if chunk_bits else offset, constant - chunk_bits])
