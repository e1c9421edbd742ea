"""The compute definition of one packed weight."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tcsched._workloads.gemm.packed import OFFSETS, PACKED, SCALES, ZERO_POINTS, PackedDense


def dequantized(workload: PackedDense, weights: Sequence[Any], channel: Any, k: Any) -> Any:
    """The float16 weight at [channel, k], given a tensor for each of the workload's `weight_tensors`."""
    tensors = {spec.name: tensor for spec, tensor in zip(workload.weight_tensors, weights, strict=True)}
    block, dtype = k // workload.block, workload.dequantize

    def unpacked(name: str, position: Any) -> Any:
        in_byte, lowest = 8 // workload.bits, workload.integers[0]
        shifted = tensors[name](channel, position // in_byte).astype("int32") >> position % in_byte * workload.bits
        return ((shifted - lowest) & (2**workload.bits - 1)) + lowest

    if workload.zero_point == PACKED:
        zero_point = unpacked(ZERO_POINTS, block)
    elif ZERO_POINTS in tensors:
        zero_point = tensors[ZERO_POINTS](channel, block)
    else:
        zero_point = tirx.const(workload.zero_point, "int32")
    value = (unpacked("w", k).astype(dtype) - zero_point.astype(dtype)) * tensors[SCALES](channel, block).astype(dtype)
    if workload.offset:
        value = value + tensors[OFFSETS](channel, block).astype(dtype)
    return value.astype("float16")
