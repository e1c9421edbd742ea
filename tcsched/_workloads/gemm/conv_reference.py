"""A convolution's accumulators in NumPy, whole and at chosen outputs."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.reference import GemmReference


class ConvReference(GemmReference[Conv]):
    def accumulators(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        conv = self.workload
        x = np.moveaxis(x, conv.channel_axis, -1)
        w = w.transpose([conv.kernel_layout.index(letter) for letter in conv.spatial + "IO"])
        out = _scatter(conv, x, w) if conv.transposed else _gather(conv, x, w)
        return np.moveaxis(out, -1, conv.channel_axis)

    def group_of(self, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        return channels // (self.workload.co // self.workload.groups)

    def gather_operands(
        self, x: np.ndarray, w: np.ndarray, rows: np.ndarray, channels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        conv = self.workload
        ci, co = conv.ci // conv.groups, conv.co // conv.groups
        group = channels[0] // co
        group_inputs = slice(group * ci, (group + 1) * ci)
        x = np.moveaxis(x, conv.channel_axis, -1)[..., group_inputs]
        w = w.transpose([conv.kernel_layout.index(letter) for letter in conv.spatial + "OI"])
        image, *spatial = np.unravel_index(rows, (conv.n, *conv.output_image))
        stride, pad, dilation, size = (
            np.array(values[: conv.rank])[:, None] for values in (conv.stride, conv.pad, conv.dilation, conv.image)
        )
        for tap in np.ndindex(*conv.kernel):
            shift = np.array(tap)[:, None] * dilation - pad
            if conv.transposed:
                source, between = np.divmod(np.array(spatial) - shift, stride)
                weights = w[tap][channels % co, group_inputs]
            else:
                source = np.array(spatial) * stride + shift
                between, weights = np.zeros_like(source), w[tap][channels]
            inside = ((source >= 0) & (source < size) & (between == 0)).all(axis=0)
            pixels = (image, *np.where(inside, source, 0))
            yield x[pixels] * inside[:, None], weights


def _windows(conv: Conv, counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each tap, with the slice of a padded channels-last image that `counts` strided windows meet through it."""
    for tap in itertools.product(*map(range, conv.kernel)):
        spans = zip(tap, conv.dilation, conv.stride, counts, strict=True)
        yield tap, (slice(None), *(slice(t * d, t * d + (count - 1) * s + 1, s) for t, d, s, count in spans))


def _gather(conv: Conv, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    padded = np.pad(x, [(0, 0), *zip(conv.pad[: conv.rank], conv.pad[conv.rank :], strict=True), (0, 0)])
    out = np.zeros((len(x), *conv.output_image, conv.co))
    for tap, window in _windows(conv, conv.output_image):
        out += _grouped_matmul(padded[window], np.split(w[tap], conv.groups, axis=1))
    return out


def _scatter(conv: Conv, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    sides = list(zip(conv.pad[: conv.rank], conv.output_image, conv.pad[conv.rank :], strict=True))
    padded = np.zeros((len(x), *map(sum, sides), conv.co))
    for tap, window in _windows(conv, conv.image):
        padded[window] += _grouped_matmul(x, np.split(w[tap], conv.groups, axis=0))
    unpadded = (slice(None), *(slice(before, before + size) for before, size, _ in sides))
    return padded[unpadded]


def _grouped_matmul(pixels: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    groups = zip(np.split(pixels, len(weights), axis=-1), weights, strict=True)
    return np.concatenate([np.tensordot(part, weight, axes=1) for part, weight in groups], axis=-1)
