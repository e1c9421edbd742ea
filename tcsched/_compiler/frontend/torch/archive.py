"""Reading a .pt2 file as data.

`torch.export.load` unpickles sample inputs, weights and custom objects, and loads AOTInductor's libraries. So only the
graph and its tensors are read here, onto the CPU, and PyTorch is given just those.
"""

import functools
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import serialize

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS
from tcsched._compiler.frontend.torch.cuda_operators import allow_other_layouts
from tcsched._compiler.frontend.torch.serialized import NeedsPython, sanitize

_GRAPH = "models/model.json"
_GRAPH_BEFORE_2_8 = "serialized_exported_program.json"
# Where PyTorch 2.8 and 2.7 put what later releases describe in a config. Each is a dict from `torch.save`.
_SAVED_DICTS = {
    "weights": ("data/weights/model.pt", "serialized_state_dict.pt"),
    "constants": ("data/constants/model.pt", "serialized_constants.pt"),
}


def read_archive(path: Path) -> torch.export.ExportedProgram:
    try:
        with zipfile.ZipFile(path) as file:
            archive = _Archive(file)
            graph = archive.graph()
            has_moved = sanitize(graph)
            weights, constants = archive.tensors("weights"), archive.tensors("constants")
        # Without sample inputs, PyTorch does not run the guards' source either.
        artifact = serialize.SerializedArtifact(json.dumps(graph).encode(), weights, constants, b"")
        program = serialize.deserialize(artifact)
    except NeedsPython as reason:
        raise Refused(
            f"{str(path)!r} {reason}. If you trust the file, load it in Python with torch.export.load, and pass the "
            "program to tcsched.compile."
        ) from None
    except Refused:
        raise
    except (*CONVERSION_ERRORS, OSError, EOFError, SyntaxError, zipfile.BadZipFile) as error:
        raise Refused(
            f"{str(path)!r} is not a file from torch.export.save, or is corrupt, or is from a newer PyTorch than "
            f"{torch.__version__}."
        ) from error
    if has_moved:
        allow_other_layouts(program)
    return program


class _Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        # From 2.8 on, every member is in one folder, which is named after the file.
        is_flat = _GRAPH_BEFORE_2_8 in file.namelist()
        self._members = {name if is_flat else name.partition("/")[2]: name for name in file.namelist()}

    def graph(self) -> dict[str, Any]:
        if _GRAPH not in self._members and any(name.startswith("data/aotinductor/") for name in self._members):
            raise Refused("the file is AOTInductor's package, which holds no graph. Write one with torch.export.save.")
        return json.loads(self._read(_GRAPH if _GRAPH in self._members else _GRAPH_BEFORE_2_8))

    def tensors(self, kind: str) -> dict[str, torch.Tensor]:
        """The weights or the constants, by their names in the model."""
        for member in _SAVED_DICTS[kind]:
            if member in self._members:
                saved = self._saved(member)
                return {name: _plain_tensor(name, value) for name, value in saved.items()}
        storage = functools.cache(self._storage)  # tied weights share one
        tensors = {}
        for name, entry in json.loads(self._read(f"data/{kind}/model_{kind}_config.json"))["config"].items():
            member = f"data/{kind}/{entry['path_name']}"
            if entry["tensor_meta"] is None:
                raise _pickled(name)
            if entry["use_pickle"]:
                tensors[name] = _plain_tensor(name, self._saved(member, name))
            else:
                tensor = _view_of(storage(member), entry["tensor_meta"])
                tensors[name] = torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
        return tensors

    def _saved(self, member: str, name: str | None = None) -> Any:
        """`weights_only` builds tensors and plain containers, and calls nothing that the file names."""
        if not (content := self._read(member)):
            return {}
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, *CONVERSION_ERRORS):
            raise _pickled(name or member) from None

    def _storage(self, member: str) -> torch.Tensor:
        info = self._file.getinfo(self._members[member])
        storage = torch.empty(info.file_size, dtype=torch.uint8)
        with self._file.open(info) as content:
            if content.readinto(storage.numpy()) != info.file_size:  # type: ignore[attr-defined]
                raise EOFError(member)
        return storage

    def _read(self, member: str) -> bytes:
        return self._file.read(self._members[member])


def _view_of(storage: torch.Tensor, meta: dict[str, Any]) -> torch.Tensor:
    dtype = serialize._SERIALIZE_TO_TORCH_DTYPE[meta["dtype"]]
    sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    if not storage.numel():  # a fake tensor is saved so too, and has no values
        return torch.empty(sizes, dtype=dtype, device="cpu" if 0 in sizes else "meta")
    return storage.view(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _plain_tensor(name: str, value: Any) -> torch.Tensor:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise _pickled(name)
    return value


def _pickled(name: str) -> NeedsPython:
    return NeedsPython(f"holds {name!r} as a pickle, and unpickling can run any code")
