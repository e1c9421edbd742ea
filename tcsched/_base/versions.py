"""What is installed, and the TVM release that tcsched is built for. Another `apache-tvm-ffi` crashes the process."""

import functools
import shlex
from importlib import metadata
from pathlib import Path

from tcsched._base.errors import Refused

PINNED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}
PIN_REMEDY = "pip install " + " ".join(f"{package}=={version}" for package, version in PINNED.items())


def installed_version(package: str) -> str | None:
    """Read from the package's metadata, so nothing is imported. A build's local label (`+cu130`) is dropped."""
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def installed_file(package: str, pattern: str) -> Path | None:
    """The package's file whose path ends as `pattern` does."""
    try:
        listed = metadata.files(package) or ()
    except metadata.PackageNotFoundError:
        return None
    return next((Path(str(file.locate())) for file in listed if file.match(pattern)), None)


def install_command(extra: str) -> str:
    """Names the extra's packages, so that it works in any folder."""
    try:
        declared = metadata.requires("tcsched") or []
    except metadata.PackageNotFoundError:
        declared = []
    parts = (requirement.partition(";") for requirement in declared)
    packages = [package.strip() for package, _, marker in parts if marker.strip() == f'extra == "{extra}"']
    return shlex.join(["pip", "install", *(packages or [f"{Path(__file__).parents[2]}[{extra}]"])])


def check_pin(package: str) -> str | None:
    found = installed_version(package)
    if found == PINNED[package]:
        return None
    state = "is not installed" if found is None else f"is at {found}"
    return f"{package} {state}, and tcsched needs exactly {PINNED[package]}"


@functools.cache
def require_pinned_tvm() -> None:
    """Call this before importing TVM."""
    if faults := list(filter(None, map(check_pin, PINNED))):
        raise Refused(f"{'; '.join(faults)}. Other releases can crash the process. Run: {PIN_REMEDY}")
