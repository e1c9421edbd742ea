"""What a compiled model says of its fallback launches."""

from dataclasses import asdict, dataclass
from typing import Any

SCHEDULES = ("elementwise", "transpose", "row reduction", "column reduction", "window", "gemm", "plain")


@dataclass(frozen=True)
class FallbackLaunch:
    """Dynamic axes count at their nominal sizes."""

    name: str  # of the kernel; for "plain", of the PrimFunc
    schedule: str
    operators: tuple[str, ...]  # the Relax operators that it computes all or a part of
    variables: tuple[str, ...]  # the names of their results
    least_bytes: int  # each input and each output once
    flops: int

    def as_json(self) -> dict[str, Any]:
        return {key: list(each) if isinstance(each, tuple) else each for key, each in asdict(self).items()}
