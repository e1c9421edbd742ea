"""Choosing, building and writing out a set of kernels."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcsched._build import build_kernels
from tcsched._errors import Failed, Refused
from tcsched._export.source import FIRST_WORDS, FORMAT, function_name, header_text, source_text
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Kernel
from tcsched._strategy.choice import choose, count_hits
from tcsched._workloads.records import Workload


def export(workloads: Sequence[Workload], gpu: Gpu, log: Path | None, folder: Path, name: str) -> dict[str, Any]:
    """Writes `name.h` and `name.c` into `folder`, and returns a report of them."""
    header, source = _paths(folder, name)
    choices = [choose(workload, gpu, log) for workload in workloads]
    kernels = build_kernels(
        (workload, gpu, choice.config, choice.origin) for workload, choice in zip(workloads, choices, strict=True)
    )
    write_kernels(kernels, folder, name)
    described = [
        {
            "workload": str(kernel.workload),
            "function": function_name(name, kernel.workload),
            "workspace_bytes": kernel.workspace_bytes,
            "implementation": choice.implementation,
            "config": kernel.config,
            "origin": kernel.origin,
            "reason": choice.reason,
            "launches": [launch.name for launch in kernel.launches],
        }
        for kernel, choice in zip(kernels, choices, strict=True)
    ]
    files = {"header": str(header), "source": str(source)}
    return {"format": FORMAT, "gpu": gpu.name, "arch": gpu.arch, **files, "kernels": described, **count_hits(choices)}


def write_kernels(kernels: Sequence[Kernel], folder: Path, name: str) -> None:
    """Each file is swapped in whole, once both are written."""
    texts = dict(zip(_paths(folder, name), (header_text(name, kernels), source_text(name, kernels)), strict=True))
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in texts}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for path, draft in drafts.items():
                draft.write_text(texts[path], encoding="utf-8")
            for path, draft in drafts.items():
                draft.replace(path)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise Failed(f"cannot write into {folder}: {error.strerror}.") from None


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
