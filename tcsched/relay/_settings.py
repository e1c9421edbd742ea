"""The choices made in `register`, and what they mean for a target."""

import logging
from dataclasses import dataclass
from typing import Any

from tcsched._base.errors import IllegalWorkload
from tcsched._cuda.gpus import resolve_gpu

logger = logging.getLogger("tcsched.relay")

_HIGHEST_STOCK_PLEVEL = 20  # of TVM's own schedules; libraries stand above it


@dataclass(frozen=True)
class Settings:
    gpu: str | None
    plevel: int = 22
    prefer_autotvm: bool = False
    from_cpu: bool = False

    def __post_init__(self) -> None:
        if self.gpu not in (None, "local"):  # only the command's environment can ask the driver
            resolve_gpu(self.gpu)

    @property
    def replaces_stock(self) -> bool:
        """Whether TVM's own schedules can never win on the targets that we handle."""
        return self.plevel > _HIGHEST_STOCK_PLEVEL and not self.prefer_autotvm

    def handles(self, target: Any) -> bool:
        return target.kind.name == "cuda" or (self.from_cpu and target.kind.name == "llvm")

    def gpu_for(self, target: Any) -> str:
        """What to pass as --gpu. Raises IllegalWorkload if the target has no tensor cores that we can use."""
        if self.gpu is None:
            return resolve_gpu(target).name
        if target.kind.name == "cuda" and self.gpu != "local":
            named, targeted = resolve_gpu(self.gpu), resolve_gpu(target)
            if named.capability // 10 != targeted.capability // 10:
                raise IllegalWorkload(f"register() was given gpu={self.gpu!r}, but the target is {targeted.arch}.")
        return self.gpu
