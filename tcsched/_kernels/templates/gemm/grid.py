"""How a config's tiles cover a GEMM, and in which order blocks take them."""

from tcsched._base.sizes import Size, ceil_div
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.views import GemmView

_GROUP_EXTENT = 1024


def cluster_size(config: Config) -> int:
    """A cluster's blocks take tiles one below the other, and so need the same tile of B."""
    return config.get("cluster_m", 1)


def output_tiles(view: GemmView, config: Config) -> int:
    batch, rows, columns, _ = tiled_view(view, config).shape
    return batch * ceil_div(rows, config["block_m"]) * ceil_div(columns, config["block_n"])


def k_tiles_per_split(view: GemmView, config: Config) -> Size:
    return ceil_div(ceil_div(view.extent(Role.REDUCTION), config["block_k"]), config["split_k"])


def stage_bytes(view: GemmView, config: Config) -> int:
    return (config["block_m"] + config["block_n"]) * config["block_k"] * view.a.itemsize


def group_rows(view: GemmView, config: Config) -> int:
    """The threadblock swizzle: blocks walk down this many rows of tiles before they move to the next column.

    Blocks that run together then cover a square of the output, and share what they read through L2. A narrow output is
    covered so already, row by row.
    """
    return 1 if view.shape[Role.COLUMN] <= _GROUP_EXTENT else max(1, _GROUP_EXTENT // config["block_m"])
