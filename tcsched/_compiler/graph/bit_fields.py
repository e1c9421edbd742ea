"""The operators `unpack` and `pack`, between rows of words and rows of the small integers that they hold.

A word's low bits come first. With reshapes and transposes between them, the two change a packed weight's layout, and
on constants that is folded.
"""

from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tcsched._base.dtypes import BITS
from tcsched._compiler.graph.exprs import dims_of, dtype_of
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor
from tcsched._tvm.operators import define_operator

UNPACK, PACK = "unpack", "pack"


def unpack(words: Expr, bits: int, count: Dim, *, is_signed: bool = False) -> Expr:
    """The first `count` fields of each row, as int8 or uint8."""
    return call_extra(UNPACK, [words, bits], _with_row(words, count, "int8" if is_signed else "uint8"))


def pack(values: Expr, bits: int, row_bytes: int) -> Expr:
    """The low `bits` of each integer, in rows of bytes that are padded with zeros."""
    return call_extra(PACK, [values, bits], _with_row(values, row_bytes, "uint8"))


def bits_of(call: Expr) -> int:
    return int(call.args[1])


def unpacked_array(words: np.ndarray, bits: int, count: int, dtype: str) -> np.ndarray:
    octets, per_byte = np.ascontiguousarray(words).view(np.uint8), 8 // bits
    fields = np.empty((*octets.shape[:-1], octets.shape[-1] * per_byte), dtype)
    for place in range(per_byte):
        # From the top of the byte, a signed shift extends the sign.
        fields[..., place::per_byte] = (octets << np.uint8(8 - bits * (place + 1))).view(dtype) >> (8 - bits)
    return fields[..., :count]


def packed_array(values: np.ndarray, bits: int, row_bytes: int) -> np.ndarray:
    octets, per_byte = np.zeros((*values.shape[:-1], row_bytes), np.uint8), 8 // bits
    for place in range(per_byte):
        fields = values[..., place::per_byte].astype(np.uint8) & np.uint8(2**bits - 1)
        octets[..., : fields.shape[-1]] |= fields << np.uint8(bits * place)
    return octets


def _with_row(tensor: Expr, length: Dim, dtype: str) -> relax.TensorType:
    return relax.TensorType([*dims_of(tensor)[:-1], length], dtype)


def _shape(words: Tensor, call: Expr) -> list[Any]:
    length = dims_of(call)[-1]
    return [*list(words.shape)[:-1], tirx.IntImm("int64", length) if isinstance(length, int) else length]


def _define_unpack(builder: relax.BlockBuilder, call: Expr) -> Expr:
    bits, dtype = bits_of(call), dtype_of(call)
    per_word, sign = BITS[dtype_of(call.args[0])] // bits, 2 ** (bits - 1) * (dtype == "int8")

    def compute(words: Tensor) -> Tensor:
        def element(*at: PrimExpr) -> PrimExpr:
            word = words(*at[:-1], at[-1] // per_word).astype("int32")
            field = (word >> (at[-1] % per_word * bits).astype("int32")) & (2**bits - 1)
            return ((field ^ sign) - sign).astype(dtype)

        return te.compute(_shape(words, call), element, name=UNPACK)

    return builder.call_te(compute, call.args[0], primfunc_name_hint=UNPACK)


def _define_pack(builder: relax.BlockBuilder, call: Expr) -> Expr:
    bits = bits_of(call)

    def compute(values: Tensor) -> Tensor:
        def element(*at: PrimExpr) -> PrimExpr:
            octet = tirx.const(0, "int32")
            for place in range(8 // bits):
                column = at[-1] * (8 // bits) + place
                field = values(*at[:-1], column).astype("int32") & (2**bits - 1)
                octet |= tirx.if_then_else(column < values.shape[-1], field, 0) << bits * place
            return octet.astype("uint8")

        return te.compute(_shape(values, call), element, name=PACK)

    return builder.call_te(compute, call.args[0], primfunc_name_hint=PACK)


define_operator(UNPACK, definition=_define_unpack)
define_operator(PACK, definition=_define_pack)
