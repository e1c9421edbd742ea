"""This package's code in a zip file, for a machine that has only Python, NumPy and cuda-bindings."""

import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# All that checking and timing a kernel imports, besides the package's top-level modules.
_FOLDERS = ("_configs", "_cost", "_gpus", "_log", "_runtime", "_templates", "_tuning", "_workloads")


def add_code(archive: zipfile.ZipFile) -> None:
    files = [*_PACKAGE.glob("*.py"), *(file for folder in _FOLDERS for file in (_PACKAGE / folder).rglob("*.py"))]
    for file in sorted(files):
        archive.writestr(str(file.relative_to(_PACKAGE.parent)), file.read_bytes(), zipfile.ZIP_DEFLATED)
