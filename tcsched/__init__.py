"""Tensor-core schedules, tuning and a compiler pass for Apache TVM. Only the names in `__all__` are public."""

import importlib
from typing import Any

from tcsched._base.errors import IllegalWorkload, TcschedError
from tcsched._base.version import VERSION as __version__

# Each name is imported on first use, so that `import tcsched` loads neither TVM nor NumPy.
_FUNCTIONS = {
    "build": "_tools.api",
    "space": "_tools.api",
    "compile": "_compiler.compile",
    "load": "_runtime.serve.model",
    "pipeline": "_compiler.pipeline",
    "tune": "_tools.tune",
    "explain": "_tools.explain",
    "dense": "_tools.operators.functions",
    "batch_matmul": "_tools.operators.functions",
    "conv2d": "_tools.operators.functions",
    "attention": "_tools.operators.functions",
    "estimate": "_tools.api",
}
_MODULES = ("emulator", "relay", "strategy", "topi")

__all__ = ["IllegalWorkload", "TcschedError", "__version__", *_FUNCTIONS, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"tcsched.{name}")
    if name not in _FUNCTIONS:
        raise AttributeError(f"module 'tcsched' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tcsched.{_FUNCTIONS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
