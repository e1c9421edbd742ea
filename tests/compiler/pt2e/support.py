"""The operators that `convert_pt2e` puts into a graph. They need no torchao."""

import torch
import torch.ao.quantization.fx._decomposed

ops = torch.ops.quantized_decomposed
INT8, UINT8, REDUCED = (-128, 127, torch.int8), (0, 255, torch.uint8), (0, 127, torch.uint8)


def through_8_bits(x, scale, zero_point, limits):
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, scale, zero_point, *limits), scale, zero_point, *limits)
