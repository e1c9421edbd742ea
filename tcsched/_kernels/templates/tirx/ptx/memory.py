"""Loads and stores of a thread's own words."""

from collections.abc import Sequence

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction
from tcsched._tvm.aliases import PrimExpr

_TYPE_BY_BYTES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def load_global(kernel: KernelBuilder, address: PrimExpr, nbytes: int, inside: PrimExpr) -> list[PrimExpr]:
    """The words at `address` of a tensor that the kernel does not write; zeros unless `inside`."""
    return _load(kernel, "global.nc", address, nbytes, inside)


def load_from_l2(kernel: KernelBuilder, address: PrimExpr, nbytes: int, inside: PrimExpr) -> list[PrimExpr]:
    """As `load_global`, for words that other blocks may have written."""
    return _load(kernel, "global.cg", address, nbytes, inside)


def load_shared(kernel: KernelBuilder, address: PrimExpr, nbytes: int, inside: PrimExpr = True) -> list[PrimExpr]:
    return _load(kernel, "shared", address, nbytes, inside)


def store(
    kernel: KernelBuilder,
    space: str,
    address: PrimExpr,
    words: Sequence[PrimExpr],
    nbytes: int,
    inside: PrimExpr = True,
) -> None:
    text = f"st.{space}.{_TYPE_BY_BYTES[nbytes]} [{{address}}], {{data}};"
    instruction(kernel, text, address=address, data=_data(words), when=inside)


def increment(kernel: KernelBuilder, address: PrimExpr, wraps_at: PrimExpr, inside: PrimExpr) -> PrimExpr:
    """Add 1 to a global word, with a release and an acquire. Gives what it was before, or -1 unless `inside`."""
    before = kernel.variable("count", -1)
    text = "atom.acq_rel.gpu.global.inc.u32 {before}, [{address}], {greatest};"
    result = Written(before, also_read=True)
    instruction(kernel, text, before=result, address=address, greatest=wraps_at - 1, when=inside)
    return before


def prefetch(kernel: KernelBuilder, address: PrimExpr, inside: PrimExpr) -> None:
    """Have L2 fetch this global address. No register waits for it."""
    instruction(kernel, "prefetch.global.L2 [{address}];", address=address, when=inside)


def fence_async_proxy(kernel: KernelBuilder) -> None:
    """TMA, wgmma and tcgen05 see ordinary writes to shared memory only through this fence."""
    instruction(kernel, "fence.proxy.async.shared::cta;")


def _load(kernel: KernelBuilder, space: str, address: PrimExpr, nbytes: int, inside: PrimExpr) -> list[PrimExpr]:
    words, is_guarded = kernel.registers("loaded", max(1, nbytes // 4), "uint32"), inside is not True
    for word in words if is_guarded else ():
        kernel.assign(word, 0)
    text = f"ld.{space}.{_TYPE_BY_BYTES[nbytes]} {{data}}, [{{address}}];"
    instruction(kernel, text, data=Written(_data(words), also_read=is_guarded), address=address, when=inside)
    return words


def _data(words: Sequence[PrimExpr]) -> PrimExpr:
    return words if len(words) > 1 else words[0]
