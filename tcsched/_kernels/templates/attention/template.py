"""The rules that every attention template has: which configs are worth trying, and when to split the keys."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._kernels.templates.base import Knobs, KnobValues, Template, up_to_extents
from tcsched._kernels.templates.checks import split_pays
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Program
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.records import Workload

MAX_STAGES = 8
_LIMITS = {"stages": MAX_STAGES, "split_k": 256}
# A config is chosen for a full cache. Larger tiles would leave most splits idle while it is still short.
_MOST_KEYS_IN_A_SPLIT_CACHE_TILE = 64

PlanT = TypeVar("PlanT", bound=AttentionPlan)


class AttentionTemplate(Template, Generic[PlanT]):
    priority = 20
    operators = ("attention",)
    plan_type: type[PlanT]

    @abstractmethod
    def check_plan(self, plan: PlanT, gpu: Gpu) -> str | None:
        """Why one block cannot run with these knobs."""

    @abstractmethod
    def plan_traits(self, workload: Attention, gpu: Gpu, plans: Sequence[PlanT]) -> Kernels:
        """What the kernels of these plans ask of the hardware."""

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, Attention)

    def check_config(self, workload: Workload, gpu: Gpu, config: Config) -> str | None:
        plan = self.plan_type.of(workload, config)
        return self.why_not(workload, gpu) or _check_limits(config) or self.check_plan(plan, gpu) or plan.check_grid()

    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        assert isinstance(workload, Attention)
        program = super().generate(workload, gpu, config, name)
        limits = tuple(operand.length_limit for operand in workload.operands if operand.length_limit)
        return replace(program, launches=tuple(replace(each, limits=each.limits + limits) for each in program.launches))

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        values = _values_for_shape(workload, space)
        for config in self.combinations({**values, "split_k": (1,)}):
            if self.check_config(workload, gpu, config) is None and self.fits_registers(workload, config):
                splits = ({**config, "split_k": split} for split in values["split_k"])
                yield from (split for split in splits if _split_pays(self.plan_type.of(workload, split), gpu))

    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        largest = {key: values[-1] for key, values in _values_for_shape(workload, space).items()}
        wanted = {**{key: min(value, largest[key]) for key, value in defaults.items()}, **given}
        config = self.nearest_legal(workload, gpu, {**space, "split_k": (1,)}, given, wanted)
        for split in () if "split_k" in given else space["split_k"]:
            plan = self.plan_type.of(workload, {**config, "split_k": split})
            if plan.tiles.count * config["split_k"] < gpu.sms and _split_pays(plan, gpu):
                config["split_k"] = split
        return config

    def describe(self, config: Config) -> str:
        warps = f" w{config['warps']}" if "warps" in self.keys else ""
        split = f" split_k={config['split_k']}" if config["split_k"] != 1 else ""
        return f"{self.name} {config['block_m']}x{config['block_n']}{warps} s{config['stages']}{split}"

    def issued_macs(self, workload: Workload, config: Config) -> int:
        return self.plan_type.of(workload, config).issued_macs

    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        assert isinstance(workload, Attention)
        return self.plan_traits(workload, gpu, [self.plan_type.of(workload, config) for config in configs])


def _check_limits(config: Config) -> str | None:
    over = (key for key, limit in _LIMITS.items() if config[key] > limit)
    return next((f"{key}={config[key]} is above the limit of {_LIMITS[key]}." for key in over), None)


def _split_pays(plan: AttentionPlan, gpu: Gpu) -> bool:
    if plan.workload.key_bounds and plan.split_k > 1 and plan.block_n > _MOST_KEYS_IN_A_SPLIT_CACHE_TILE:
        return False
    is_legal = plan.check_grid() is None and plan.split_k <= _LIMITS["split_k"]
    return is_legal and split_pays(plan.split_k, plan.tiles.count, plan.most_key_tiles, gpu)


def _values_for_shape(workload: Workload, space: KnobValues) -> dict[str, tuple[int, ...]]:
    assert isinstance(workload, Attention)
    return up_to_extents(space, block_m=workload.seq_q * workload.group, block_n=workload.seq_kv)
