"""TVM and its ffi import PyTorch if it is installed, which takes seconds and hundreds of megabytes."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from importlib.abc import MetaPathFinder
from typing import Any


def hide_pytorch() -> None:
    """Unless it is loaded already, it cannot be imported from now on. Only for a process that tcsched owns."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


class _HiddenFromOneThread(MetaPathFinder):
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("PyTorch has not been imported yet", name=name)


@contextlib.contextmanager
def without_importing_pytorch() -> Iterator[None]:
    """Within the block, this thread finds it only if it is loaded already."""
    finder = _HiddenFromOneThread()
    sys.meta_path = [finder, *sys.meta_path]  # a new list, since another thread may be going through the old one
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]
