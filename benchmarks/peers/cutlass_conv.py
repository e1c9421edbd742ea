"""CUTLASS's implicit-GEMM convolution, with its optimized iterators: NHWC images and OHWI weights."""

import math
from typing import Any

from benchmarks.peers.cutlass_compile import CutlassOp, listed
from benchmarks.peers.kernel import PeerKernel
from tcsched._workloads.gemm.conv import Conv

_DEFINITION = """
using Layout = layout::TensorNHWC;
using Op = conv::kernel::DefaultConv2dFprop<
    Operand, Layout, Operand, Layout, Result, Layout, Sum, arch::OpClassTensorOp, arch::Sm80,
    Tile, WarpTile, Instruction, Ending, Order, kStages, Product, conv::IteratorAlgorithm::kOptimized>::Kernel;
"""


def conv_op(**options: Any) -> CutlassOp:
    """`options` are CutlassOp's fields."""
    return CutlassOp("cutlass/conv/kernel/default_conv2d_fprop.h", _DEFINITION, **options)


def cutlass_conv(conv: Conv, **options: Any) -> PeerKernel:
    op = conv_op(**options)
    (image, weight), output = conv.operand_shapes, conv.output_shape
    top, left, bottom, right = conv.pad
    params = f"""const Tensor4DCoord image({listed(*image)}), weight({listed(*weight)}), output({listed(*output)});
  const MatrixCoord stride({listed(*conv.stride)}), dilation({listed(*conv.dilation)});
  const Tensor4DCoord pad({listed(top, bottom, left, right)});
  const conv::Conv2dProblemSize size(image, weight, pad, stride, dilation, output);
  const Op::Params params(Op::Arguments(size, {{a, Layout::packed(image)}}, {{b, Layout::packed(weight)}},
                                        {{c, Layout::packed(output)}}, {{c, Layout::packed(output)}}, {{1, 0}}));"""
    return op.with_fixed_shape(params, op.grid(math.prod(output[:-1]), conv.co))
