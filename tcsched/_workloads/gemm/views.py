"""Matmuls and convolutions, each as one implicit GEMM.

out[batch, row, column] is the sum over k of a[batch, row, k] × b[batch, column, k].
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tcsched._base.dtypes import is_integer, itemsize
from tcsched._base.sizes import Size, bind, ceil_div, known_factor, product, round_up, symbol
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Axis, Index, Role, make_access
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import TensorSpec, Workload

MIN_ASYNC_BYTES = 4  # the narrowest cp.async

_Axes = tuple[tuple[Axis, ...], ...]


@dataclass(frozen=True, eq=False)
class GemmView:
    workload: GemmWorkload
    axes: _Axes  # by role
    a: Access
    b: Access
    out_indices: tuple[Index, ...]
    # Run-time extents that the view takes to be multiples of some number, each as such a product: `8 * (k // 8)`.
    assumed_sizes: Mapping[str, Size] = field(default_factory=dict)
    pixel_box: tuple[int, ...] = ()  # its sides, if a convolution's rows run box by box
    run: int = 0  # if a gated GEMM's columns come from its halves in turn, how many at a time

    def extent(self, role: Role) -> Size:
        return product(axis.extent for axis in self.axes[role])

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Batch, rows, columns and reduction, with run-time extents at their typical values."""
        return tuple(bind(self.extent(role), self.workload.extents) for role in Role)

    @functools.cached_property
    def out(self) -> Access:
        return _access(self.workload.output, self.out_indices, self.axes, self.assumed_sizes)

    @functools.cached_property
    def epilogue_inputs(self) -> tuple[Access, ...]:
        """The tensors that the workload's epilogue reads."""
        return tuple(self.beside_output(one, followed_dims(self.workload, one)) for one in self.workload.epilogue_specs)

    @property
    def operands(self) -> tuple[tuple[Access, Role], tuple[Access, Role]]:
        return (self.a, Role.ROW), (self.b, Role.COLUMN)

    @property
    def run_starts(self) -> tuple[int, ...]:
        """How far from its first column lies each of the columns that make one output."""
        return (0, self.run) if self.run else (0,)

    def by_column(self, access: Access) -> Access:
        """A tensor of the workload's own view, with its columns in this view's order."""
        return access.with_halves_interleaved(self.run) if self.run else access

    def beside_output(self, tensor: TensorSpec, dims: Sequence[int | None]) -> Access:
        """An epilogue's tensor. `dims` gives the output dimension that each of its own follows; None stays at 0."""
        if self.run:
            return self.by_column(view_of(self.workload).beside_output(tensor, dims))
        indices = [Index({}) if dim is None else self.out_indices[dim] for dim in dims]
        return _access(tensor, indices, self.axes, self.assumed_sizes)


def _access(tensor: TensorSpec, indices: Sequence[Index], axes: _Axes, assumed_sizes: Mapping[str, Size]) -> Access:
    return make_access(tensor, indices, axes, shape=[assumed_sizes.get(str(size), size) for size in tensor.shape])


def followed_dims(workload: GemmWorkload, tensor: TensorSpec) -> Sequence[int | None]:
    """For each dimension of one of the epilogue's tensors, the output's that it follows. A scalar follows none."""
    if len(tensor.shape) > 1:
        pairs = enumerate(zip(tensor.shape, workload.result_shape, strict=True))
        return [dim if own == whole else None for dim, (own, whole) in pairs]
    return [None if tensor.shape == (1,) else workload.channel_axis]


@functools.lru_cache(maxsize=2048)
def view_of(workload: Workload) -> GemmView:
    """For code that is handed GEMM workloads only, as a GEMM template is."""
    if isinstance(workload, Matmul):
        return _matmul_view(workload.without_rotary)
    assert isinstance(workload, Conv)
    return _conv_view(workload)


def _conv_view(conv: Conv) -> GemmView:
    view = _transposed_conv_view(conv) if conv.transposed else _forward_conv_view(conv)
    # Templates store vectors along columns, so the output's contiguous axis must be one.
    return view if conv.channels_last else _swapped(view)


