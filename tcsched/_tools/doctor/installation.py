"""What can be told of an installation without building or running a kernel."""

import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tcsched._base.cache import cache_dir
from tcsched._base.errors import Refused
from tcsched._base.version import VERSION
from tcsched._base.versions import PIN_REMEDY, PINNED, check_pin, install_command, installed_version
from tcsched._cuda import wheels
from tcsched._cuda.driver import DEFAULT_CUDA
from tcsched._tools.doctor.findings import FAULT, NOTE, OK, Finding

_EXTRAS = {"onnx": "ONNX models", "torch": ".pt2 models, and cuBLAS and cuDNN times"}


def required() -> Iterator[Finding]:
    """With a fault among these, no kernel can be built."""
    yield Finding("tcsched", OK, f"{VERSION} in {Path(__file__).parents[2]}")
    detail = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    if platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64"):
        yield Finding("python", OK, detail)
    else:
        yield Finding("python", FAULT, detail, "Use Linux on x86-64 or aarch64.")
    for package, version in PINNED.items():
        mismatch = check_pin(package)
        pinned = Finding(package, OK, f"{version}, as pinned")
        yield Finding(package, FAULT, mismatch, PIN_REMEDY) if mismatch else pinned
    faults = wheels.package_faults(DEFAULT_CUDA)
    for package in ("cuda-bindings", *wheels.PACKAGES[DEFAULT_CUDA].values()):
        if fault := next((fault for fault in faults if fault.startswith(f"{package} ")), None):
            yield Finding(package, FAULT, fault, wheels.remedy(DEFAULT_CUDA))
        else:
            yield Finding(package, OK, str(installed_version(package)))
    for names in (("numpy",), ("xgboost-cpu", "xgboost")):
        if found := next(filter(None, map(installed_version, names)), None):
            yield Finding(names[-1], OK, found)
        else:
            yield Finding(names[-1], FAULT, "not installed", f"pip install {names[0]}")


def extras() -> Iterator[Finding]:
    for package, use in _EXTRAS.items():
        if found := installed_version(package):
            yield Finding(package, OK, found)
        else:
            yield Finding(package, NOTE, f"not installed; it is needed for {use}", install_command(package))


def linker() -> Finding:
    """For a child process, since this import prepares TVM."""
    from tcsched._runtime.model.hosts import linker_for

    try:
        linker_for(platform.machine(), Path("model.so"))
    except Refused as error:
        return Finding("linker", NOTE, "there is none, so no model is checked", str(error))
    return Finding("linker", OK, "found on the PATH")


def cache() -> Finding:
    folder = cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        detail = f"{folder} cannot be written ({error.strerror}), so every kernel is compiled anew"
        return Finding("cache", FAULT, detail, "Set TCSCHED_CACHE_DIR to a folder that you can write to.")
    sizes = list(_file_sizes(folder))
    return Finding("cache", OK, f"{len(sizes):,} files, {sum(sizes) / 1e6:,.1f} MB in {folder}; it is safe to delete")


def _file_sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                yield (Path(parent) / name).stat().st_size
            except FileNotFoundError:  # another process's temporary file, since renamed
                continue
