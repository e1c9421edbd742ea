"""How a config's tiles cover a GEMM, and in which order blocks take them."""

from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import ceil_div

_GROUP_EXTENT = 1024


def output_tiles(view: GemmView, config: Config) -> int:
    batch, rows, columns, _ = view.shape
    return batch * ceil_div(rows, config["block_m"]) * ceil_div(columns, config["block_n"])


def k_tiles_per_split(view: GemmView, config: Config) -> int:
    return ceil_div(ceil_div(view.shape[-1], config["block_k"]), config["split_k"])


def workspace_bytes(view: GemmView, config: Config) -> int:
    batch, rows, columns, _ = view.shape
    return 0 if config["split_k"] == 1 else config["split_k"] * batch * rows * columns * PARTIAL_SUM_BYTES


def group_rows(view: GemmView, config: Config) -> int:
    """The threadblock swizzle: blocks walk down this many rows of tiles before they move to the next column.

    Blocks that run together then cover a square of the output, and share what they read through L2. A narrow output is
    covered so already, row by row.
    """
    return 1 if view.shape[Role.COLUMN] <= _GROUP_EXTENT else max(1, _GROUP_EXTENT // config["block_m"])
