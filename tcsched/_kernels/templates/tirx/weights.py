"""Requesting a block's first weights while the launch before it still runs."""

from tcsched._base.sizes import ceil_div
from tcsched._kernels.hardware import PREFETCH_BYTES
from tcsched._kernels.templates.gemm.copies import copy_kind
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, divide
from tcsched._kernels.templates.tirx.iterators import GemmIndex, TensorIterator, is_before_edge
from tcsched._kernels.templates.tirx.ptx import memory
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView

K = Role.REDUCTION


def prefetch_weights(kernel: KernelBuilder, view: GemmView, config: Config, tile: Tile) -> None:
    """Have L2 fetch what the first stages will hold. That is safe even if the earlier launch is writing it."""
    access, role = next(each for each in view.operands if each[0].tensor.name == view.workload.inputs[1].name)
    along = copy_kind(access, role).along
    if not access.is_contiguous_along(along):
        return
    across, step = role if along == K else K, PREFETCH_BYTES // access.itemsize
    extents = {role: config["block_m" if role == Role.ROW else "block_n"], K: config["block_k"] * config["stages"]}
    in_line, iterator = ceil_div(extents[along], step), TensorIterator(kernel, access, tile.batch)
    requests = extents[across] * in_line
    with kernel.loop("prefetch", ceil_div(requests, kernel.threads)) as trip:
        request = kernel.let("request", trip * kernel.threads + kernel.thread)
        line, part = divide(request, in_line)
        in_tile = {across: line, along: part * step}
        own = GemmIndex(kernel.let("prefetched", tile.start(role) + in_tile[role]))
        k = GemmIndex(kernel.let("prefetched_k", tile.k_start + in_tile[K]))
        offset = iterator.start + iterator.part(role, own) + iterator.part(K, k)
        edges = is_before_edge(kernel, view, role, own, extents[role]), k.value < tile.k_end
        memory.prefetch(kernel, offset.nbytes, all_of(request < requests, *edges, iterator.inside(offset)))
