"""The `wgmma` template's rules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tcsched._cost.kernels import Kernels
from tcsched._gpus import MAX_REGISTERS_PER_THREAD, WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Program
from tcsched._templates.gemm.copies import copy_kind
from tcsched._templates.gemm.rules import accumulator_registers
from tcsched._templates.gemm.template import GemmTemplate
from tcsched._templates.gemm.tma import check_tma
from tcsched._templates.wgmma import cost
from tcsched._templates.wgmma.plan import (
    BARRIER_BYTES,
    GATHER_REGISTERS,
    LINE_BYTES,
    MAX_WIDTH,
    SWIZZLE_ALIGNMENT,
    TMA_REGISTERS,
    WARPGROUP,
    WGMMA_M,
    consumers,
    gathers,
    register_shares,
    stage_bytes,
    staging_bytes,
)
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import GemmView

if TYPE_CHECKING:
    from tcsched._templates.gemm.problem import Problem

MAX_STAGES = 16
_CONSUMER_OVERHEAD = 72


class WgmmaTemplate(GemmTemplate):
    name = "wgmma"
    version = 1
    priority = 20

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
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
            elif reason := check_tma(access, (role, Role.REDUCTION)):
                return reason
        if not view.out.is_contiguous_along(Role.COLUMN):
            return "wgmma stores whole lines with TMA, and the output has a single column."
        return check_tma(view.out, (Role.COLUMN, Role.ROW))

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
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
        return SWIZZLE_ALIGNMENT + config["stages"] * stage_bytes(view, config) + staging_bytes(config) + barriers

    def registers(self, view: GemmView, config: Config) -> int:
        needed = accumulator_registers(view, config) + _CONSUMER_OVERHEAD
        if not gathers(view) or consumers(config) == 1:
            return needed
        # A gathering producer takes registers from the consumers, and holds an offset for each of its lines.
        too_many_lines = config["block_m"] * (2 + len(view.a.bounds)) > 5 * WARPGROUP
        return MAX_REGISTERS_PER_THREAD if too_many_lines else needed + TMA_REGISTERS[1] - GATHER_REGISTERS[1]

    def register_budget(self, config: Config) -> int:
        return TMA_REGISTERS[1] if consumers(config) == 2 else MAX_REGISTERS_PER_THREAD

    def check_accumulator(self, view: GemmView, config: Config) -> str | None:
        most = (register_shares(view)[1] if consumers(config) == 2 else MAX_REGISTERS_PER_THREAD) - WARP
        if (needed := accumulator_registers(view, config)) > most:
            return f"its accumulator needs {needed} registers a thread, of {most} at most, and wgmma cannot spill."
        return None

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        return cost.traits(view, gpu, configs)

    def generate_gemm(self, problem: "Problem", gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.wgmma import codegen

        return codegen.generate(problem, gpu, config, name, self.shared_bytes(problem.view, config))
