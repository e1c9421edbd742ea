"""The CUDA driver, through cuda-bindings: whether there is a usable GPU, which one it is, and checked calls."""

import functools
from dataclasses import dataclass, field
from typing import Any

from tcsched._errors import Failed, Refused

DRIVER_LIBRARY = "libcuda.so.1"
OLDEST_DRIVER = 13000  # as cuDriverGetVersion gives it: CUDA 13.0, which came with driver 580
MOCK_DRIVER_MARK = "(tcsched mock driver)"  # ends the name of every device of the mock driver
MOCK_DRIVER_VARIABLE = "TCSCHED_MOCK_DRIVER"  # set in a process that is meant to use it


class NoGpu(Refused):
    """This machine has no GPU that tcsched can use."""


class CudaError(Failed):
    """A driver call failed. After a kernel's fault, every later call in the process fails too."""


@dataclass(frozen=True)
class LocalDevice:
    ordinal: int
    name: str
    capability: int  # 86 for compute capability 8.6
    sms: int
    shared_bytes_per_block: int  # with the opt-in
    l2_bytes: int
    driver_version: int  # 13000 for CUDA 13.0
    # The fields of a Gpu that the driver can fill, for one that the hardware table lacks.
    attributes: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def is_mock(self) -> bool:
        """Whether this is the emulator playing a GPU, which can give no times."""
        return self.name.endswith(MOCK_DRIVER_MARK)


@functools.cache
def driver() -> Any:
    """`cuda.bindings.driver`, initialised. Raises NoGpu if there is no driver, an old one, or no device."""
    from cuda.bindings import driver as bindings

    try:
        _, version = bindings.cuDriverGetVersion()
    except RuntimeError:  # cuda-bindings' loader raises subclasses of it
        raise NoGpu(f"no NVIDIA driver was found ({DRIVER_LIBRARY} does not load).") from None
    if version and version < OLDEST_DRIVER:
        raise NoGpu(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, "
            "and tcsched needs CUDA 13 (driver 580 or later)."
        )
    (status,) = bindings.cuInit(0)
    if status:
        raise NoGpu(f"the NVIDIA driver found no usable GPU ({status.name}).")
    return bindings


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value that a driver call returned beside its status, if it has one."""
    if result[0]:
        raise error_of(result[0], doing)
    return result[1] if len(result) > 1 else None


def error_of(status: int, doing: str) -> CudaError:
    cuda = driver()
    code = cuda.CUresult(int(status))
    text = cuda.cuGetErrorString(code)[1] or b"no description"
    return CudaError(f"{doing} failed with {code.name}: {text.decode(errors='replace')}")


def device_count() -> int:
    return checked(driver().cuDeviceGetCount(), "counting the GPUs")


@functools.cache
def local_device(ordinal: int = 0) -> LocalDevice:
    """One of this machine's GPUs, numbered as CUDA_VISIBLE_DEVICES leaves them. It makes no context."""
    cuda, doing = driver(), f"asking about GPU {ordinal}"
    if not 0 <= ordinal < device_count():
        raise NoGpu(f"there is no GPU {ordinal}: the driver sees {device_count()}.")
    handle = checked(cuda.cuDeviceGet(ordinal), doing)

    def attribute(name: str, *, optional: bool = False) -> int:
        result = cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        return 0 if optional and result[0] else checked(result, doing)

    memory_khz, bus_bits = (attribute(name, optional=True) for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    attributes = {
        "dram_gb_per_s": 2 * memory_khz * bus_bits / 8 / 1e6,  # two transfers in each cycle
        "l2_bytes": attribute("L2_CACHE_SIZE"),
        "shared_bytes_per_sm": attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        "threads_per_sm": attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        "blocks_per_sm": attribute("MAX_BLOCKS_PER_MULTIPROCESSOR", optional=True),
        "boost_mhz": attribute("CLOCK_RATE", optional=True) // 1000,
    }
    return LocalDevice(
        ordinal=ordinal,
        name=checked(cuda.cuDeviceGetName(256, handle), doing).split(b"\0")[0].decode(errors="replace").strip(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        driver_version=checked(cuda.cuDriverGetVersion(), doing),
        attributes={name: value for name, value in attributes.items() if value},
    )
