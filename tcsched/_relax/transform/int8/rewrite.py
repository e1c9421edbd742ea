"""The order of the int8 rewrites."""

import tvm

from tcsched._graph.rewrite import dtypes_in, rewrite
from tcsched._relax.transform.constants import fold_in_numpy
from tcsched._relax.transform.int8.epilogues import integer_bias, quantized_residual, spelled_out_quantize
from tcsched._relax.transform.int8.gemms import int8_product
from tcsched._relax.transform.int8.signed import EIGHT_BIT, in_int8


def rewrite_int8(mod: tvm.IRModule) -> tvm.IRModule:
    """Run this before TVM folds constants, which would turn quantized weights into float32. It may be run twice."""
    if dtypes_in(mod).isdisjoint(EIGHT_BIT):
        return mod
    for rule in (fold_in_numpy, in_int8, int8_product, integer_bias, quantized_residual, spelled_out_quantize):
        mod = rewrite(mod, rule)
    return mod
