"""Compiles a Triton or Gluon kernel with no GPU, and passes its arguments as Triton's launcher does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource

from tcsched.emulator._tensor_map import encode_tensor_map
from tests.emulator.witnesses.witness import Witness

TYPES = {"float16": "fp16", "float32": "fp32", "int8": "i8", "int32": "i32"}


@dataclass(frozen=True)
class Described:
    """An array that the kernel takes as a tensor descriptor. Only Gluon's have a layout."""

    array: np.ndarray
    block: tuple[int, ...]
    layout: Any = None


def _type_of(tensor):
    if not isinstance(tensor, Described):
        return f"*{TYPES[tensor.dtype.name]}"
    layout = f",{tensor.layout!r}" if tensor.layout else ""
    return f"tensordesc<{TYPES[tensor.array.dtype.name]}[{','.join(map(str, tensor.block))}]{layout}>"


def _descriptor_arguments(array, layout):
    swizzle_bytes = 16 << layout["swizzle"] if layout["swizzle"] else 0
    shape, strides, box = array.shape[::-1], array.strides[-2::-1], layout["block_size"][::-1]
    tensor_map = encode_tensor_map(array.dtype, array.ctypes.data, shape, strides, box, swizzle_bytes=swizzle_bytes)
    return [tensor_map, *array.shape, *(stride // array.itemsize for stride in array.strides)]


def compile_witness(kernel, tensors, constants, expected, *, capability, grid=(1,), tolerance=0, **options):
    """`tensors` are the kernel's first parameters. `grid` counts programs, each of which is a cluster."""
    signature = dict(zip(kernel.arg_names, map(_type_of, tensors), strict=False)) | dict.fromkeys(
        constants, "constexpr"
    )
    pointers = [index for index, tensor in enumerate(tensors) if not isinstance(tensor, Described)]
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
    source = (GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource)(kernel, signature, constants, aligned)
    options |= {"enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    metadata = compiled.metadata

    def arguments(arrays):
        layouts, values = iter(metadata.tensordesc_meta or ()), []
        for index, array in enumerate(arrays):
            values += [array] if index in pointers else _descriptor_arguments(array, next(layouts))
        return [*values, 0, 0]  # no scratch memory

    return Witness(
        compiled.asm["ptx"],
        grid=(grid[0] * metadata.num_ctas, *grid[1:]),
        threads=32 * metadata.num_warps,
        shared_bytes=metadata.shared,
        arrays=[tensor.array if isinstance(tensor, Described) else tensor for tensor in tensors],
        expected=expected,
        arguments=arguments,
        tolerance=tolerance,
    )
