"""Compiled CUDA, and what can be read from it with no compiler."""

import re
from dataclasses import dataclass

from tcsched._cuda.driver import DEFAULT_CUDA

_PTX_RELEASE = re.compile(r"^// Cuda compilation tools, release (\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Resources:
    """What ptxas reported: the worst figure among a kernel's launches."""

    registers: int
    stack_bytes: int
    spill_bytes: int
    # Warnings that the code will be slow, as when wgmma was serialised or setmaxnreg ignored.
    warnings: tuple[str, ...] = ()

    @property
    def defect(self) -> str | None:
        """Why a tuner should drop this kernel, if it should."""
        if self.stack_bytes or self.spill_bytes:
            return f"{self.stack_bytes} bytes of stack and {self.spill_bytes} bytes spilled"
        return self.warnings[0] if self.warnings else None


def cuda_of(ptx: str) -> int:
    """The major version of the CUDA that wrote this PTX, and the cubin beside it."""
    release = _PTX_RELEASE.search(ptx)
    return int(release[1]) if release else DEFAULT_CUDA
