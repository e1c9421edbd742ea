"""The ways to name a GPU: as the table, the driver, a log or TVM does."""

import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tcsched._base.errors import IllegalWorkload, Refused, first_line, unknown
from tcsched._base.versions import require_pinned_tvm
from tcsched._cuda.driver import MOCK_DRIVER_MARK, LocalDevice, NoGpu, local_device
from tcsched._cuda.gpus.table import GPUS, OLDEST_CAPABILITY, SM_LIMITS, TYPICAL_OF_CAPABILITY, Gpu

_ARCH = re.compile(r"sm_?(\d{2,3})[af]?")
_OTHER_BACKENDS = ("llvm", "c", "cpu", "vulkan", "opencl", "metal", "rocm", "webgpu", "hexagon")
_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|jetson|agx")
# What a driver's name has beside the product's. Of the memory sizes, only 40 GB tells two products apart.
_IDLE_WORD = re.compile(r"(?!40gb)\d+gb|hbm\de?|sxm\d?|ac|generation|blackwell|workstation|edition")
_BY_WORDS = {
    **{name.replace("-", ""): gpu for name, gpu in GPUS.items()},
    **dict.fromkeys(("a100pcie40gb", "a10040gbpcie"), GPUS["a100-40gb"]),
}
_UNLISTED = re.compile(r"(.+)[- ]([1-9]\d{0,3})sm")
_BEFORE_TURING = re.compile(r"g?v100s?|g?p100|p40?|k80|m60|xavier|(gtx)?10[5-8]0(ti)?")
_GIVE_ARCH = (
    " For any other GPU, give its arch: sm_86 if `nvidia-smi --query-gpu=compute_cap --format=csv` says 8.6."
    " A log's records of that arch still apply."
)
_BANDWIDTH_TOLERANCE = 0.1  # a data sheet rounds what the driver's memory clock gives


def resolve_gpu(gpu: Any) -> Gpu:
    """The GPU meant by a name, an arch, `local`, or a TVM target or tag."""
    if isinstance(gpu, Gpu):
        return gpu
    if isinstance(gpu, dict):
        return _of_target(_tvm_target(gpu))
    if hasattr(gpu, "kind"):
        return _of_target(gpu)
    if not isinstance(gpu, str):
        raise Refused(f"a GPU is a name, an arch or a TVM target, not {gpu!r}.")
    text = gpu.strip().lower()
    if text == "local":
        try:
            return describe_local(local_device())
        except NoGpu as error:
            raise NoGpu(f"{error} In place of 'local', name the GPU to build for, such as a100.") from None
    if _ARCH.fullmatch(text):
        return _of_arch(text)
    if "/" in text or text.startswith("{"):
        typical = _of_target(_tvm_target(gpu.strip()))
        return _mentioned(text, typical.capability) or typical
    kind = text.split(" ")[0]
    if kind in _OTHER_BACKENDS:
        raise _not_cuda(kind)
    if kind == "cuda":
        arch = _ARCH.search(text)
        return _of_arch(arch[0] if arch else "")
    if product := _of_product(text):
        return product
    if any(map(_BEFORE_TURING.fullmatch, _words(text))):
        raise IllegalWorkload(f"{gpu} is too old: tcsched needs sm_{OLDEST_CAPABILITY} (Turing) or later.")
    if "mig" in _words(text) and _mentioned(text):
        raise Refused(f"{gpu!r} is a MIG slice, whose name does not give its SMs. Add them, as in '{gpu} 14sm'.")
    # A listed name with other digits, such as rtx2080, is another product and no slip of the hand.
    other_product = _without_digits("".join(_words(text))) in map(_without_digits, _BY_WORDS)
    raise Refused(unknown("GPU", gpu, [*GPUS, "local"], suggest=not other_product) + _GIVE_ARCH)


def _without_digits(name: str) -> str:
    return re.sub(r"\d", "#", name)


def _tvm_target(description: str | dict[str, Any]) -> Any:
    require_pinned_tvm()
    import tvm

    try:
        return tvm.target.Target(description)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Refused(f"unknown GPU {description!r}: TVM has no such target ({first_line(error)})") from None


def _of_target(target: Any) -> Gpu:
    if target.kind.name != "cuda":
        raise _not_cuda(target.kind.name)
    typical = _of_arch(str(target.attrs.get("arch", "")))
    return _mentioned(str(target.tag), typical.capability) or typical


def _not_cuda(kind: str) -> IllegalWorkload:
    return IllegalWorkload(f"the target {kind} has no NVIDIA tensor cores. Name a CUDA GPU, such as a100 or sm_86.")


