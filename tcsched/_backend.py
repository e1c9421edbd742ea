"""TVM calls this at the end of `import tvm`, through the `tvm.backends` entry point. It must stay quick."""

from typing import Any


def register() -> None:
    """Make `relax_pipeline="tcsched"` known. The pass itself is imported when a model first asks for it."""
    from tcsched._tvm.pipelines import register_pipeline_once

    register_pipeline_once("tcsched", _pipeline)


def _pipeline(**options: Any) -> Any:
    from tcsched._model.pipeline import pipeline

    return pipeline(**options)
