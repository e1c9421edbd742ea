"""Which major version of CUDA builds a kernel."""

import os
import warnings

from tcsched._base.errors import Refused, TcschedWarning
from tcsched._cuda.driver import CUDA_VERSIONS, DEFAULT_CUDA, driver_version, why_driver_too_old
from tcsched._cuda.nvrtc import require_arch, supports
from tcsched._cuda.wheels import package_faults, remedy

CUDA_VARIABLE = "TCSCHED_CUDA"


def asked_cuda(option: int | None) -> int | None:
    """What the option says, or else the environment."""
    name, given = ("cuda", option) if option is not None else (CUDA_VARIABLE, os.environ.get(CUDA_VARIABLE) or None)
    if given is None:
        return None
    if str(given).strip() not in map(str, CUDA_VERSIONS):
        raise Refused(f"{name} is a major version of CUDA, {' or '.join(map(str, CUDA_VERSIONS))}, not {given!r}.")
    return int(given)


def choose_cuda(option: int | None, arch: str, driver: int | None = None) -> int:
    """What was asked for, or else what suits the `driver` version, which by default is this machine's.

    Where that cannot be had, the default serves for the emulator and for other machines. Launching then says why not.
    """
    if cuda := asked_cuda(option):
        if faults := package_faults(cuda):
            raise Refused(f"cannot build with CUDA {cuda}: {faults[0]}. {remedy(cuda)}")
        require_arch(cuda, arch)
        return cuda
    cuda = (driver or driver_version() or 0) // 1000
    if cuda != DEFAULT_CUDA and cuda in CUDA_VERSIONS and not package_faults(cuda) and supports(cuda, arch):
        return cuda
    require_arch(DEFAULT_CUDA, arch)
    return DEFAULT_CUDA


def choose_cuda_for_file(option: int | None, arch: str) -> int:
    """For an export or a pack. It may be meant for another machine, so a driver here that is too old only warns."""
    cuda, driver = choose_cuda(option, arch), driver_version()
    if not asked_cuda(option) and driver and (too_old := why_driver_too_old(cuda, driver)):
        warnings.warn(f"this machine cannot run what is being built: {too_old}", TcschedWarning, stacklevel=2)
    return cuda
