"""One value from those of a warp's lanes, or of a block's threads. Each of them receives it."""

from typing import Literal

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import result_of
from tcsched._tvm.aliases import PrimExpr


def across_warp(kernel: KernelBuilder, operation: Literal["or.b32", "min.u32", "max.u32"], word: PrimExpr) -> PrimExpr:
    return result_of(
        kernel, "reduced", "uint32", f"redux.sync.{operation} {{result}}, {{word}}, 0xffffffff;", word=word
    )


def ballot(kernel: KernelBuilder, condition: PrimExpr) -> PrimExpr:
    """A bit for each lane."""
    text = "vote.sync.ballot.b32 {result}, {condition}, 0xffffffff;"
    return result_of(kernel, "ballot", "uint32", text, condition=condition)


def in_every_thread(kernel: KernelBuilder, condition: PrimExpr) -> PrimExpr:
    """It is also a barrier of the block."""
    text = ".reg .pred agreed; bar.red.and.pred agreed, 0, {condition}; selp.b32 {result}, 1, 0, agreed;"
    return result_of(kernel, "in_every_thread", "int32", text, condition=condition) != 0
