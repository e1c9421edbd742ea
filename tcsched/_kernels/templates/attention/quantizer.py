"""Quantizing an attention's normalized values to int8, in registers."""

from collections.abc import Sequence

from tvm import tirx

from tcsched._base.dtypes import itemsize
from tcsched._kernels.templates.tirx.builder import KernelBuilder, intrinsic, total, typed
from tcsched._kernels.templates.tirx.ptx import floats, memory
from tcsched._kernels.templates.tirx.ptx.packing import pack, unpack
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.workload import OUT_RANGE, OUT_SCALE, Attention

_FACTOR_BYTES = itemsize("float32")


class Quantizer:
    """For the values of one head."""

    def __init__(self, kernel: KernelBuilder, workload: Attention, head: PrimExpr) -> None:
        self._kernel = kernel
        offset = typed(head, "int64") * (workload.value_dim * _FACTOR_BYTES)
        self._factors = kernel.let("factors", kernel.address_of(OUT_SCALE) + offset)
        loaded = [memory.load_global(kernel, total([kernel.address_of(OUT_RANGE), at]), 1, True) for at in range(3)]
        zero_point, low, high = (unpack(word, "int8", 1)[0].astype("int32") for word in loaded)
        self._zero_point = kernel.let("zero_point", zero_point)
        # Clamping comes before the zero point, whose sum could otherwise overflow.
        self._low, self._high = (kernel.let("bound", end - self._zero_point) for end in (low, high))

    def words(self, values: Sequence[PrimExpr], column: PrimExpr, exists: PrimExpr) -> list[PrimExpr]:
        """The bytes of two or four neighbouring values, from `column` on. A NaN becomes the zero point."""
        address = self._factors + typed(column * _FACTOR_BYTES, "int64")
        loaded = memory.load_global(self._kernel, address, len(values) * _FACTOR_BYTES, exists)
        scaled = map(floats.multiply, values, unpack(loaded, "float32", len(values)))
        whole = (intrinsic("int32", "__float2int_rn", value) for value in scaled)
        clamped = [tirx.min(tirx.max(value, self._low), self._high) + self._zero_point for value in whole]
        return pack(self._kernel, clamped, "int8")
