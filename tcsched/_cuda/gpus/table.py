"""The hardware table.

docs/gpus.md gives each figure's source, and names those that are derived or unconfirmed. The figures feed estimates and
rooflines, and are never reported as measurements.
"""

from dataclasses import dataclass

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
    boost_mhz: int | None = None  # given only where the tensor cores are held back, so that the peak does not tell it
    has_published_peaks: bool = True  # if not, the rates are guesses, which serve only to rank configs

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


# By compute capability: an SM's shared memory, threads and blocks.
SM_LIMITS = {
    75: (64 * _KIB, 1024, 16),
    80: (164 * _KIB, 2048, 32),
    **dict.fromkeys((86, 88), (100 * _KIB, 1536, 16)),
    87: (164 * _KIB, 1536, 16),
    **dict.fromkeys((89, 120, 121), (100 * _KIB, 1536, 24)),
    **dict.fromkeys((90, 100, 103), (228 * _KIB, 2048, 32)),
    107: (228 * _KIB, 1024, 16),
    110: (228 * _KIB, 1536, 24),
}


def _gpu(
    name: str, capability: int, sms: int, peaks: tuple[float, float, float], gb_per_s: float, l2_mib: int, mhz: int = 0
) -> Gpu:
    return Gpu(name, capability, sms, *peaks, gb_per_s, l2_mib * _MIB, *SM_LIMITS[capability], mhz or None)


# Name, capability, SMs, (float16, the same summing in float16, int8), memory bandwidth and L2.
GPUS = {
    gpu.name: gpu
    for gpu in (
        _gpu("t4", 75, 40, (65, 65, 130), 320, 4),
        _gpu("a100", 80, 108, (312, 312, 624), 2039, 40),  # SXM4, 80 GB
        _gpu("a100-pcie", 80, 108, (312, 312, 624), 1935, 40),  # 80 GB
        _gpu("a100-40gb", 80, 108, (312, 312, 624), 1555, 40),  # SXM4 or PCIe
        _gpu("a30", 80, 56, (165, 165, 330), 933, 24),
        _gpu("a10", 86, 72, (125, 125, 250), 600, 6),
        _gpu("a40", 86, 84, (149.7, 149.7, 299.3), 696, 6),
        _gpu("rtx-a6000", 86, 84, (154.8, 154.8, 309.7), 768, 6),
        _gpu("rtx3090", 86, 82, (71, 142, 285), 936, 6),
        _gpu("orin", 87, 16, (42.5, 42.5, 85), 205, 4),  # Jetson AGX, 64 GB
        _gpu("l4", 89, 58, (121, 121, 242), 300, 48),
        _gpu("l40s", 89, 142, (362, 362, 733), 864, 96),
        _gpu("rtx6000-ada", 89, 142, (364.2, 364.2, 728.5), 960, 96),
        _gpu("rtx4090", 89, 128, (165, 330, 661), 1008, 72),
        _gpu("h100", 90, 132, (989, 989, 1978), 3350, 50),  # SXM5
        _gpu("h100-pcie", 90, 114, (756, 756, 1513), 2000, 50),
        _gpu("h100-nvl", 90, 132, (835, 835, 1671), 3900, 60),
        _gpu("h200", 90, 132, (989, 989, 1978), 4800, 60),
        _gpu("h200-nvl", 90, 132, (835, 835, 1671), 4800, 60),
        _gpu("h20", 90, 78, (148, 148, 296), 4000, 60, mhz=1980),  # 96 GB
        _gpu("h20-3e", 90, 78, (148, 148, 296), 4800, 60, mhz=1980),  # 141 GB
        _gpu("gh200", 90, 132, (989, 989, 1978), 4000, 60),  # 96 GB of HBM3
        _gpu("gh200-144g", 90, 132, (989, 989, 1978), 4900, 60),
        _gpu("b200", 100, 148, (2250, 2250, 4500), 7700, 126),
        _gpu("b300", 103, 148, (2250, 2250, 153), 7700, 126),  # HGX; it gave most of its int8 rate to float4
        _gpu("thor", 110, 20, (258, 258, 517), 273, 32),  # Jetson T5000
        _gpu("rtx5090", 120, 170, (210, 419, 838), 1792, 96),
        _gpu("rtx-pro6000", 120, 188, (503.8, 503.8, 1007.6), 1792, 128),  # Workstation Edition
        _gpu("rtx-pro6000-max-q", 120, 188, (438.9, 438.9, 877.9), 1792, 128),
        _gpu("rtx-pro6000-server", 120, 188, (500, 500, 1000), 1597, 128),
        _gpu("gb10", 121, 48, (125, 125, 250), 273, 24),
    )
}

# A bare arch borrows its SM count and rates from this GPU.
TYPICAL_OF_CAPABILITY = {
    75: "t4",
    80: "a100",
    86: "a10",
    87: "orin",
    88: "a10",
    89: "rtx4090",
    90: "h100",
    100: "b200",
    103: "b300",
    107: "b200",
    110: "thor",
    120: "rtx5090",
    121: "gb10",
}
