"""What a compiled model says of its fallback launches."""

from dataclasses import dataclass, field, fields
from typing import Any

from tcsched._tvm.aliases import Expr


@dataclass(frozen=True)
class FallbackLaunch:
    """Dynamic axes count at their nominal sizes."""

    name: str  # of the kernel; for "plain", of the PrimFunc
    schedule: str  # as docs/fallback.md names them
    operators: tuple[str, ...]  # the Relax operators that it computes all or a part of
    variables: tuple[str, ...]  # the names of their results
    least_bytes: int  # each input and each output once
    flops: int
    results: tuple[Expr, ...] = field(default=(), compare=False)  # the variables themselves, whose names may repeat

    def as_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "results"}
        return {key: list(each) if isinstance(each, tuple) else each for key, each in values.items()}
