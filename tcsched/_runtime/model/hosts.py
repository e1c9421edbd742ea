"""The machine that a compiled model's host code is for, and the linker that can finish it."""

import os
import platform
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tcsched._base.errors import Failed, Refused, unknown

Linker = Callable[[str, Sequence[str]], None]

_MACHINES = ("x86_64", "aarch64")
_ALIASES = {"arm64": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}


def resolve_host(host: str | None) -> str:
    """The machine meant by a name or a Linux triple, as `uname -m` gives it."""
    text = (host or platform.machine()).strip().lower()
    machine = _ALIASES.get(text) or (text.partition("-")[0] if "linux" in text else text)
    if machine not in _MACHINES:
        raise Refused(unknown("host", host, _MACHINES))
    return machine


def host_target(machine: str) -> dict[str, str]:
    return {"kind": "llvm", "mtriple": f"{machine}-linux-gnu"}


def linker_for(machine: str, output: Path) -> Linker:
    if output.suffix == ".tar":
        return _archive
    candidates = [f"{machine}-linux-gnu-{name}" for name in ("gcc", "g++")]
    candidates = ["cc", "gcc", "c++", "clang", *candidates] if machine == platform.machine() else candidates
    program = next(filter(None, map(shutil.which, candidates)), None)
    if program is None:
        raise Refused(
            f"linking a library for {machine} needs {candidates[0]}, which is not on the PATH. "
            "Install it, or give an output that ends in .tar: that is linked on the machine that loads it."
        )

    def link(library: str, objects: Sequence[str]) -> None:
        # The compiler has temporary files of its own. Here they are removed with the rest, even if it is killed.
        environment = {**os.environ, "TMPDIR": str(Path(library).parent)}
        command = [program, "-shared", "-o", library, *objects]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode:
            reason = done.stderr.strip()[-1000:] or f"it ended with status {done.returncode}."
            raise Failed(f"{program} could not link the model: {reason}")

    return link


def _archive(archive: str, objects: Sequence[str]) -> None:
    """Not compressed, so that the manifest can be read in place."""
    with tarfile.open(archive, "w") as tar:
        for path in objects:
            tar.add(path, Path(path).name)
