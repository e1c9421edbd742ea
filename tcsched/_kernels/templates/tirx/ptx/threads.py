"""How a block's threads wait for each other, exchange values and share out registers."""

from typing import Literal

from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import instruction, result_of
from tcsched._tvm.aliases import PrimExpr


def sync_block(kernel: KernelBuilder) -> None:
    instruction(kernel, "bar.sync 0;")


def sync_named(kernel: KernelBuilder, barrier: PrimExpr, count: int) -> None:
    """Wait until `count` threads, these among them, have come to this one of the block's 16 barriers."""
    instruction(kernel, "bar.sync {barrier}, {count};", barrier=barrier, count=count)


def arrive_named(kernel: KernelBuilder, barrier: PrimExpr, count: int) -> None:
    """Count towards `sync_named`, and go on."""
    instruction(kernel, "bar.arrive {barrier}, {count};", barrier=barrier, count=count)


def in_any_thread(kernel: KernelBuilder, condition: PrimExpr, barrier: PrimExpr, count: int) -> PrimExpr:
    """As `sync_named`. It also tells each of the threads whether the condition holds in any."""
    text = ".reg .pred found; bar.red.or.pred found, {barrier}, {count}, {condition}; selp.b32 {result}, 1, 0, found;"
    return result_of(kernel, "in_any_thread", "int32", text, condition=condition, barrier=barrier, count=count) != 0


def sync_warp(kernel: KernelBuilder) -> None:
    instruction(kernel, "bar.warp.sync 0xffffffff;")


def special_register(kernel: KernelBuilder, name: str) -> PrimExpr:
    return result_of(kernel, name.replace(".", "_"), "int32", f"mov.u32 {{result}}, %%{name};", pure=True)


def shuffle(kernel: KernelBuilder, value: PrimExpr, lane: PrimExpr, mode: Literal["idx", "bfly"] = "idx") -> PrimExpr:
    """The 32-bit value of this lane of the warp or, as a butterfly, of the caller's own lane XOR `lane`."""
    text = f"shfl.sync.{mode}.b32 {{result}}, {{value}}, {{lane}}, 31, 0xffffffff;"
    return result_of(kernel, "received", str(value.ty.dtype), text, value=value, lane=lane)


def in_any_lane(kernel: KernelBuilder, condition: PrimExpr) -> PrimExpr:
    text = ".reg .pred found; vote.sync.any.pred found, {condition}, 0xffffffff; selp.b32 {result}, 1, 0, found;"
    return result_of(kernel, "in_any_lane", "int32", text, condition=condition) != 0


def uniform_warp_index(kernel: KernelBuilder) -> PrimExpr:
    """The shuffle shows ptxas that all lanes agree, so descriptors can live in uniform registers."""
    return kernel.let("warp", shuffle(kernel, kernel.thread // WARP, 0))


def elect_one(kernel: KernelBuilder) -> PrimExpr:
    """True in one lane of the warp. ptxas knows that of elect.sync, and so keeps descriptors in uniform registers."""
    text = ".reg .pred leader; elect.sync _|leader, 0xffffffff; selp.b32 {result}, 1, 0, leader;"
    return result_of(kernel, "elected", "int32", text) != 0


def set_max_registers(kernel: KernelBuilder, direction: Literal["inc", "dec"], count: int) -> None:
    instruction(kernel, f"setmaxnreg.{direction}.sync.aligned.u32 {count};")
