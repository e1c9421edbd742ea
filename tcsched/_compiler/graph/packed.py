"""The operator that dequantizes a packed weight. It is never folded, and its result is never stored.

Its tensors are laid out as the kernel of `PackedDense` reads them. A linear layer is a matmul with its transpose, and
an embedding is a `take` of its rows, so the two can share one copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Generic, TypeAlias, TypeVar

import tvm
from tvm import relax

from tcsched._base.dtypes import BITS
from tcsched._compiler.graph.bit_fields import pack, unpack
from tcsched._compiler.graph.exprs import cast, dims_of, dtype_of, is_one, same_shape, shape_of
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._compiler.graph.layouts import transposed_from, without_reshapes
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.operators import define_operator
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.packed import FLOAT, PACKED, SMALLEST_BLOCK

DEQUANTIZE_PACKED = "dequantize_packed"

Emit: TypeAlias = Callable[[Expr], Expr]  # binds an expression, so that it has a type
TensorT = TypeVar("TensorT")


@dataclass(frozen=True)
class Packing:
    """The fields mean what `PackedDense`'s do. Weights that agree in all of them can be joined row by row."""

    k: int
    weight_dtype: str
    block: int
    zero_point: int | str
    offset: bool
    in_float32: bool  # if not, each operation is rounded to the result's dtype

    @property
    def bits(self) -> int:
        return BITS[self.weight_dtype]

    @property
    def is_signed(self) -> bool:
        return not self.weight_dtype.startswith("u")

    @property
    def byte_dtype(self) -> str:
        """Of its integers, once each has a byte."""
        return "int8" if self.is_signed else "uint8"

    @property
    def blocks(self) -> int:
        return -(-self.k // self.block)

    @property
    def row_bytes(self) -> int:
        return -(-self.k * self.bits // (8 * VECTOR_BYTES)) * VECTOR_BYTES

    @property
    def zero_point_bytes(self) -> int:
        return -(-self.blocks * self.bits // 8)

    def rounded_to(self, dtype: str) -> str:
        """The dtype of each operation, for a result of this one."""
        return "float32" if self.in_float32 else dtype


@dataclass(frozen=True, eq=False)
class PackedWeight(Generic[TensorT]):
    """The matrix [n, k] of (q − zero_point) × scale + offset. Each tensor has a row for each of the matrix's."""

    packing: Packing
    dtype: str
    data: TensorT  # words of any integer dtype
    scales: TensorT
    zero_points: TensorT | None = None
    offsets: TensorT | None = None

    @classmethod
    def from_arguments(cls, args: Sequence, dtype: str) -> "PackedWeight":
        """The operator's arguments, with the packing's as Python's values."""
        k, weight_dtype, block, zero_point, offset, in_float32 = args[0]
        packing = Packing(k, weight_dtype, block, zero_point, bool(offset), bool(in_float32))
        return cls(packing, dtype, args[1], args[2]).with_tensors(args[1:])

    @property
    def tensors(self) -> list[TensorT]:
        return [each for each in (self.data, self.scales, self.zero_points, self.offsets) if each is not None]

    def with_tensors(self, tensors: Sequence) -> "PackedWeight":
        data, scales, *others = tensors
        zero_points = None if isinstance(self.packing.zero_point, int) else others.pop(0)
        return PackedWeight(self.packing, self.dtype, data, scales, zero_points, *others)

    @property
    def n(self) -> Dim:
        return dims_of(self.data)[0]

    def as_call(self) -> Expr:
        result = relax.TensorType([self.n, self.packing.k], self.dtype)
        return call_extra(DEQUANTIZE_PACKED, [astuple(self.packing), *self.tensors], result)

    def transposed(self) -> Expr:
        """As a matmul's second operand."""
        return relax.op.permute_dims(self.as_call())


def read_packed(graph: Graph, expr: Expr) -> PackedWeight[Expr] | None:
    """The weight that `expr` is the dequantized matrix of."""
    return None if (call := graph.call(expr, DEQUANTIZE_PACKED)) is None else _decoded(call)


def packed_weight(graph: Graph, operand: Expr) -> PackedWeight[Expr] | None:
    """The weight that a matmul's second operand is the transpose of."""
    if (origin := transposed_from(graph, operand)) and origin[1] == [1, 0]:
        return read_packed(graph, origin[0])
    # The transpose of one row or one column becomes a reshape.
    weight = read_packed(graph, without_reshapes(graph, operand))
    shape = [weight.packing.k, weight.n] if weight else []
    return weight if any(map(is_one, shape)) and same_shape(shape_of(operand), shape) else None


def packed_from(
    emit: Emit,
    integers: Expr,
    bits: int,
    block: int,
    scales: Expr,
    zero_points: Expr | int,
    offsets: Expr | None = None,
    *,
    dtype: str,
    in_float32: bool,
) -> PackedWeight[Expr]:
    """Of `integers`, which are int8 or uint8 [n, k] and fit in `bits`. The other tensors are [n, blocks].

    Zero points are floats, or integers that fit as the weights do.
    """
    k, has_tensor = dims_of(integers)[1], not isinstance(zero_points, int)
    kind = zero_points if not has_tensor else FLOAT if "float" in dtype_of(zero_points) else PACKED
    weight_dtype = dtype_of(integers).removesuffix("8") + str(max(bits, 4))
    packing = Packing(k, weight_dtype, _kernel_block(block, k), kind, offsets is not None, in_float32)
    by_block = [scales, *[zero_points] * has_tensor, *[offsets] * packing.offset]
    if len({dtype_of(each) for each in by_block if "float" in dtype_of(each)}) > 1:
        by_block = [emit(cast(each, "float32")) if "float" in dtype_of(each) else each for each in by_block]
    by_block = [repeated(emit, each, 1, min(block, k) // packing.block, packing.blocks) for each in by_block]
    if kind == PACKED:
        by_block[1] = emit(pack(by_block[1], packing.bits, packing.zero_point_bytes))
    is_stored_so = packing.bits == 8 and k == packing.row_bytes
    data = integers if is_stored_so else emit(pack(integers, packing.bits, packing.row_bytes))
    return PackedWeight(packing, dtype, data, scales).with_tensors([data, *by_block])


def _kernel_block(block: int, k: int) -> int:
    """A block of 48 is three of 16, which the kernel takes."""
    power_of_two = block & -block
    return k if block >= k else power_of_two if power_of_two >= SMALLEST_BLOCK else block


def repeated(emit: Emit, matrix: Expr, axis: int, times: Dim, length: Dim) -> Expr:
    """Each element so many times along an axis, which is then cut to `length`. Unlike `repeat`, NumPy folds it."""
    shape = dims_of(matrix)
    if not isinstance(times, int) or times > 1:
        spread = relax.op.broadcast_to(
            relax.op.expand_dims(matrix, axis + 1), [*shape[: axis + 1], times, *shape[axis + 1 :]]
        )
        shape[axis] *= times
        matrix = emit(relax.op.reshape(spread, shape))
    is_longer = isinstance(length, int) and shape[axis] > length
    return emit(relax.op.strided_slice(matrix, [axis], [0], [length])) if is_longer else matrix


def in_float16(weight: PackedWeight[Expr]) -> PackedWeight[Expr]:
    """A float32 weight whose values are rounded once, at the end."""
    return replace(weight, packing=replace(weight.packing, in_float32=True), dtype="float16")


def _decoded(call: Expr) -> PackedWeight[Expr]:
    fields = [str(each.value) if isinstance(each, tvm.ir.StringImm) else int(each) for each in call.args[0].fields]
    return PackedWeight.from_arguments([fields, *call.args[1:]], dtype_of(call))


def _define(builder: relax.BlockBuilder, call: Expr) -> Expr:
    """For a CPU. The fallback has a definition of its own, which is computed where it is read."""
    weight = _decoded(call)
    packing, wide = weight.packing, weight.packing.rounded_to(weight.dtype)

    def integers(words: Expr, count: int) -> Expr:
        return builder.emit(unpack(words, packing.bits, count, is_signed=packing.is_signed))

    def by_element(by_block: Expr) -> Expr:
        return repeated(builder.emit, builder.emit(cast(by_block, wide)), 1, packing.block, packing.k)

    if isinstance(packing.zero_point, int):
        zero_points = relax.const(packing.zero_point, wide)
    else:
        is_packed = packing.zero_point == PACKED
        zero_points = by_element(integers(weight.zero_points, packing.blocks) if is_packed else weight.zero_points)
    values = (relax.op.astype(integers(weight.data, packing.k), wide) - zero_points) * by_element(weight.scales)
    return cast(builder.emit(values + by_element(weight.offsets) if packing.offset else values), weight.dtype)


define_operator(DEQUANTIZE_PACKED, definition=_define)
