"""TVM calls this at the end of `import tvm`, through the `tvm.backends` entry point. It must stay quick."""

from typing import Any


def register() -> None:
    """Turn TVM's CUDA on, and make `relax_pipeline="tcsched"` known. The pass is imported when it is asked for."""
    from tcsched._cuda.tvm_runtime import load_cuda_runtime
    from tcsched._tvm.pipelines import register_pipeline_once

    load_cuda_runtime()
    register_pipeline_once("tcsched", _pipeline)


def _pipeline(**options: Any) -> Any:
    from tcsched._compiler.pipeline import pipeline

    return pipeline(**options)
