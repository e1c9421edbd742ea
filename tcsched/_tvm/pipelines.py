"""TVM's table of named Relax pipelines."""

from collections.abc import Callable

import tvm

from tcsched._tvm.aliases import Pass


def register_pipeline_once(name: str, factory: Callable[..., Pass]) -> None:
    """TVM raises on a name that it has, and a runtime-only build has no Relax."""
    if hasattr(tvm, "relax") and name not in tvm.relax.pipeline.PIPELINE_MAP:
        tvm.relax.register_pipeline(name)(factory)
