"""Tells what a file is by its content, so that one which is given in a model's place is refused for what it is."""

import contextlib
import os
import re
import zipfile
from pathlib import Path

from tcsched._base.errors import Refused

ELF_MAGIC = b"\x7fELF"
_EXPORT = "Load the model in PyTorch, and write a .pt2 file with torch.export.save(torch.export.export(...), file)."
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
_FILE_SUFFIX = re.compile(r"\.[a-z]\w{1,4}", re.IGNORECASE)
_TVM_JSON = re.compile(rb'[\x80-\xff]{0,3}\s*{\s*"(root_index|nodes|metadata)"')
_HEAD_BYTES = 64


def is_library(path: Path) -> bool:
    """By its name, or since `compile -o` takes any name, by its first bytes."""
    return _head(path).startswith(ELF_MAGIC) or path.suffix.lower() in (".so", ".tar")


def is_pytorch_program(path: Path) -> bool:
    """By its name, or since `torch.export.save` takes any name, by being a zip file as no ONNX model is."""
    return path.suffix.lower() == ".pt2" or (_head(path).startswith(b"PK") and zipfile.is_zipfile(path))


def is_tvm_json(path: Path) -> bool:
    """Whether it begins as the text of `tvm.ir.save_json` does, however it has been encoded or indented since."""
    return bool(_TVM_JSON.match(_head(path).replace(b"\0", b"")))


def refuse_lookalike(path: Path) -> None:
    """Refuses what is often taken for a model's file: its weights, its folder, its library or its name on a hub."""
    name, head = repr(str(path)), _head(path)
    if head.startswith(ELF_MAGIC):
        raise Refused(f"{name} is compiled already, which only `run` and `bench` take. Give the .onnx or .pt2 file.")
    if form := _form_of_checkpoint(path, head):
        raise Refused(f"{name} is {form}, which holds no graph that tcsched reads. {_EXPORT}")
    # Unlike pathlib's, this answers False for a name that is too long.
    if os.path.isdir(path):  # noqa: PTH112
        raise Refused(f"{name} is a folder. Give the model's .onnx or .pt2 file.")
    like_hub_name = _HUB_NAME.fullmatch(str(path)) and not _FILE_SUFFIX.fullmatch(path.suffix)
    if like_hub_name and not os.path.isdir(path.parent):  # noqa: PTH112
        raise Refused(f"there is no file {name}. If that is a hub's model, download its .onnx file first.")


def _form_of_checkpoint(path: Path, head: bytes) -> str | None:
    if head.startswith(b"GGUF"):
        return "a GGUF file"
    if head[4:10] == b'\0\0\0\0{"':  # after the 64-bit length of its JSON header
        return "a safetensors file"
    if head.startswith(b"\x80\x02\x8a\x0al\xfc\x9cF"):  # the pickled magic number of PyTorch before 1.6
        return "a file from torch.save"
    if head.startswith(b"PK"):
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            members = {member.partition("/")[2] for member in archive.namelist()}
            if "data.pkl" in members:
                return "a TorchScript file" if "constants.pkl" in members else "a file from torch.save"
    return None


def _head(path: Path) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():  # reading a pipe would use it up
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""