def _of_arch(arch: str) -> Gpu:
    match = _ARCH.fullmatch(arch)
    if not match:
        raise Refused("the CUDA target names no arch. Give one, such as sm_86, or a GPU's name, such as a100.")
    capability = int(match[1])
    if capability < OLDEST_CAPABILITY:
        raise IllegalWorkload(f"{arch} is too old: tcsched needs sm_{OLDEST_CAPABILITY} (Turing) or later.")
    if capability not in TYPICAL_OF_CAPABILITY:
        raise Refused(unknown("GPU arch", arch, (f"sm_{known}" for known in TYPICAL_OF_CAPABILITY)))
    typical, (shared_bytes, threads, blocks) = GPUS[TYPICAL_OF_CAPABILITY[capability]], SM_LIMITS[capability]
    return replace(
        typical,
        name=f"sm_{capability}",
        capability=capability,
        shared_bytes_per_sm=shared_bytes,
        threads_per_sm=threads,
        blocks_per_sm=blocks,
        has_published_peaks=typical.capability == capability,
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", _BRAND_WORDS.sub("", name.removesuffix(MOCK_DRIVER_MARK).lower()))


def _listed(name: str) -> Gpu | None:
    """The table's GPU that has this product name, however it is spaced."""
    return _BY_WORDS.get("".join(word for word in _words(name) if not _IDLE_WORD.fullmatch(word)))


def _mentioned(description: str, capability: int | None = None) -> Gpu | None:
    """The table's GPU that is all or part of a name, as in `A100-SXM4-40GB MIG 1g.5gb`. The longest part counts."""
    words = _words(description)
    starts = [(start, length) for length in range(len(words), 0, -1) for start in range(len(words) - length + 1)]
    named = (_listed(" ".join(words[start : start + length])) for start, length in starts)
    return next((gpu for gpu in named if gpu and capability in (None, gpu.capability)), None)


@functools.lru_cache(maxsize=256)
def table_name(logged: str) -> str:
    """Today's name for a log's GPU, which the table may have gained since: `h100-pcie` for `h100-pcie-114sm`."""
    match = _UNLISTED.fullmatch(logged)
    listed = _listed(match[1]) if match else None
    return listed.name if match and listed and listed.sms == int(match[2]) else logged


def is_named(logged: str, given: str) -> bool:
    """Whether `given` is this name of a log's, or the driver's name that it was made from."""
    counted = _UNLISTED.fullmatch(logged)
    return _words(given) in (_words(logged), _words(counted[1] if counted else logged))


def stored_gpu(name: str, arch: str) -> Gpu:
    """The GPU of a log's record or a compiled model. One that the table lacks keeps its name, and has no peaks."""
    typical, listed = resolve_gpu(arch), GPUS.get(table_name(name))
    if listed and listed.capability == typical.capability:
        return listed
    if counted := _UNLISTED.fullmatch(name):
        typical = _unlisted(counted[1], _mentioned(counted[1], typical.capability) or typical, int(counted[2]))
    return replace(typical, name=name, has_published_peaks=typical.has_published_peaks and bool(_ARCH.fullmatch(name)))


def _of_product(text: str) -> Gpu | None:
    """By the driver's name or a log's. One that says nothing of its arch must be this machine's."""
    if listed := GPUS.get(table_name(text)) or _listed(text):
        return listed
    with contextlib.suppress(NoGpu, ImportError):  # Relay's environment has no cuda-bindings
        device = local_device()
        if _words(text) in (_words(device.name), _words(describe_local(device).name)):
            return describe_local(device)
    if (match := _UNLISTED.fullmatch(text)) and (chip := _mentioned(match[1])):
        return _unlisted(match[1], chip, int(match[2]))
    return None


def describe_device(product_name: str, capability: int, sms: int, attributes: Mapping[str, Any] | None = None) -> Gpu:
    """A real device. One that the table lacks keeps its own name, so that its times are never mixed with another's.

    `attributes` has the fields of a Gpu that the driver reported.
    """
    named = _mentioned(product_name, capability)
    if named and named.sms == sms:
        # A name with more words may be a virtual GPU's, or that of a variant with other memory.
        reported = attributes or {}
        bandwidth = reported.get("dram_gb_per_s", named.dram_gb_per_s)
        if _listed(product_name) or abs(bandwidth / named.dram_gb_per_s - 1) < _BANDWIDTH_TOLERANCE:
            return replace(named, l2_bytes=reported.get("l2_bytes", named.l2_bytes))
    return _unlisted(product_name, named or _of_arch(f"sm_{capability}"), sms, attributes)


def _unlisted(product_name: str, typical: Gpu, sms: int, attributes: Mapping[str, Any] | None = None) -> Gpu:
    share = sms / typical.sms
    rates = ("float16_tflops", "float16_accumulate_tflops", "int8_tops", "dram_gb_per_s")
    figures = {**{rate: getattr(typical, rate) * share for rate in rates}, **(attributes or {})}
    name = "-".join(_words(product_name)).removesuffix(f"-{sms}sm") + f"-{sms}sm"
    return replace(typical, name=name, sms=sms, has_published_peaks=False, **figures)


def describe_local(device: LocalDevice) -> Gpu:
    return describe_device(device.name, device.capability, device.sms, device.attributes)
