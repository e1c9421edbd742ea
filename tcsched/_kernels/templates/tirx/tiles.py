"""Which output tile a block works on."""

from dataclasses import dataclass, replace

from tcsched._base.sizes import Size, ceil_div
from tcsched._kernels.templates.gemm.grid import cluster_size, group_rows, k_tiles_per_split
from tcsched._kernels.templates.tirx.builder import KernelBuilder, divide, minimum
from tcsched._runtime.kernel import Config
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView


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
    cluster: int = 1  # with an odd number of rows of tiles, a cluster's last tile lies wholly past the edge

    def start(self, role: Role) -> PrimExpr:
        return self.row if role == Role.ROW else self.column


def tiling(view: GemmView, config: Config) -> list[tuple[Size, int]]:
    """(size, tile) pairs, whose tile counts multiply to the number of `Tile`s, or of clusters of them."""
    return [
        (view.extent(Role.BATCH) * config["split_k"], 1),
        (view.extent(Role.ROW), config["block_m"] * cluster_size(config)),
        (view.extent(Role.COLUMN), config["block_n"]),
    ]


def locate_tile(kernel: KernelBuilder, view: GemmView, config: Config, index: PrimExpr) -> Tile:
    if (cluster := cluster_size(config)) > 1:
        index, rank = divide(index, cluster)
        whole = locate_tile(kernel, view, {**config, "block_m": config["block_m"] * cluster, "cluster_m": 1}, index)
        return replace(whole, row=kernel.let("tile_row", whole.row + rank * config["block_m"]), cluster=cluster)
    planes, tiles_m, tiles_n = (ceil_div(kernel.size(size), tile) for size, tile in tiling(view, config))
    plane, index = (0, index) if _is(planes, 1) else divide(index, kernel.let("plane_tiles", tiles_m * tiles_n))
    batches = kernel.size(view.extent(Role.BATCH))
    split, batch = (0, plane) if config["split_k"] == 1 else divide(kernel.let("plane", plane), batches)
    tile_m, tile_n = _swizzled_tile(kernel, kernel.let("tile", index), tiles_m, tiles_n, view, config)
    depth = kernel.size(view.extent(Role.REDUCTION))
    k_tiles = kernel.size_from_host("k_tiles", k_tiles_per_split(view, config))
    if config["split_k"] == 1:
        k_start, k_end = 0, depth
    else:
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
