"""The binary format in which TVM stores a tree of modules in a library.

Without a driver, TVM keeps CUDA as source and would compile it on loading. Compiled code is put in its place here.
"""

import io
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import tvm

from tcsched._tvm.aliases import RuntimeModule, Target

_LENGTH = struct.Struct("<Q")


def export_library(
    executable: tvm.runtime.Executable,
    path: Path,
    target: Target,
    compiler: Callable[[str], bytes],
    linker: Callable[[str, Sequence[str]], None],
) -> None:
    """Write a library that holds `compiler`'s image of each CUDA source."""

    def pack(root: RuntimeModule, is_system_library: bool, prefix: str, folder: str) -> str:
        content = serialised_with_images(root, compiler)
        packed = tvm.get_global_func("codegen.codegen_blob")(content, is_system_library, str(target.host), prefix)
        packed.write_to_file(file := str(Path(folder) / "packed.o"))
        return file

    executable.export_library(str(path), fcompile=linker, fpack_imports=pack)


def cuda_sources(root: RuntimeModule) -> set[str]:
    """The source of every CUDA module in the tree."""
    own = {root.inspect_source()} if root.kind == "cuda" else set()
    return own.union(*map(cuda_sources, root.imports))


def serialised_with_images(root: RuntimeModule, compiler: Callable[[str], bytes]) -> bytes:
    packed = io.BytesIO(tvm.get_global_func("runtime.ModulePackImportsToTensor")(root).numpy())
    _read_length(packed)
    # Two lists of numbers describe the tree. Then each module has its kind and, unless it is host code, its bytes.
    tree = [_read_field(packed, _LENGTH.size) for _ in range(2)]
    parts = [_LENGTH.pack(len(numbers) // _LENGTH.size) + numbers for numbers in tree]
    sources = cuda_sources(root)
    for _ in range(len(tree[0]) // _LENGTH.size - 1):
        kind = _read_field(packed)
        parts.append(_field(kind))
        if kind != b"_lib":
            content = _read_field(packed)
            parts.append(_field(_compiled(content, sources, compiler) if kind == b"cuda" else content))
    return _field(b"".join(parts))


def _compiled(module: bytes, sources: set[str], compiler: Callable[[str], bytes]) -> bytes:
    """A CUDA module is its format, its functions' signatures, and its code."""
    head = _field(b"cuda")
    if not module.startswith(head):
        return module
    source = next(source for source in sources if module.endswith(_field(source.encode())))
    signatures = module[len(head) : -len(_field(source.encode()))]
    return _field(b"cubin") + signatures + _field(compiler(source))


def _field(content: bytes) -> bytes:
    return _LENGTH.pack(len(content)) + content


def _read_length(stream: io.BytesIO) -> int:
    return _LENGTH.unpack(stream.read(_LENGTH.size))[0]


def _read_field(stream: io.BytesIO, item_bytes: int = 1) -> bytes:
    return stream.read(_read_length(stream) * item_bytes)
