"""The hardware table, and the ways to name a GPU.

Limits are from the CUDA Programming Guide's table of compute capabilities. Rates are NVIDIA's published dense peaks;
they feed estimates and are never reported as measurements.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from tcsched._errors import IllegalWorkload, Refused, unknown
from tcsched._versions import require_pinned_tvm

OLDEST_CAPABILITY = 75  # CUDA 13 compiles for nothing older
WARP = 32
REGISTERS_PER_SM = 65536
MAX_REGISTERS_PER_THREAD = 255
MAX_THREADS_PER_BLOCK = 1024
MAX_GRID_X = 2**31 - 1

_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for compute capability 8.6
    sms: int
    float16_tflops: float  # summing in float32
    float16_accumulate_tflops: float
    int8_tops: float
    dram_gb_per_s: float
    l2_bytes: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int

    @property
    def arch(self) -> str:
        """What kernels are compiled for. wgmma needs Hopper's own variant, which every Hopper GPU runs."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def shared_bytes_per_block(self) -> int:
        """From sm_80 on, the system keeps 1 KiB of each block's share."""
        return self.shared_bytes_per_sm - (_KIB if self.capability >= 80 else 0)

    def peak_macs_per_s(self, accumulate: str) -> float:
        rates = {"float32": self.float16_tflops, "float16": self.float16_accumulate_tflops, "int32": self.int8_tops}
        return rates[accumulate] * 1e12 / 2

    def __str__(self) -> str:
        return self.name


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 75, 40, 65, 65, 130, 320, 4 * _MIB, 64 * _KIB, 1024, 16),
        Gpu("a100", 80, 108, 312, 312, 624, 2039, 40 * _MIB, 164 * _KIB, 2048, 32),
        Gpu("a10", 86, 72, 125, 125, 250, 600, 6 * _MIB, 100 * _KIB, 1536, 16),
        Gpu("rtx3090", 86, 82, 71, 142, 285, 936, 6 * _MIB, 100 * _KIB, 1536, 16),
        Gpu("orin", 87, 16, 42.5, 42.5, 85, 205, 4 * _MIB, 164 * _KIB, 1536, 16),
        Gpu("l4", 89, 58, 121, 121, 242, 300, 48 * _MIB, 100 * _KIB, 1536, 24),
        Gpu("rtx4090", 89, 128, 165, 330, 661, 1008, 72 * _MIB, 100 * _KIB, 1536, 24),
        Gpu("h100", 90, 132, 989, 989, 1978, 3350, 50 * _MIB, 228 * _KIB, 2048, 32),
        Gpu("h200", 90, 132, 989, 989, 1978, 4800, 50 * _MIB, 228 * _KIB, 2048, 32),
        Gpu("b200", 100, 148, 2250, 2250, 4500, 7700, 126 * _MIB, 228 * _KIB, 2048, 32),
        Gpu("rtx5090", 120, 170, 210, 419, 838, 1792, 96 * _MIB, 100 * _KIB, 1536, 24),
    )
}

# A bare arch borrows its limits and rates from this GPU.
_TYPICAL_OF_CAPABILITY = {
    75: "t4",
    80: "a100",
    86: "a10",
    87: "orin",
    89: "rtx4090",
    90: "h100",
    100: "b200",
    103: "b200",
    110: "b200",
    120: "rtx5090",
    121: "rtx5090",
}
_ARCH = re.compile(r"sm_?(\d{2,3})[af]?")
_OTHER_BACKENDS = ("llvm", "c", "cpu", "vulkan", "opencl", "metal", "rocm", "webgpu", "hexagon")
_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|jetson|agx")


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
        return _local_gpu()
    if known := GPUS.get(re.sub(r"[\s_-]", "", _BRAND_WORDS.sub("", text))):
        return known
    if _ARCH.fullmatch(text):
        return _of_arch(text)
    if "/" in text or text.startswith("{"):
        typical = _of_target(_tvm_target(gpu.strip()))
        return _named_in(text, typical.capability) or typical
    kind = text.split(" ")[0]
    if kind in _OTHER_BACKENDS:
        raise _not_cuda(kind)
    if kind == "cuda":
        arch = _ARCH.search(text)
        return _of_arch(arch[0] if arch else "")
    raise Refused(unknown("GPU", gpu, [*GPUS, "local"]) + " An arch, such as sm_86, or a TVM tag also serves.")


def _tvm_target(description: str | dict[str, Any]) -> Any:
    require_pinned_tvm()
    import tvm

    try:
        return tvm.target.Target(description)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise Refused(f"unknown GPU {description!r}: TVM has no such target ({cause})") from None


def _of_target(target: Any) -> Gpu:
    if target.kind.name != "cuda":
        raise _not_cuda(target.kind.name)
    typical = _of_arch(str(target.attrs.get("arch", "")))
    return _named_in(str(target.tag), typical.capability) or typical


def _not_cuda(kind: str) -> IllegalWorkload:
    return IllegalWorkload(f"the target {kind} has no NVIDIA tensor cores. Name a CUDA GPU, such as a100 or sm_86.")


def _of_arch(arch: str) -> Gpu:
    match = _ARCH.fullmatch(arch)
    if not match:
        raise Refused("the CUDA target names no arch. Give one, such as sm_86, or a GPU's name, such as a100.")
    capability = int(match[1])
    if capability < OLDEST_CAPABILITY:
        raise IllegalWorkload(f"{arch} is too old: tcsched needs sm_{OLDEST_CAPABILITY} (Turing) or later.")
    if capability not in _TYPICAL_OF_CAPABILITY:
        raise Refused(unknown("GPU arch", arch, (f"sm_{known}" for known in _TYPICAL_OF_CAPABILITY)))
    return replace(GPUS[_TYPICAL_OF_CAPABILITY[capability]], name=f"sm_{capability}", capability=capability)


def _named_in(description: str, capability: int) -> Gpu | None:
    """The table's GPU that a product name or tag mentions, as `NVIDIA A100-SXM4-80GB` does."""
    words = re.findall(r"(?:rtx\W?)?[a-z0-9]+", description.lower())
    named = (GPUS.get(re.sub(r"\W", "", word)) for word in words)
    return next((gpu for gpu in named if gpu and gpu.capability == capability), None)


def describe_device(product_name: str, capability: int, sms: int) -> Gpu:
    """A real device. One that the table lacks keeps its own name, so that its times are never mixed with another's."""
    named = _named_in(product_name, capability)
    if named and named.sms == sms:
        return named
    typical = named or _of_arch(f"sm_{capability}")
    share = sms / typical.sms
    name = "-".join(re.findall(r"[a-z0-9]+", _BRAND_WORDS.sub("", product_name.lower())))
    return replace(
        typical,
        name=f"{name}-{sms}sm",
        sms=sms,
        float16_tflops=typical.float16_tflops * share,
        float16_accumulate_tflops=typical.float16_accumulate_tflops * share,
        int8_tops=typical.int8_tops * share,
        dram_gb_per_s=typical.dram_gb_per_s * share,
    )


def _local_gpu() -> Gpu:
    from tcsched._cuda import local_device

    device = local_device()
    return describe_device(device.name, device.capability, device.sms)
