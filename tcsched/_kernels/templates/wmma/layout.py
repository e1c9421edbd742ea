"""How a `wmma` block tiles each operand, and lays it out in shared memory."""

from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.templates.gemm.copies import CopyPlan, copy_kind, plan_copy
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import GemmView

FRAGMENT_K = 16
FRAGMENT_N_BY_M = {8: 32, 16: 16, 32: 8}
_POINTER_ALIGNMENT = 32  # bytes, for wmma's loads and stores
# Shifts each line to other banks: by 16 bytes for float16, and by 32 for accumulators, which are stored in pairs.
_PAD_ELEMENTS = 8
_MOST_GROUP_ROWS = 8


def has_async_copies(gpu: Gpu) -> bool:
    return gpu.capability >= 80


@dataclass(frozen=True)
class SharedLayout:
    """A tile of `lines` × `length` elements, cut along its lines into panels `width` elements wide."""

    lines: int
    length: int
    itemsize: int
    fragment_length: int  # how much of a line one fragment spans

    @property
    def is_one_panel(self) -> bool:
        """Fragments narrower than their pointers' alignment cannot sit side by side, so each gets a panel."""
        return self.fragment_length * self.itemsize >= _POINTER_ALIGNMENT

    @property
    def width(self) -> int:
        return self.length if self.is_one_panel else self.fragment_length

    @property
    def line_pitch(self) -> int:
        return self.width + (_PAD_ELEMENTS if self.is_one_panel else 0)

    @property
    def panel_pitch(self) -> int:
        return self.lines * self.line_pitch + (0 if self.is_one_panel else _POINTER_ALIGNMENT // self.itemsize)

    @property
    def nbytes(self) -> int:
        return ceil_div(self.length, self.width) * self.panel_pitch * self.itemsize


@dataclass(frozen=True)
class Side:
    """How one side of the GEMM is tiled: A along rows, or B along columns."""

    access: Access
    role: Role
    block: int
    warps: int
    fragment: int
    block_k: int
    threads: int

    @property
    def per_warp(self) -> int:
        return ceil_div(self.block, self.warps)

    @property
    def copy(self) -> CopyPlan:
        # TVM's cp.async copies a whole vector or none of it.
        return plan_copy(self.access, self.role, self.block, self.block_k, self.threads, can_zero_fill=False)

    @property
    def k_major(self) -> bool:
        return copy_kind(self.access, self.role).k_major

    @property
    def layout(self) -> SharedLayout:
        if self.k_major:
            return SharedLayout(self.block, self.block_k, self.access.itemsize, FRAGMENT_K)
        return SharedLayout(self.block_k, self.block, self.access.itemsize, self.fragment)


def sides_of(view: GemmView, config: Config) -> tuple[Side, Side]:
    common = config["block_k"], WARP * config["warps_m"] * config["warps_n"]
    # A config is measured before it is checked, so a fragment that does not exist gets a size too.
    fragment_n = FRAGMENT_N_BY_M.get(config["fragment_m"], FRAGMENT_K)
    return (
        Side(view.a, Role.ROW, config["block_m"], config["warps_m"], config["fragment_m"], *common),
        Side(view.b, Role.COLUMN, config["block_n"], config["warps_n"], fragment_n, *common),
    )


def staging_layout(view: GemmView, rows: Side, columns: Side) -> SharedLayout:
    """wmma hides which thread holds which element, so a warp stages each row of its fragments in shared memory."""
    return SharedLayout(rows.fragment, columns.per_warp, itemsize(view.workload.accumulate), columns.fragment)


def shared_bytes(view: GemmView, config: Config) -> int:
    rows, columns = sides_of(view, config)
    stages = config["stages"] * (rows.layout.nbytes + columns.layout.nbytes)
    # The staging buffers take the stages' place once the last tile has been read.
    return max(stages, rows.warps * columns.warps * staging_layout(view, rows, columns).nbytes)


def group_rows(view: GemmView, config: Config) -> int:
    """The threadblock swizzle. It divides the rows of tiles, at their typical number."""
    rows = view.shape[Role.ROW]
    return max(size for size in range(1, _MOST_GROUP_ROWS + 1) if ceil_div(rows, config["block_m"]) % size == 0)
