"""A packed weight's matrix. Whoever reads an element dequantizes it, so the matrix is never in memory."""

from typing import Any

from tcsched._compiler.fallback.ir.indices import Index, as_value
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Read, Tensor
from tcsched._compiler.fallback.ir.values import Value, apply, cast, constant, itemsize
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall
from tcsched._compiler.graph.packed import DEQUANTIZE_PACKED, PackedWeight
from tcsched._workloads.gemm.packed import PACKED


def _dequantize_packed(call: OperatorCall) -> Tensor:
    fields = [each.constant if isinstance(each, Index) else each for each in call.args[0]]
    weight: PackedWeight[Any] = PackedWeight.from_arguments([fields, *call.args[1:]], call.dtype)
    packing, wide = weight.packing, weight.packing.rounded_to(call.dtype)
    sign = 2 ** (packing.bits - 1) * packing.is_signed

    def integer(read: Read, words: Any, row: Index, position: Index) -> Value:
        word, place = divmod(position, 8 * itemsize(words.dtype) // packing.bits)
        shifted = apply("right_shift", cast(read(words, (row, word)), "int32"), as_value(place * packing.bits, "int32"))
        field = apply("bitwise_and", shifted, 2**packing.bits - 1)
        return cast(apply("bitwise_xor", field, sign) - sign if sign else field, wide)

    def real(read: Read, tensor: Any, block: Indices) -> Value:
        return cast(read(tensor, block), wide)

    def body(read: Read, at: Indices) -> Value:
        block = (at[0], at[1] // packing.block)
        if isinstance(packing.zero_point, int):
            zero_point = constant(packing.zero_point, wide)
        elif packing.zero_point == PACKED:
            zero_point = integer(read, weight.zero_points, *block)
        else:
            zero_point = real(read, weight.zero_points, block)
        value = (integer(read, weight.data, *at) - zero_point) * real(read, weight.scales, block)
        return cast(value + real(read, weight.offsets, block) if packing.offset else value, call.dtype)

    return Elementwise(call.shape, call.dtype, body, always_inlined=True)


DEFINITIONS: dict[str, Definer] = {DEQUANTIZE_PACKED: _dequantize_packed}
