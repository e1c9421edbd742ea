"""Discrete Fourier transforms, by their definition: one of length n takes n² multiplications."""

import numpy as np
from tvm import tirx

from tcsched._compiler.frontend.limits import MOST_DFT_LENGTH
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of, in_float32
from tcsched._compiler.frontend.ops.compute import as_index, compute
from tcsched._compiler.graph.exprs import as_constant, dims_of, dtype_of, is_static, simplified
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


def _transform(x: Expr, axis: int, length: Dim, *, inverse: bool, onesided: bool) -> Expr:
    """The last axis holds a real part and perhaps an imaginary one. The signal is cut or zero-padded to `length`."""
    shape, gives_real = dims_of(x), inverse and onesided
    given, parts = shape[axis], shape[-1]
    if not is_static([length, given, parts]) or length < 1 or parts > 2 or axis == len(shape) - 1:
        raise ValueError("it needs a fixed length, and a last axis of real and imaginary parts")
    if length > MOST_DFT_LENGTH:
        raise ValueError(f"its length is {length:,}, and the limit is {MOST_DFT_LENGTH:,}")
    half = length // 2 + 1
    shape[axis], shape[-1] = half if onesided and not inverse else length, 1 if gives_real else 2
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length) / (length if inverse else 1)
    # By the power of the root, the input's part and the output's part.
    factors = np.array([[roots.real, roots.imag], [-roots.imag, roots.real]]).transpose(2, 0, 1)

    def term(index: list[PrimExpr], x: Tensor, factors: Tensor) -> PrimExpr:
        *own, result_part, at, part = index
        value = x(*own[:axis], at, *own[axis + 1 :], part) * factors(at * own[axis] % length, part, result_part)
        # Each frequency between 0 and the highest stands for its conjugate too.
        return tirx.Select(tirx.all(at > 0, 2 * at < length), 2 * value, value) if gives_real else value

    over = [min(given, half if gives_real else length), parts]
    return compute("dft", shape, term, x, as_constant(factors, dtype_of(x)), over=over)


@in_float32
def _dft(node: Node) -> Expr:
    x, inverse, onesided = node.tensor(0), *(bool(node.attributes[key]) for key in ("inverse", "onesided"))
    (axis,) = (axis_of(axis, x.ty.ndim) for axis in node.argument("axis", 2) or [-2])
    given = dims_of(x)[axis]
    (length,) = node.argument("dft_length", 1) or [2 * (given - 1) if inverse and onesided else given]
    return _transform(x, axis, length, inverse=inverse, onesided=onesided)


@in_float32
def _short_time(node: Node) -> Expr:
    x, window = node.tensor(0), node.tensor(2)
    batch, samples, *parts = dims_of(x)  # PyTorch's legacy exporter leaves the parts out
    (step,) = node.argument("frame_step", 1) or []
    (length,) = node.argument("frame_length", 3) or ([samples] if window is None else dims_of(window))
    node.relations.require_not_negative(samples - length)

    def element(index: list[PrimExpr], x: Tensor, *windows: Tensor) -> PrimExpr:
        value = x(index[0], index[1] * as_index(step) + index[2], *index[3 : 3 + len(parts)])
        return value * windows[0](index[2]) if windows else value

    shape = [batch, simplified((samples - length) // step + 1), length, *(parts or [1])]
    frames = compute("frames", shape, element, x, *([] if window is None else [node.fitted(window, [length])]))
    return _transform(frames, 2, length, inverse=False, onesided=bool(node.attributes["onesided"]))


CONVERTERS = {
    "DFT": Converter(_dft, "axis inverse onesided"),
    "STFT": Converter(_short_time, "onesided"),
}
