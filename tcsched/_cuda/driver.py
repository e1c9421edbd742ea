"""The CUDA driver, through cuda-bindings: whether there is a usable GPU, which one it is, and checked calls."""

import ctypes
import functools
from dataclasses import dataclass, field
from typing import Any

from tcsched._base.errors import Failed, Refused

DRIVER_LIBRARY = "libcuda.so.1"
# Machine code from any release of a major version of CUDA runs on that version's first driver, and on all later ones.
FIRST_DRIVERS = {12: 525, 13: 580}
CUDA_VERSIONS = tuple(FIRST_DRIVERS)
DEFAULT_CUDA = 13  # TVM's runtime is built for it, and so is every compiled model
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
def driver_version() -> int | None:
    """The CUDA version that this machine's driver supports, as 12020 for 12.2. The driver is not initialised."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if status else version.value or None


def version_text(driver_version: int) -> str:
    return f"{driver_version // 1000}.{driver_version % 1000 // 10}"


def why_driver_too_old(cuda: int, driver_version: int) -> str | None:
    """Why this driver cannot run the kernels that this major version of CUDA builds; None if it can."""
    if driver_version // 1000 >= cuda:
        return None
    return (
        f"{_lacks(cuda, driver_version, 'these kernels')} Build them with CUDA 12: "
        "install tcsched's cuda12 extra, and give --cuda 12 or cuda=12, or set TCSCHED_CUDA=12."
    )


def why_no_models(driver_version: int) -> str | None:
    """Why this driver cannot run compiled models; None if it can."""
    if driver_version // 1000 >= DEFAULT_CUDA:
        return None
    return (
        f"{_lacks(DEFAULT_CUDA, driver_version, 'compiled models')} Upgrade the driver, or on a "
        "data-centre GPU install NVIDIA's cuda-compat for CUDA 13 and put its folder first in LD_LIBRARY_PATH."
    )


def needed_driver(cuda: int) -> str:
    return f"CUDA {cuda} (driver {FIRST_DRIVERS[cuda]} or later)"


def _lacks(cuda: int, driver_version: int, what: str) -> str:
    return f"the NVIDIA driver supports CUDA {version_text(driver_version)}, and {what} need {needed_driver(cuda)}."


@functools.cache
def driver() -> Any:
    """`cuda.bindings.driver`, initialised. Raises NoGpu if there is no driver, an old one, or no device."""
    from cuda.bindings import driver as bindings

    # cuda-bindings cannot even load a driver from before CUDA 12.
    if (version := driver_version()) and version // 1000 < min(CUDA_VERSIONS):
        raise NoGpu(_lacks(min(CUDA_VERSIONS), version, "tcsched's kernels"))
    try:
        (status,) = bindings.cuInit(0)
    except RuntimeError:  # cuda-bindings' loader raises subclasses of it
        raise NoGpu(f"no NVIDIA driver was found ({DRIVER_LIBRARY} does not load).") from None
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
