"""The windows of 16 output pixels: their copy into a stage, and each group's fragments of A from there."""

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import MMA_M, QUAD, ROWS_AT_ONCE, WORD_BYTES
from tcsched._kernels.templates.grouped.plan import Plan
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, divide, select, typed
from tcsched._kernels.templates.tirx.iterators import GemmIndex, Offset, TensorIterator, is_before_edge
from tcsched._kernels.templates.tirx.ptx import cp_async, memory
from tcsched._kernels.templates.tirx.ptx.mma import Fragment
from tcsched._kernels.templates.tirx.shared_tiles import PaddedTile
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import view_of


class WindowCopy:
    """A thread copies for one pixel. Its neighbours take the next channels, whichever groups those belong to."""

    def __init__(self, kernel: KernelBuilder, plan: Plan, first_group: PrimExpr) -> None:
        self.kernel, self.plan, self.view = kernel, plan, view_of(plan.conv)
        self._pass_bytes = kernel.threads // MMA_M * VECTOR_BYTES
        row, in_line = divide(kernel.thread, kernel.threads // MMA_M)
        self._row, byte = kernel.let("copied_row", row), kernel.let("copied_byte", in_line * VECTOR_BYTES)
        self._tile = PaddedTile(plan.row_pitch)
        self._shared_offset = kernel.let("copy_offset", self._tile.offset(self._row, byte))
        self._byte_in_pixel = kernel.let("byte_in_pixel", first_group * plan.group_bytes + byte)
        self._iterator = TensorIterator(kernel, self.view.a, 0)
        shift = Offset.of([self._byte_in_pixel.astype("int64"), *[0] * len(self.view.a.bounds)])
        self._start = self._iterator.named(self._iterator.start + shift)
        channels = plan.group_bytes // self.view.a.itemsize
        self._taps = [self._iterator.part(Role.REDUCTION, GemmIndex(tap * channels)) for tap in range(plan.taps)]

    def request(self, stage: PrimExpr, top: PrimExpr) -> None:
        """Padding, and pixels and channels past the tensor's, arrive as zeros."""
        kernel, plan, pixel_bytes = self.kernel, self.plan, self.plan.conv.groups * self.plan.group_bytes
        row = GemmIndex(kernel.let("window", top + self._row))
        window = self._iterator.named(self._start + self._iterator.part(Role.ROW, row))
        in_rows = is_before_edge(kernel, self.view, Role.ROW, row, MMA_M)
        for index, tap in enumerate(self._taps):
            for byte in range(0, plan.line_bytes, self._pass_bytes):
                in_pixel = pixel_bytes % plan.line_bytes == 0 or self._byte_in_pixel < pixel_bytes - byte
                inside = all_of(in_rows, in_pixel, self._iterator.inside(window + tap))
                to = self._tile.moved(stage, self._shared_offset, 0, index * plan.tap_pitch + byte)
                source, skip = (window + tap).nbytes + byte, select(inside, 0, 1) == 1
                cp_async.copy(kernel, to, source, VECTOR_BYTES, skip=skip, through_l1=True)  # windows overlap


class WindowFragments:
    """No fragment holds two groups' channels, so an infinity stays in its group.

    The order of K is free as long as B's is the same: a lane takes whole vectors, every fourth of its group's window.
    """

    def __init__(self, kernel: KernelBuilder, plan: Plan) -> None:
        self.kernel, self.plan, self._tile = kernel, plan, PaddedTile(plan.row_pitch)
        warp, lane = divide(kernel.thread, WARP)
        row, self._in_quad = (kernel.let("in_warp", index) for index in divide(lane, QUAD))
        in_tap = plan.group_bytes // plan.vector_bytes
        tap, vector = divide(self._in_quad, in_tap)
        in_line = warp * (plan.warp_groups * plan.group_bytes) + vector * VECTOR_BYTES
        self._offset = kernel.let("fragment_offset", self._tile.offset(row, tap * plan.tap_pitch) + in_line)
        self._load_pitch = QUAD // in_tap * plan.tap_pitch

    def load(self, stage: PrimExpr) -> list[list[Fragment]]:
        """For each of the warp's groups, the fragment of each K step."""
        plan, fragments = self.plan, []
        group_words = plan.vector_bytes // WORD_BYTES
        for byte in range(0, plan.warp_groups * plan.group_bytes, max(plan.group_bytes, VECTOR_BYTES)):
            upper, lower = (self._load_row(stage, down, byte) for down in (0, ROWS_AT_ONCE))
            for first in range(0, VECTOR_BYTES // WORD_BYTES, group_words):
                words = [
                    word
                    for above, below in zip(upper, lower, strict=True)
                    for index in range(first, first + group_words)
                    for word in (above[index], below[index])
                ]
                words += [typed(0, "uint32")] * (-len(words) % 4)
                fragments.append([words[start : start + 4] for start in range(0, len(words), 4)])
        return fragments

    def _load_row(self, stage: PrimExpr, down: int, byte: int) -> list[list[PrimExpr]]:
        vectors = []
        for load in range(self.plan.loads):
            address = self._tile.moved(stage, self._offset, down, byte + load * self._load_pitch)
            inside = has_vector(self.plan, load, self._in_quad)
            vectors.append(memory.load_shared(self.kernel, address, VECTOR_BYTES, inside))
        return vectors


def has_vector(plan: Plan, load: int, in_quad: PrimExpr) -> PrimExpr:
    """Past the window's end, a lane has zeros for both operands."""
    left = plan.vectors - load * QUAD
    return left >= QUAD or in_quad < left
