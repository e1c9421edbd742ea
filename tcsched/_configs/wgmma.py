"""The `wgmma` template's rules, and its plan of shared memory and registers."""

import math

from tcsched._configs.copies import copy_kind
from tcsched._configs.rules import WARP, TemplateRules, accumulator_registers
from tcsched._configs.tma import is_plain, tma_fault
from tcsched._gpus import MAX_REGISTERS_PER_THREAD, Gpu
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import GemmView

WARPGROUP_WARPS = 4
WARPGROUP = WARPGROUP_WARPS * WARP
WGMMA_M = 64
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
MAX_WIDTH = 256
LINE_BYTES = 128  # of a K tile: the widest swizzle
SWIZZLE_ALIGNMENT = 1024  # its pattern repeats every eight lines, and is tied to the address
SLABS_PER_WARP = 2  # one is filled while TMA stores the other
BARRIER_BYTES = 8
MAX_STAGES = 16

# With two consumers a thread starts with 168 registers, and setmaxnreg deals them anew: (producer, each consumer).
_TMA_REGISTERS, _GATHER_REGISTERS = (40, 232), (88, 208)
_CONSUMER_OVERHEAD = 72


class WgmmaRules(TemplateRules):
    name = "wgmma"
    version = 1
    priority = 20

    def why_not(self, view: GemmView, gpu: Gpu) -> str | None:
        if gpu.capability != 90:
            return f"wgmma exists on Hopper (sm_90a) alone; {gpu} is {gpu.arch}."
        if view.workload.dynamic:
            return "wgmma's tensor maps are fixed when it is built, so it cannot read extents at run time."
        for access, role in view.operands:
            kind = copy_kind(access, role)
            if kind.transposes:
                return f"int8 wgmma needs K contiguous, and in {access.tensor.name} it is not."
            if role == Role.ROW and gathers(view):
                if kind.along != Role.REDUCTION or not kind.is_async or kind.vector * access.itemsize < VECTOR_BYTES:
                    return f"wgmma gathers {VECTOR_BYTES} bytes at a time, and {access.tensor.name} allows less."
            elif fault := tma_fault(access, (role, Role.REDUCTION)):
                return fault
        if not view.out.is_contiguous_along(Role.COLUMN):
            return "wgmma stores whole lines with TMA, and the output has a single column."
        return tma_fault(view.out, (Role.COLUMN, Role.ROW))

    def tiling_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if config["block_k"] * view.a.itemsize != LINE_BYTES:
            return f"block_k={config['block_k']} must be {LINE_BYTES // view.a.itemsize}, to fill a swizzled line."
        if config["warps_m"] not in (4, 8) or config["warps_n"] != 1:
            return "warps_m must be 4 or 8, for one or two consumer warpgroups, and warps_n must be 1."
        if config["block_m"] not in (WGMMA_M * consumers(config), 2 * WGMMA_M * consumers(config)):
            return f"block_m={config['block_m']} must give each consumer warpgroup 64 or 128 rows."
        step = 32 if view.out.itemsize == 1 else 16
        if not copy_kind(view.b, Role.COLUMN).k_major:
            step = LINE_BYTES // view.b.itemsize
        if config["block_n"] % step or config["block_n"] > MAX_WIDTH:
            return f"block_n={config['block_n']} must be a multiple of {step} here, up to {MAX_WIDTH}."
        if not 2 <= config["stages"] <= MAX_STAGES:
            return f"stages={config['stages']} must be from 2 to {MAX_STAGES}."
        return None

    def threads(self, config: Config) -> int:
        return super().threads(config) + WARPGROUP

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        barriers = 2 * config["stages"] * BARRIER_BYTES
        return SWIZZLE_ALIGNMENT + config["stages"] * stage_bytes(view, config) + slabs_bytes(config) + barriers

    def registers(self, view: GemmView, config: Config) -> int:
        needed = accumulator_registers(view, config) + _CONSUMER_OVERHEAD
        if not gathers(view) or consumers(config) == 1:
            return needed
        # A gathering producer takes registers from the consumers, and holds a position for each of its lines.
        too_many_lines = config["block_m"] * (2 + len(view.a.bounds)) > 5 * WARPGROUP
        return MAX_REGISTERS_PER_THREAD if too_many_lines else needed + _TMA_REGISTERS[1] - _GATHER_REGISTERS[1]

    def register_budget(self, config: Config) -> int:
        return _TMA_REGISTERS[1] if consumers(config) == 2 else MAX_REGISTERS_PER_THREAD

    def block_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        most = (register_shares(view)[1] if consumers(config) == 2 else MAX_REGISTERS_PER_THREAD) - WARP
        fault = super().block_fault(view, gpu, config)
        if fault is None and accumulator_registers(view, config) > most:
            return f"its sums need {accumulator_registers(view, config)} registers a thread, and wgmma cannot spill."
        return fault


def consumers(config: Config) -> int:
    return config["warps_m"] // WARPGROUP_WARPS


def gathers(view: GemmView) -> bool:
    """Whether A needs a cp.async producer, as a convolution's windows do."""
    return not is_plain(view.a, (Role.ROW, Role.REDUCTION))


def register_shares(view: GemmView) -> tuple[int, int]:
    return _GATHER_REGISTERS if gathers(view) else _TMA_REGISTERS


def stage_bytes(view: GemmView, config: Config) -> int:
    return (config["block_m"] + config["block_n"]) * config["block_k"] * view.a.itemsize


def slabs_bytes(config: Config) -> int:
    return config["warps_m"] * SLABS_PER_WARP * WARP_ROWS * LINE_BYTES


def slab_line_bytes(view: GemmView, config: Config) -> int:
    """The widest swizzled line that divides the tile's output."""
    return math.gcd(LINE_BYTES, config["block_n"] * _stored_itemsize(view, config))


def _stored_itemsize(view: GemmView, config: Config) -> int:
    return view.out.itemsize if config["split_k"] == 1 else PARTIAL_SUM_BYTES