def _matmul_view(matmul: Matmul) -> GemmView:
    assumed = _aligned_pitches(matmul)
    batch = () if matmul.b is None else (Axis(matmul.size("b")),)
    m, n, k = (Axis(assumed.get(key, matmul.size(key))) for key in "mnk")
    axes = (batch, (m,), (n,), (k,))
    x, w = replace(matmul.inputs[0], dtype=matmul.dtype), matmul.inputs[1]  # x is as a norm leaves it

    def indices(*order: Axis) -> tuple[Index, ...]:
        return tuple(Index({axis: 1}) for axis in (*batch, *order))

    a = _access(x, indices(k, m) if matmul.transpose_a else indices(m, k), axes, assumed)
    depth = Axis(matmul.row_bytes) if isinstance(matmul, PackedDense) else k  # packed weights are indexed by the byte
    b = _access(w, indices(n, depth) if matmul.transpose_b else indices(depth, n), (*axes[:3], (depth,)), assumed)
    return GemmView(matmul, axes, a, b, indices(m, n), assumed)


def _aligned_pitches(matmul: Matmul) -> dict[str, Size]:
    """A run-time extent that is a tensor's pitch is taken to be as aligned as its typical value, up to a vector."""
    tensors, assumed = (*matmul.inputs, matmul.output), {}
    for key, typical in matmul.extents.items():
        vectors = [VECTOR_BYTES // itemsize(each.dtype) for each in tensors if each.shape[-1] == symbol(key)]
        if (multiple := math.gcd(typical, max(vectors, default=1))) > 1:
            assumed[key] = symbol(key) // multiple * multiple
    return assumed


class _ConvAxes:
    """The axes that convolutions of both directions have, and the indices that they make."""

    def __init__(self, conv: Conv) -> None:
        self.conv = conv
        self.group, self.image = Axis(conv.groups), Axis(conv.size("n"))
        self.ci, self.co = Axis(conv.ci // conv.groups), Axis(conv.co // conv.groups)

    def in_group(self, channel: Axis) -> Index:
        return Index({self.group: bind(channel.extent, {}), channel: 1})

    def image_indices(self, spatial: Sequence[Index], channel: Axis) -> tuple[Index, ...]:
        image, channels = Index({self.image: 1}), self.in_group(channel)
        return (image, *spatial, channels) if self.conv.channels_last else (image, channels, *spatial)

    def weight_indices(self, taps: Sequence[Index]) -> list[Index]:
        by_letter = dict(zip(self.conv.spatial, taps, strict=True))
        if self.conv.transposed:
            by_letter.update(I=self.in_group(self.ci), O=Index({self.co: 1}))
        else:
            by_letter.update(I=Index({self.ci: 1}), O=self.in_group(self.co))
        return [by_letter[letter] for letter in self.conv.kernel_layout]

    def reduction(self, taps: Sequence[Axis]) -> tuple[Axis, ...]:
        return (*taps, self.ci) if self.conv.channels_last else (self.ci, *taps)


def _forward_conv_view(conv: Conv) -> GemmView:
    named = _ConvAxes(conv)
    pixels, taps = [Axis(size) for size in conv.output_sizes], [Axis(size) for size in conv.kernel]
    axes = ((named.group,), (named.image, *pixels), (named.co,), named.reduction(taps))
    window = [
        Index({pixels[dim]: conv.stride[dim], taps[dim]: conv.dilation[dim]}, -conv.pad[dim])
        for dim in range(conv.rank)
    ]
    x, w = conv.inputs[:2]
    x_indices = named.image_indices(window, named.ci)
    w_indices = named.weight_indices([Index({tap: 1}) for tap in taps])
    out_indices = named.image_indices([Index({pixel: 1}) for pixel in pixels], named.co)
    view = GemmView(conv, axes, make_access(x, x_indices, axes), make_access(w, w_indices, axes), out_indices)
    return _with_whole_window_rows(view, conv, x_indices, w_indices)


def _with_whole_window_rows(view: GemmView, conv: Conv, x_indices: Sequence[Index], w_indices: list[Index]) -> GemmView:
    """Where a pixel is too small for a wide load, as a three-channel one is, load along the window's whole row.

    A row of the window is contiguous, and it moves by stride × channels. If its start is still too poorly aligned for
    an asynchronous copy, or the weight has a pitch for it, the row grows to aligned ends, and the elements that it
    gains are masked.
    """
    widest = VECTOR_BYTES // itemsize(conv.dtype)
    step, start, length = conv.stride[-1] * conv.ci, -conv.pad[conv.rank - 1] * conv.ci, conv.kernel[-1] * conv.ci
    possible = math.gcd(widest, step, known_factor(conv.image_sizes[-1]) * conv.ci)
    contiguous = conv.channels_last and conv.groups == conv.dilation[-1] == 1 and "WI" in conv.kernel_layout
    if not contiguous or possible <= math.gcd(widest, conv.ci):
        return view
    natural = math.gcd(possible, start, length)
    vector = natural if natural * itemsize(conv.dtype) >= MIN_ASYNC_BYTES and not conv.kernel_pitch else possible
    lead = start % vector
    row = Axis(round_up(lead + length, vector))
    axes = (*view.axes[: Role.REDUCTION], (*view.axes[Role.REDUCTION][:-2], row))
    in_window = Index({row: 1}, -lead)
    x, w = conv.inputs[:2]
    a = make_access(
        x,
        [*x_indices[:-2], Index({view.axes[Role.ROW][-1]: step, row: 1}, start - lead)],
        axes,
        shape=(*x.shape[:-2], product(x.shape[-2:])),
        masks=[] if in_window.stays_below(length) else [(in_window, length)],
    )
    dim = conv.kernel_layout.index("WI")
    w_shape = (*w.shape[:dim], product(w.shape[dim : dim + 2]), *w.shape[dim + 2 :])
    b = make_access(w, [*w_indices[:dim], in_window, *w_indices[dim + 2 :]], axes, shape=w_shape)
    return replace(view, axes=axes, a=a, b=b)


def _transposed_conv_view(conv: Conv) -> GemmView:
    """One GEMM for each phase of the stride, so that no multiply is spent on the zeros between inputs.

    Input i and tap t reach output i × stride + t × dilation − pad. Write t = tap × stride + phase, and that output is
    pixel × stride + phase × dilation − pad, with pixel = i + tap × dilation. The phases cover every output once
    as long as stride and dilation share no factor, which the legality rule demands.
    """
    named = _ConvAxes(conv)
    phases, pixels, taps, x_spatial, w_spatial, out_spatial = [], [], [], [], [], []
    for dim, size in enumerate(conv.image_sizes):
        stride, dilation, pad = conv.stride[dim], conv.dilation[dim], conv.pad[dim]
        first = ceil_div(pad - (stride - 1) * dilation, stride)
        past_input = (conv.output_offset(dim) - 1 + pad) // stride  # the last pixel, less the input's size
        pixel = Axis(size + (past_input - first + 1))
        phase, tap = Axis(stride), Axis(ceil_div(conv.kernel[dim], stride))
        phases.append(phase)
        pixels.append(pixel)
        taps.append(tap)
        x_spatial.append(Index({pixel: 1, tap: -dilation}, first))
        w_spatial.append(Index({tap: stride, phase: 1}))
        out_spatial.append(Index({pixel: stride, phase: dilation}, first * stride - pad))
    axes = ((named.group, *phases), (named.image, *pixels), (named.co,), named.reduction(taps))
    x, w = conv.inputs[:2]
    # A tap past the kernel's end has a weight of zero. Its input is masked too, since zero times an infinity is a NaN.
    past_end = [(tap, size) for tap, size in zip(w_spatial, conv.kernel, strict=True) if not tap.stays_below(size)]
    a = make_access(x, named.image_indices(x_spatial, named.ci), axes, masks=[] if is_integer(conv.dtype) else past_end)
    b = make_access(w, named.weight_indices(w_spatial), axes)
    return GemmView(conv, axes, a, b, named.image_indices(out_spatial, named.co))


def _swapped(view: GemmView) -> GemmView:
    order = (Role.BATCH, Role.COLUMN, Role.ROW, Role.REDUCTION)
    a, b = (replace(access, sub_axes=tuple(access.sub_axes[role] for role in order)) for access in (view.b, view.a))
    return replace(view, axes=tuple(view.axes[role] for role in order), a=a, b=b)
