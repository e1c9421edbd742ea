"""Choosing, building and writing out a set of kernels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.files import atomic_write
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.build import build_kernels
from tcsched._kernels.toolchain.choice import choose_cuda_for_file
from tcsched._runtime.kernel import Kernel
from tcsched._search.strategy.choice import choose, count_hits
from tcsched._tools.export.source import (
    FIRST_WORDS,
    FORMAT,
    function_name,
    header_text,
    source_text,
    workspace_for_every_call,
)
from tcsched._workloads.records import Workload


def export(
    workloads: Sequence[Workload], gpu: Gpu, log: Path | None, folder: Path, name: str, cuda: int | None = None
) -> dict[str, Any]:
    """Writes `name.h` and `name.c` into `folder`, and returns a report of them."""
    header, source = _paths(folder, name)
    cuda = choose_cuda_for_file(cuda, gpu.arch)
    choices = [choose(workload, gpu, log) for workload in workloads]
    pairs = zip(workloads, choices, strict=True)
    kernels = build_kernels(((workload, gpu, choice.config, choice.origin) for workload, choice in pairs), cuda)
    write_kernels(kernels, folder, name)
    described = [
        {
            "workload": str(kernel.workload),
            "function": function_name(name, kernel.workload),
            "workspace_bytes": workspace_for_every_call(kernel),
            "implementation": choice.implementation,
            "config": kernel.config,
            "origin": kernel.origin,
            "reason": choice.reason,
            "launches": [launch.name for launch in kernel.launches],
        }
        for kernel, choice in zip(kernels, choices, strict=True)
    ]
    files = {"header": str(header), "source": str(source)}
    target = {"gpu": gpu.name, "arch": gpu.arch, "cuda": cuda}
    return {"format": FORMAT, **target, **files, "kernels": described, **count_hits(choices)}


def write_kernels(kernels: Sequence[Kernel], folder: Path, name: str) -> None:
    """Neither file is replaced until both are written."""
    header, source = _paths(folder, name)
    with atomic_write(header, make_folder=True) as new_header:
        new_header.write_text(header_text(name, kernels), encoding="utf-8")
        with atomic_write(source) as new_source:
            new_source.write_text(source_text(name, kernels), encoding="utf-8")


def _paths(folder: Path, name: str) -> tuple[Path, Path]:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Refused(f"the name {name!r} cannot start a C function's name. Use letters, digits and underscores.")
    paths = folder / f"{name}.h", folder / f"{name}.c"
    for path in paths:
        if not _may_replace(path):
            raise Refused(f"{path} exists, and tcsched did not write it. Move it, or give another --name or folder.")
    return paths


def _may_replace(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(FIRST_WORDS)) == FIRST_WORDS.encode()
    except FileNotFoundError:
        return True
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}.") from None
