import importlib.metadata
import sysconfig
import venv
from pathlib import Path

import pytest

PACKS_NEED = ("numpy", "cuda-bindings", "cuda-pathfinder")
PYTORCH = ("torch", "typing-extensions", "sympy", "mpmath", "networkx", "jinja2", "markupsafe", "filelock", "fsspec")


def python_with(folder, distributions):
    """A new environment that has these, and nothing else."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    for distribution in map(importlib.metadata.distribution, distributions):
        for parts in {file.parts[: 2 if file.parts[0] == "cuda" else 1] for file in distribution.files}:
            link = packages.joinpath(*parts)
            if parts[0] not in ("..", "__pycache__") and not link.exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(distribution.locate_file(Path(*parts)))
    return folder / "bin" / "python"


@pytest.fixture
def bare_python(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return python_with(tmp_path / "venv", PACKS_NEED)


@pytest.fixture
def python_with_pytorch(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return python_with(tmp_path / "venv-with-pytorch", PACKS_NEED + PYTORCH)
