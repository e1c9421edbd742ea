"""A GEMM's tensors as TMA moves them. A box is named by its GEMM indices, even where it is one of an image's pixels."""

from tcsched._kernels.templates.gemm import conv_maps
from tcsched._kernels.templates.gemm.conv_maps import CHANNEL, GROUP, PHASE, POSITION, Dimension
from tcsched._kernels.templates.gemm.tma import is_plain, tma_layout
from tcsched._kernels.templates.tirx.builder import KernelBuilder, divide, select, total
from tcsched._kernels.templates.tirx.ptx.tma import Corner, TmaTensor
from tcsched._kernels.templates.warp_specialized.plan import output_matrix
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.pixel_boxes import part_of_box
from tcsched._workloads.gemm.views import GemmView, view_of


def tma_tensor(
    kernel: KernelBuilder, view: GemmView, access: Access, roles: tuple[Role, Role], line_bytes: int, lines: int
) -> TmaTensor:
    """The tensor's matrices are indexed by `roles`."""
    if view.run and access in (view.b, view.out):
        return _Gated(kernel, view, access, roles, line_bytes, lines)
    if is_plain(access, roles):
        layout = tma_layout(access, roles)
        return TmaTensor(kernel, layout.tensor_map(line_bytes, lines), layout.roles)
    return (_Input if Role.REDUCTION in roles else _Output)(kernel, view, access, line_bytes, lines)


class _Gated(TmaTensor):
    """A gated GEMM's weight or output. A box lies within one run of columns, so the map is that of a plain matrix."""

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        access: Access,
        roles: tuple[Role, Role],
        line_bytes: int,
        lines: int,
    ) -> None:
        is_weight = access == view.b
        layout = tma_layout(view_of(view.workload).b if is_weight else output_matrix(view), roles)
        self._run, self._second_half = view.run, view.workload.output_shape[-1] if is_weight else 0
        super().__init__(kernel, layout.tensor_map(line_bytes, lines), layout.roles)

    def coordinates(self, corner: Corner) -> Corner:
        runs, within = divide(self.kernel.let("column", corner[Role.COLUMN]), self._run)
        group, half = divide(runs, 2)
        return {**corner, Role.COLUMN: total([group * self._run, half * self._second_half, within])}


class _Image(TmaTensor):
    def __init__(self, kernel: KernelBuilder, view: GemmView, access: Access, line_bytes: int, rows: int) -> None:
        assert isinstance(view.workload, Conv)
        self._view, self._conv = view, view.workload
        dimensions = (conv_maps.input_dimensions if access == view.a else conv_maps.output_dimensions)(self._conv)
        pixels = part_of_box(view.pixel_box, rows)
        tensor_map = conv_maps.image_map(access.tensor, dimensions, line_bytes, pixels)
        super().__init__(kernel, tensor_map, list(dimensions))

    def _output_pixel(self, row: PrimExpr) -> list[PrimExpr]:
        """A row's image, and its position along each axis."""
        box = self._view.pixel_box
        values = self._split(Role.ROW, row)
        places, within = values[: len(box)], values[len(box) :]
        return [total([place * side, at]) for place, side, at in zip(places, box, within, strict=True)]

    def _split(self, role: Role, index: PrimExpr) -> list[PrimExpr]:
        """The value of each of the role's axes. The first does not wrap."""
        values = []
        for axis in reversed(self._view.axes[role][1:]):
            index, value = divide(self.kernel.let("index", index), self.kernel.size(axis.extent))
            values.append(value)
        return [index, *reversed(values)]


class _Output(_Image):
    """The output, or a residual of its shape."""

    def coordinates(self, corner: Corner) -> dict[Dimension, PrimExpr]:
        positions = {(POSITION, axis): at for axis, at in enumerate(self._output_pixel(corner[Role.ROW]))}
        return {CHANNEL: corner[Role.COLUMN], GROUP: corner[Role.BATCH], **positions}


class _Input(_Image):
    def coordinates(self, corner: Corner) -> dict[Dimension, PrimExpr]:
        conv, k = self._conv, corner[Role.REDUCTION]
        image, *pixel = self._output_pixel(corner[Role.ROW])
        *taps, channel = self._split(Role.REDUCTION, k)
        found = {(POSITION, 0): image}
        for dim, (at, tap) in enumerate(zip(pixel, taps, strict=True)):
            # The padding is rounded up to whole strides, so that what is divided is never negative.
            strides_before, first_phase = divmod(-conv.pad[dim], conv.stride[dim])
            shift, phase = divide(total([tap * conv.dilation[dim], first_phase]), conv.stride[dim])
            found |= {(POSITION, 1 + dim): total([at, shift, strides_before]), (PHASE, 1 + dim): phase}
        in_pixel = total([corner[Role.BATCH] * (conv.ci // conv.groups), channel])
        channel = total([found[PHASE, conv.rank] * conv.ci, in_pixel])
        # Split-K's last parts may run past the last tap. B is zero there, and A must be too, as 0 × ∞ is a NaN.
        channel = select(k < conv.reduction_length, channel, conv.ci * conv.stride[-1])
        return {**found, CHANNEL: channel}
