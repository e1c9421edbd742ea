"""What a dense's norm takes: shared memory where each block repeats it, and otherwise a launch and a workspace."""

from collections.abc import Sequence

import numpy as np

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import bind, ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.occupancy import occupancy_of
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.gemm.grid import k_tiles_per_split
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.norm import LAYER
from tcsched._workloads.gemm.views import GemmView

LOADS_IN_FLIGHT = 8  # vectors of a row that a lane loads before it needs the first
STATISTICS_BYTES = 2 * WORD_BYTES  # of one row: the factor that scales it, and its mean


def held_columns(view: GemmView, config: Config) -> int:
    """How many of the norm's weights a block needs."""
    return bind(k_tiles_per_split(view, config), {}) * config["block_k"]


def shared_bytes_of_norm(view: GemmView, config: Config) -> int:
    """Its weights and the rows' statistics. A float32 `x` also has a tile of its own in each stage."""
    workload = view.workload
    assert workload.norm
    wide_tiles = workload.norm.float32_x * config["stages"] * config["block_m"] * config["block_k"] * WORD_BYTES
    weights = held_columns(view, config) * sum(itemsize(tensor.dtype) for tensor in workload.norm_tensors)
    return wide_tiles + weights + config["block_m"] * STATISTICS_BYTES


def with_norm_traits(traits: Kernels, view: GemmView, gpu: Gpu, is_inside: Sequence[bool]) -> Kernels:
    """`is_inside` has an entry for each kernel. A block that repeats the norm reads whole rows, whatever its split."""
    norm, (_, rows, _, depth), inside = view.workload.norm, view.shape, np.array(is_inside, bool)
    assert norm
    row_bytes, passes = depth * itemsize(norm.x_dtype), 2 if norm.kind == LAYER else 1
    trips_of_a_row = passes * ceil_div(row_bytes, WARP * LOADS_IN_FLIGHT * VECTOR_BYTES)
    block_rows = np.minimum(rows, traits.tile[0])
    waves = np.ceil(traits.blocks / (occupancy_of(traits, gpu).blocks * gpu.sms))
    rows_in_turn = np.where(inside, waves * np.ceil(block_rows / traits.warp_count), 1)
    repeated, launched = traits.blocks * block_rows * row_bytes * passes, rows * (row_bytes + depth * view.a.itemsize)
    return traits.with_values(
        extra_launches=traits.extra_launches + ~inside,
        extra_bytes=traits.extra_bytes + np.where(inside, repeated, launched),
        extra_l2_trips=traits.extra_l2_trips + trips_of_a_row * rows_in_turn,
    )
