"""The `flash` template's rules."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tcsched._cost.kernels import Kernels
from tcsched._errors import IllegalConfig
from tcsched._gpus import MAX_GRID_X, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Knobs, KnobValues, Program, Template
from tcsched._templates.flash import cost
from tcsched._templates.flash.plan import Plan
from tcsched._templates.gemm.fragments import MMA_M
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.records import MAX_EXTENT, Workload
from tcsched._workloads.sizes import ceil_div

_POWERS_OF_TWO = {"block_n": (16, 32, 64, 128, 256), "warps": (1, 2, 4, 8, 16)}
_LIMITS = {"stages": 8, "split_k": 256}
# Splitting pays only while SMs would be idle, and while each part still has a pipeline's worth of keys.
_MOST_BLOCKS_PER_SM_WHEN_SPLIT = 4
_LEAST_KEY_TILES_WHEN_SPLIT = 2


class FlashTemplate(Template):
    name = "flash"
    version = 1
    priority = 20
    operators = ("attention",)
    keys = ("block_m", "block_n", "warps", "stages", "split_k")

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, Attention)

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        if gpu.capability < 80:
            return f"fused attention needs cp.async and the m16n8k16 instruction, from sm_80; {gpu} is {gpu.arch}."
        return None

    def check_config(self, workload: Workload, gpu: Gpu, config: Config) -> str | None:
        plan = _plan(workload, config)
        return self.why_not(workload, gpu) or _check_knobs(config) or _check_block(plan, gpu) or _check_grid(plan)

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        values = _values_for_shape(workload, space)
        for config in self._product({**values, "split_k": (1,)}):
            if self.check_config(workload, gpu, config) is None and _fits_registers(_plan(workload, config)):
                splits = ({**config, "split_k": split} for split in values["split_k"])
                yield from (split for split in splits if _split_pays(_plan(workload, split), gpu))

    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        largest = {key: values[-1] for key, values in _values_for_shape(workload, space).items()}
        wanted = {**{key: min(value, largest[key]) for key, value in defaults.items()}, **given}

        def distance(config: Config) -> float:
            # The tile matters most, so the other keys give way first.
            return sum(abs(math.log2(config[key] / wanted[key])) * (3 if "block" in key else 1) for key in self.keys)

        values = {**space, "split_k": (1,), **{key: (value,) for key, value in given.items()}}
        configs = sorted(self._product(values), key=distance)
        legal = [config for config in configs if self.check_config(workload, gpu, config) is None]
        if not legal:
            reason = self.check_config(workload, gpu, configs[0])
            raise IllegalConfig(f"the config {self.describe(configs[0])} is refused: {reason}")
        config = next((config for config in legal if _fits_registers(_plan(workload, config))), legal[0])
        tiles = workload.tiles(config).count
        for split in () if "split_k" in given else space["split_k"]:
            if tiles * config["split_k"] < gpu.sms and _split_pays(_plan(workload, {**config, "split_k": split}), gpu):
                config["split_k"] = split
        return config

    def describe(self, config: Config) -> str:
        split = f" split_k={config['split_k']}" if config["split_k"] != 1 else ""
        return "{template} {block_m}x{block_n} w{warps} s{stages}".format_map(config) + split

    def issued_macs(self, workload: Workload, config: Config) -> int:
        plan = _plan(workload, config)
        return round(plan.tiles.count * plan.tiles.macs_each * cost.key_tiles_run(plan) / plan.key_tiles)

    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        assert isinstance(workload, Attention)
        return cost.traits(workload, gpu, [Plan.of(workload, config) for config in configs])

    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.flash import codegen

        return codegen.generate(_plan(workload, config), gpu, name)

    def _product(self, values: KnobValues) -> Iterator[Config]:
        for choice in itertools.product(*(values[key] for key in self.keys)):
            yield {"template": self.name, **dict(zip(self.keys, choice, strict=True))}


def _plan(workload: Workload, config: Config) -> Plan:
    assert isinstance(workload, Attention)
    return Plan.of(workload, config)


def _check_knobs(config: Config) -> str | None:
    for key, allowed in _POWERS_OF_TWO.items():
        if config[key] not in allowed:
            return f"{key}={config[key]} must be a power of two from {allowed[0]} to {allowed[-1]}."
    for key, limit in _LIMITS.items():
        if config[key] > limit:
            return f"{key}={config[key]} is above the limit of {limit}."
    if config["block_m"] % (MMA_M * config["warps"]):
        return f"block_m={config['block_m']} must give each of warps={config['warps']} a multiple of {MMA_M} rows."
    return None


def _check_block(plan: Plan, gpu: Gpu) -> str | None:
    if plan.shared_bytes > gpu.shared_bytes_per_block:
        return (
            f"it needs {plan.shared_bytes} bytes of shared memory, and {gpu} has {gpu.shared_bytes_per_block} for a "
            "block. Use a smaller tile or fewer stages."
        )
    if plan.accumulator_registers > plan.register_budget:
        return (
            f"its accumulators alone need {plan.accumulator_registers} registers a thread, and a thread has "
            f"{plan.register_budget}. Use a smaller tile or more warps."
        )
    return None


def _check_grid(plan: Plan) -> str | None:
    split, tiles = plan.split_k, plan.tiles
    if split > 1 and set(plan.workload.dynamic) - {"seq_kv"}:
        return f"split_k={split} needs a workspace of fixed size, so only seq_kv may be read at run time."
    if split > 1 and (outputs := tiles.output_rows * plan.workload.value_dim) > MAX_EXTENT:
        return f"split_k={split} combines its parts for at most {MAX_EXTENT:,} outputs, and there are {outputs:,}."
    if tiles.count * split > MAX_GRID_X:
        return f"it needs {tiles.count * split} blocks, and a grid has at most {MAX_GRID_X}."
    return None


def _fits_registers(plan: Plan) -> bool:
    return plan.least_registers <= plan.register_budget


def _split_pays(plan: Plan, gpu: Gpu) -> bool:
    each = ceil_div(plan.key_tiles, plan.split_k)
    return plan.split_k == 1 or (
        _check_grid(plan) is None
        and plan.split_k <= _LIMITS["split_k"]
        and plan.tiles.count * plan.split_k <= _MOST_BLOCKS_PER_SM_WHEN_SPLIT * gpu.sms
        and each >= _LEAST_KEY_TILES_WHEN_SPLIT
        and each * (plan.split_k - 1) < plan.key_tiles
    )


def _values_for_shape(workload: Workload, space: KnobValues) -> dict[str, tuple[int, ...]]:
    """Drop the tile sizes beyond the first that covers the shape."""
    assert isinstance(workload, Attention)
    values = dict(space)
    for key, extent in (("block_m", workload.seq_q * workload.group), ("block_n", workload.seq_kv)):
        values[key] = space[key][: 1 + sum(size < extent for size in space[key])]
    return values
