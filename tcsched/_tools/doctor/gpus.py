"""What the driver has, and what can run on it. A driver can hang in any call, so these are for a child process."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tcsched._base.errors import Refused
from tcsched._cuda import driver, wheels
from tcsched._cuda.gpus import OLDEST_CAPABILITY, Gpu, describe_local
from tcsched._tools.doctor.checks import Check, KernelCheck, ModelCheck
from tcsched._tools.doctor.findings import NOTE, OK, Finding

SMALLEST_SPEC = "dense:m=16,n=16,k=32"

_NEEDS = (
    f"To run and time kernels, use an sm_{OLDEST_CAPABILITY} or later GPU with driver "
    f"{min(driver.FIRST_DRIVERS.values())} or later. All else works without."
)
# By the status of a driver call.
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "Check CUDA_VISIBLE_DEVICES, and that a container was started with the GPUs.",
    "CUDA_ERROR_STUB_LIBRARY": "Take the CUDA toolkit's `stubs` folder out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "libcuda does not match the kernel module. After an upgrade, reboot.",
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": "This GPU cannot use cuda-compat. Take it out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_NOT_READY": "Start nvidia-fabricmanager, of the driver's release.",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "Another process has this GPU in exclusive mode. `nvidia-smi` names it.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some of the GPU's memory. `nvidia-smi` names the processes that hold it.",
}


@dataclass(frozen=True)
class Examined:
    """One GPU."""

    facts: dict[str, Any]
    findings: list[Finding]
    gpu: Gpu | None = None  # if kernels can run on it


def remedy_for(error: str, otherwise: str = _NEEDS) -> str:
    return next((remedy for status, remedy in _REMEDIES.items() if status in error), otherwise)


def count_gpus() -> tuple[int | None, int, str]:
    """The driver's version, the number of GPUs, and why there is none."""
    try:
        return driver.driver_version(), driver.device_count(), "the NVIDIA driver sees no GPU."
    except driver.NoGpu as error:
        return driver.driver_version(), 0, str(error)


def examine_gpu(ordinal: int) -> Examined:
    from tcsched._kernels.toolchain.choice import choose_cuda

    device = driver.local_device(ordinal)
    facts = {**dataclasses.asdict(device), "known_as": None, "kernels_cuda": None}
    try:
        gpu = describe_local(device)
    except Refused as error:
        return Examined(facts, [Finding("GPU", NOTE, f"{device.name}: {error}", _NEEDS)])
    detail = (
        f"{device.name}, known here as {gpu} ({gpu.arch}, {gpu.sms} SMs); "
        f"a driver for CUDA {driver.version_text(device.driver_version)}"
    )
    cuda = choose_cuda(None, gpu.arch)
    too_old = driver.why_driver_too_old(cuda, device.driver_version)
    findings = [Finding("GPU", OK, detail)]
    if no_models := driver.why_no_models(device.driver_version):
        findings.append(_kernels_on_old_driver(device.driver_version // 1000, too_old))
        findings.append(
            Finding("models", NOTE, "compiled models and torch.compile run only in the emulator", no_models)
        )
    return Examined({**facts, "known_as": gpu.name, "kernels_cuda": cuda}, findings, None if too_old else gpu)


def _kernels_on_old_driver(cuda: int, too_old: str | None) -> Finding:
    entrances = "kernels, operators, tuning, packs, C export and Relay"
    if not too_old:
        return Finding("kernels", OK, f"{entrances} use CUDA {cuda}, from the cuda{cuda} extra")
    if faults := wheels.package_faults(cuda):
        detail = f"{entrances} need the cuda{cuda} extra with this driver: {faults[0]}"
        return Finding("kernels", NOTE, detail, wheels.remedy(cuda))
    return Finding("kernels", NOTE, f"{entrances} cannot run as they are built here", too_old)


def open_gpu(ordinal: int) -> None:
    from tcsched._runtime.gpu import open_device

    open_device(ordinal).synchronize()


def gpu_checks(gpu: Gpu, ordinal: int, every_template: bool, models: bool) -> list[Check]:
    from tcsched._tools.doctor.cases import kernel_cases

    checks: list[Check] = [KernelCheck("kernel on the GPU", gpu, ordinal, SMALLEST_SPEC)]
    if every_template:
        checks += [KernelCheck(name, gpu, ordinal, spec, config) for name, spec, config in kernel_cases(gpu)]
    if models:
        checks.append(ModelCheck("model on the GPU", gpu, ordinal))
    if models and every_template:
        checks.append(ModelCheck("dynamic model on the GPU", gpu, ordinal, dynamic=True))
    return checks
