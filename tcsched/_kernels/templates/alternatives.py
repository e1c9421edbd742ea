"""The kernels of one GEMM program, of which the run-time extents choose one for each call.

A config is chosen for the typical extents, and two of its assumptions may fail at others: that the tiles are few enough
to split K, and that the pitches are aligned. The program then holds a kernel that does without the assumption.
"""

import math
from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import Size, Symbolic, bind, ceil_div, known_factor, minimum, product, symbol
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.gemm.grid import output_tiles
from tcsched._kernels.templates.registry import GENERAL_TEMPLATES, template_named
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import MAX_EXTENT, Workload

# Unaligned rows pass through registers, which leaves too few for a wide or a deep tile.
_SIDES, _WARPS, _K_BYTES = (16, 32, 64, 128), (1, 2, 4), 64
_UNALIGNED_SPACE = {"block_m": _SIDES, "block_n": _SIDES, "warps_m": _WARPS, "warps_n": _WARPS, "stages": (2, 3)}
_UNALIGNED_DEFAULTS = {"warps_m": 2, "warps_n": 2, "stages": 3}


@dataclass(frozen=True)
class Alternative:
    suffix: str  # of its kernels' names
    workload: Workload  # its typical extents say how aligned the pitches are
    config: Config
    condition: Size  # of the run-time extents. Exactly one alternative's holds


def alternatives(workload: Workload, gpu: Gpu, config: Config) -> list[Alternative]:
    """The first has the given config, and is the one that runs at the typical extents."""
    needs = _needs(workload, config)
    found = [Alternative("", workload, config, _all_of(*needs))]
    if config["split_k"] > 1 and workload.dynamic:
        few = Symbolic("<=", (_tiles(workload, config), most_tiles_to_split(workload, gpu, config)))
        if isinstance(few.operands[0], Symbolic):
            found = [
                Alternative("", workload, config, _all_of(*needs, few)),
                Alternative("_unsplit", workload, {**config, "split_k": 1}, _all_of(*needs, _fails(few))),
            ]
    if needs:
        unaligned = _unaligned(workload)
        general = _general_config(unaligned, gpu, config)
        found.append(Alternative("_unaligned", unaligned, general, _fails(_all_of(*needs))))
    return found


def workspace_bytes(workload: Workload, gpu: Gpu, config: Config) -> Size:
    """Split-K's partial sums. With run-time extents it grows with each of them, up to a fixed size."""
    if config["split_k"] == 1:
        return 0
    view = tiled_view(view_of(_unaligned(workload)), config)
    most = most_tiles_to_split(workload, gpu, config) * config["block_m"] * config["block_n"]
    outputs = product(view.extent(role) for role in (Role.BATCH, Role.ROW, Role.COLUMN))
    return minimum(outputs, most) * (config["split_k"] * PARTIAL_SUM_BYTES)


def most_partial_sum_bytes(workload: Workload, gpu: Gpu, config: Config) -> int:
    return bind(workspace_bytes(workload, gpu, config), dict.fromkeys(workload.dynamic, MAX_EXTENT))


def _needs(workload: Workload, config: Config) -> list[Size]:
    """What the config's kernel asks of the extents, whatever its split."""
    assumed = view_of(workload).assumed_sizes
    needs: list[Size] = [Symbolic("==", (symbol(key) % known_factor(size), 0)) for key, size in assumed.items()]
    if "k" in workload.dynamic and template_named(config["template"]) not in GENERAL_TEMPLATES:
        needs.append(Symbolic("<=", (1, symbol("k"))))  # the driver encodes no tensor map of an empty tensor
    return needs


def _tiles(workload: Workload, config: Config) -> Size:
    batch, rows, columns = map(tiled_view(view_of(workload), config).extent, (Role.BATCH, Role.ROW, Role.COLUMN))
    return math.prod((batch, ceil_div(rows, config["block_m"]), ceil_div(columns, config["block_n"])))


def most_tiles_to_split(workload: Workload, gpu: Gpu, config: Config) -> int:
    """Once the tiles fill half of the SMs, the partial sums cost about what a split gains."""
    return max(output_tiles(view_of(workload), config), gpu.sms // 2)


def _unaligned(workload: Workload) -> Workload:
    return workload.resized(**{key: workload.extents[key] - 1 for key in view_of(workload).assumed_sizes})


def _general_config(workload: Workload, gpu: Gpu, config: Config) -> Config:
    """The nearest config of a template that takes any GEMM."""
    own = template_named(config["template"])
    template = own if own in GENERAL_TEMPLATES else GENERAL_TEMPLATES[0]
    given = {"block_k": _K_BYTES // itemsize(workload.dtype), "split_k": 1, "fragment_m": 16}
    return template.nearest_legal(workload, gpu, _UNALIGNED_SPACE, given, {**config, **_UNALIGNED_DEFAULTS, **given})


def _all_of(*conditions: Size) -> Size:
    return Symbolic("and", conditions) if len(conditions) > 1 else conditions[0] if conditions else 1


def _fails(condition: Size) -> Size:
    return Symbolic("==", (condition, 0))
