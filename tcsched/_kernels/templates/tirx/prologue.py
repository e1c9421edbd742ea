"""The launch that prepares a GEMM's operands in the workspace: normalized rows, widened weights, or both."""

from dataclasses import replace

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.hardware import STEP_K
from tcsched._kernels.templates.checks import is_turing
from tcsched._kernels.templates.tirx.builder import KernelBuilder, cast, divide, total, unsigned
from tcsched._kernels.templates.tirx.ptx import memory
from tcsched._kernels.templates.tirx.row_norm import write_normalized_rows
from tcsched._kernels.templates.tirx.widening import Widening
from tcsched._runtime.program import WORKSPACE, Launch, Scalar
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import TensorSpec

_WARPS = 4
_VECTORS_OF_A_THREAD = 4  # of widened weights. Their loads are in flight together


def prologue_kernel(
    view: GemmView, gpu: Gpu, name: str, normalized: Access | None, packed: PackedDense | None
) -> tuple[PrimFunc, Launch]:
    """The first blocks normalize the rows, and the others widen the weights."""
    name += "_widen" if packed else "_norm"
    kernel = KernelBuilder(name, WARP * _WARPS, view.workload.dynamic, for_turing=is_turing(gpu))
    rows = view.extent(Role.ROW) if normalized else 0

    def normalize() -> None:
        if normalized:
            write_normalized_rows(kernel, view, normalized.origin[0] * normalized.itemsize)

    if packed:
        block = kernel.let("weight_block", kernel.block - kernel.size(ceil_div(rows, _WARPS)))
        with kernel.when(block >= 0):
            _write_widened(kernel, packed, block)
        with kernel.otherwise():
            normalize()
        tiling = ceil_div(rows, _WARPS) + ceil_div(_vectors(packed), kernel.threads * _VECTORS_OF_A_THREAD), 1
    else:
        normalize()
        tiling = rows, _WARPS
    function, launch = kernel.finish([tiling], shared_bytes=0)
    return function, replace(launch, is_prologue=True)


def reading_widened(launch: Launch) -> Launch:
    """A launch for float16 weights, which finds them at the start of the workspace."""
    args = (
        arg if isinstance(arg, Scalar) or arg.tensor != "w" else replace(arg, tensor=WORKSPACE) for arg in launch.args
    )
    return replace(launch, args=tuple(args))


def _vectors(workload: PackedDense) -> int:
    assert workload.k % STEP_K == 0  # as TMA needs
    return workload.n * workload.k // STEP_K


def _write_widened(kernel: KernelBuilder, workload: PackedDense, block: PrimExpr) -> None:
    first = kernel.let("first_vector", block * (kernel.threads * _VECTORS_OF_A_THREAD) + kernel.thread)
    w, *by_block = workload.weight_tensors
    loaded = []
    for ahead in range(0, kernel.threads * _VECTORS_OF_A_THREAD, kernel.threads):
        vector, inside = first + ahead, first < _vectors(workload) - ahead
        channel, in_row = (kernel.let("index", each) for each in divide(vector, workload.k // STEP_K))
        step_bytes = STEP_K * workload.bits // 8
        words = memory.load_global(kernel, _address(kernel, w, channel, in_row * step_bytes), step_bytes, inside)
        place = kernel.let("place", divide(in_row * STEP_K, workload.block)[0])
        values = {each.name: _block_value(kernel, workload, each, channel, place, inside) for each in by_block}
        loaded.append((vector, inside, words, values))
    for vector, inside, words, values in loaded:
        address = kernel.address_of(WORKSPACE) + cast(vector, "int64") * VECTOR_BYTES
        widened = Widening(kernel, workload, values).widen_in_order(words)
        memory.store(kernel, "global", address, widened, VECTOR_BYTES, inside)


def _block_value(
    kernel: KernelBuilder,
    workload: PackedDense,
    tensor: TensorSpec,
    channel: PrimExpr,
    place: PrimExpr,
    inside: PrimExpr,
) -> PrimExpr:
    """A word whose low bits are the scale, zero point or offset at this place in a channel's row."""
    size = itemsize(tensor.dtype)
    element, field = divide(place, 8 // workload.bits if tensor.dtype == "uint8" else 1)
    (word,) = memory.load_global(kernel, _address(kernel, tensor, channel, cast(element, "int64") * size), size, inside)
    return word >> unsigned(field * workload.bits)


def _address(kernel: KernelBuilder, tensor: TensorSpec, channel: PrimExpr, byte: PrimExpr) -> PrimExpr:
    row_bytes = tensor.shape_at({})[1] * itemsize(tensor.dtype)
    return total([kernel.address_of(tensor.name), cast(channel, "int64") * row_bytes, cast(byte, "int64")])
