"""The `wmma` template's rules, and the layout of its shared memory."""

from dataclasses import dataclass

from tcsched._configs.copies import WORD_BYTES, CopyPlan, copy_kind, copy_registers, plan_copy
from tcsched._configs.rules import COMMON_KEYS, WARP, TemplateRules, accumulator_registers, is_power_of_two
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._workloads.dtypes import itemsize
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import ceil_div

FRAGMENT_K = 16
FRAGMENT_N_BY_M = {8: 32, 16: 16, 32: 8}
MAX_BLOCK_K = 256
MAX_STAGES = 8
DOUBLE_BUFFERED = 2
_POINTER_ALIGNMENT = 32  # bytes, for wmma's loads and stores
# Shifts each line to other banks: by 16 bytes for float16, and by 32 for 4-byte sums, which are stored in pairs.
_PAD_ELEMENTS = 8
_LOOP_REGISTERS = 28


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
    """How one side of the product is tiled: A along rows, or B along columns."""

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
        return plan_copy(self.access, self.role, self.block, self.block_k, self.threads)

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


def strip_layout(view: GemmView, rows: Side, columns: Side) -> SharedLayout:
    """wmma hides which thread holds which sum, so each warp passes them through shared memory, a strip at a time."""
    return SharedLayout(rows.fragment, columns.per_warp, itemsize(view.workload.accumulate), columns.fragment)


class WmmaRules(TemplateRules):
    name = "wmma"
    version = 1
    priority = 10
    keys = (*COMMON_KEYS, "fragment_m")
    splits_reduction = False

    def tiling_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if config["fragment_m"] not in FRAGMENT_N_BY_M:
            return f"fragment_m={config['fragment_m']} must be 8, 16 or 32."
        for key in ("block_m", "block_n", "block_k", "warps_m", "warps_n"):
            if not is_power_of_two(config[key]):
                return f"{key}={config[key]} must be a power of two."
        if not FRAGMENT_K <= config["block_k"] <= MAX_BLOCK_K:
            return f"block_k={config['block_k']} must be from {FRAGMENT_K} to {MAX_BLOCK_K}."
        if not has_async_copies(gpu) and config["stages"] != DOUBLE_BUFFERED:
            return f"stages={config['stages']} must be {DOUBLE_BUFFERED} on {gpu}: {gpu.arch} has no cp.async."
        if not DOUBLE_BUFFERED <= config["stages"] <= MAX_STAGES:
            return f"stages={config['stages']} must be from 2 to {MAX_STAGES}: one is filled while another is read."
        for letter, side in zip("mn", sides_of(view, config), strict=True):
            if side.per_warp < side.fragment:
                return (
                    f"block_{letter}={side.block} must give each of warps_{letter}={side.warps} a whole fragment, "
                    f"which takes {side.fragment} with fragment_m={config['fragment_m']}."
                )
        return None

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        rows, columns = sides_of(view, config)
        ring = config["stages"] * (rows.layout.nbytes + columns.layout.nbytes)
        # The strips take the ring's place once the last tile has been read.
        return max(ring, rows.warps * columns.warps * strip_layout(view, rows, columns).nbytes)

    def registers(self, view: GemmView, config: Config) -> int:
        total = accumulator_registers(view, config) + _LOOP_REGISTERS
        for side in sides_of(view, config):
            plan = side.copy
            total += side.per_warp * FRAGMENT_K * side.access.itemsize // (WARP * WORD_BYTES)
            total += copy_registers(side.access, side.role, plan)
            if plan.kind.is_async and config["stages"] == DOUBLE_BUFFERED:
                # This may be sm_75, where every copy passes through registers.
                total += ceil_div(side.block * side.block_k * side.access.itemsize, side.threads * WORD_BYTES)
        return total
