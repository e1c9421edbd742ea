"""This package's code in a zip file, for a machine that has only Python, NumPy and cuda-bindings."""

import ast
import zipfile
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[3]
# What `python3 pack.pyz` and an RPC server start with.
_ENTRY_MODULES = ("tcsched._search.pack.main", "tcsched._search.pack.run", "tcsched._search.tuner.rpc.service")


def add_code(archive: zipfile.ZipFile) -> None:
    """The entry modules and all that they import. What is imported inside a function, such as TVM, is left out."""
    files: set[Path] = set()
    waiting = list(_ENTRY_MODULES)
    while waiting:
        module = waiting.pop()
        if (file := _file_of(module)) and file not in files:
            files.add(file)
            waiting += [module.rpartition(".")[0], *_imports_of(file)]
    for file in sorted(files):
        archive.writestr(str(file.relative_to(_ROOT)), file.read_bytes(), zipfile.ZIP_DEFLATED)


def _file_of(module: str) -> Path | None:
    """None for another package's module, and for a name that is no module."""
    path = _ROOT.joinpath(*module.split("."))
    candidates = (path / "__init__.py", path.with_suffix(".py")) if module.startswith("tcsched") else ()
    return next(filter(Path.is_file, candidates), None)


def _imports_of(file: Path) -> Iterator[str]:
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            yield from (str(node.module), *(f"{node.module}.{each.name}" for each in node.names))
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
