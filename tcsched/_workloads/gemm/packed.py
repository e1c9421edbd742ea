"""Dense with packed weights: integers of 4 or 8 bits, which a kernel widens to float16 before it multiplies them."""

from dataclasses import dataclass, fields
from functools import cached_property

from tcsched._base.dtypes import BITS
from tcsched._base.errors import Refused
from tcsched._base.sizes import ceil_div, round_up
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import TensorSpec

PACKED_DTYPES = ("int4", "uint4", "int8", "uint8")
SMALLEST_BLOCK = 16
# A zero point that is not one number is a tensor: packed as the weights are, or in the scales' dtype.
PACKED, FLOAT = "packed", "float"
SCALES, ZERO_POINTS, OFFSETS = "w_scales", "w_zero_points", "w_offsets"

_FLOATS = ("float16", "float32")


@dataclass(frozen=True, kw_only=True)
class PackedDense(Matmul):
    """A weight is float16((q − zero_point) × scale + offset), with each operation rounded to the dtype `dequantize`.

    A row of `w` holds one channel's integers in order, the low bits of a byte first, and is padded to 16 bytes. The
    other weight tensors have a row for each channel too, with a value for each `block` of that row.
    """

    block: int
    scale_dtype: str = "float16"
    zero_point: int | str = 0
    offset: bool = False
    dequantize: str = ""

    DYNAMIC_KEYS = ("m",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", min(self.block, self.k))
        # An integer of 9 bits times a float16 is exact in float32, so both dtypes round it to the same float16.
        rounds_once = self.dequantize in _FLOATS and self.zero_point != FLOAT and not self.offset
        if not self.dequantize or (rounds_once and self.scale_dtype == "float16"):
            object.__setattr__(self, "dequantize", self.scale_dtype)
        super().__post_init__()

    @property
    def bits(self) -> int:
        return BITS[self.weight_dtype]

    @property
    def is_signed(self) -> bool:
        return not self.weight_dtype.startswith("u")

    @property
    def integers(self) -> range:
        """The values that a packed weight can have."""
        lowest = -(2 ** (self.bits - 1)) if self.is_signed else 0
        return range(lowest, lowest + 2**self.bits)

    @property
    def blocks(self) -> int:
        """In a row. The last may be short."""
        return ceil_div(self.k, self.block)

    @property
    def row_bytes(self) -> int:
        return round_up(ceil_div(self.k * self.bits, 8), VECTOR_BYTES)

    @property
    def weight_tensors(self) -> tuple[TensorSpec, ...]:
        by_block = (self.n, self.blocks)
        tensors = [TensorSpec("w", (self.n, self.row_bytes), "uint8"), TensorSpec(SCALES, by_block, self.scale_dtype)]
        if self.zero_point == PACKED:
            tensors.append(TensorSpec(ZERO_POINTS, (self.n, ceil_div(self.blocks * self.bits, 8)), "uint8"))
        if self.zero_point == FLOAT:
            tensors.append(TensorSpec(ZERO_POINTS, by_block, self.scale_dtype))
        if self.offset:
            tensors.append(TensorSpec(OFFSETS, by_block, self.scale_dtype))
        return tuple(tensors)

    @property
    def operand_dtypes(self) -> tuple[str, str]:
        return self.dtype, "float16"

    @cached_property
    def widened(self) -> Matmul:
        """The same workload, for weights that are already float16."""
        kept = [field.name for field in fields(Matmul) if field.name != "weight_dtype"]
        return Matmul(**{name: getattr(self, name) for name in kept})

    def _shape_keys(self) -> dict[str, object]:
        keys = {**super()._shape_keys(), "weight_dtype": self.weight_dtype, "block": self.block}
        defaults = {"scale_dtype": "float16", "zero_point": 0, "offset": False, "dequantize": self.scale_dtype}
        given = {key: getattr(self, key) for key, default in defaults.items() if getattr(self, key) != default}
        return keys | given | ({"offset": 1} if self.offset else {})

    def _check_shape(self) -> None:
        super()._check_shape()
        if self.b is not None or self.transpose_a or not self.transpose_b:
            raise Refused("packed weights are for dense with x as [m, k] and w as [n, k]: no batch and no transposes.")
        if self.weight_dtype not in PACKED_DTYPES:
            raise Refused(f"block is for a weight_dtype of {', '.join(PACKED_DTYPES)}, not {self.weight_dtype}.")
        if self.block != self.k and (self.block < SMALLEST_BLOCK or self.block.bit_count() > 1):
            raise Refused(
                f"block={self.block} must be a power of two from {SMALLEST_BLOCK}, or k for one scale a channel."
            )
        if self.scale_dtype not in _FLOATS:
            raise Refused(f"scale_dtype={self.scale_dtype} must be float16 or float32.")
        if self.dequantize not in (self.scale_dtype, "float32"):
            raise Refused(f"dequantize={self.dequantize} must be float32, or the dtype of the scales.")
        if self.zero_point not in (PACKED, FLOAT, *self.integers):
            raise Refused(
                f"zero_point={self.zero_point} must be {PACKED} or {FLOAT} for a tensor, "
                f"or a whole number from {self.integers[0]} to {self.integers[-1]} for {self.weight_dtype}."
            )
