"""Reading tensors that an ONNX model keeps in other files. ONNX's own reader refuses the links that caches use."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from tcsched._compiler.frontend.onnx.definitions import all_nodes


class ExternalData:
    """The files beside one model. Its methods raise ValueError or OSError."""

    def __init__(self, model_path: Path) -> None:
        self._folder = model_path.parent.resolve()
        # A model may not read any file that it likes into its weights, so a link must end in one of these.
        self._link_targets = [self._folder, model_path.resolve().parent, *_hugging_face_blobs(self._folder)]

    def read(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Its bytes. Without a `length`, they are as many as its shape takes."""
        info = external_data_helper.ExternalDataInfo(tensor)
        path, offset, needed = self._file(info.location, tensor.name), info.offset or 0, _stored_bytes(tensor)
        found = min(info.length or needed, max(path.stat().st_size - offset, 0))
        if found != needed:
            raise ValueError(
                f"the weight {tensor.name!r} needs {needed:,} bytes, and {info.location!r} gives it {found:,}"
            )
        return np.fromfile(path, np.uint8, needed, offset=offset)

    def load_into(self, model: onnx.ModelProto) -> None:
        for tensor in filter(external_data_helper.uses_external_data, _tensors_of(model)):
            tensor.raw_data, tensor.data_location = self.read(tensor).tobytes(), onnx.TensorProto.DEFAULT
            del tensor.external_data[:]

    def _file(self, location: str, weight: str) -> Path:
        where = f"the weight {weight!r} is in {location!r}"
        if Path(location).is_absolute() or Path(os.path.normpath(location)).is_relative_to(os.pardir):
            raise ValueError(f"{where}, which is outside the model's folder")
        path = Path(os.path.realpath(self._folder / location))
        if not any(map(path.is_relative_to, self._link_targets)):
            raise ValueError(f"{where}, a link to a file outside the model's folder. Copy that file in")
        if not path.is_file():
            raise ValueError(f"{where}, and there is no such file")
        return path


def files_beside(model_path: Path) -> list[Path]:
    """Those that the model names. A file that is no model names none, and importing it will say so."""
    try:
        model = onnx.load(model_path, format="protobuf", load_external_data=False)
    except DecodeError:
        return []
    names = {each.value for tensor in _tensors_of(model) for each in tensor.external_data if each.key == "location"}
    return [model_path.parent / name for name in names]


def _hugging_face_blobs(folder: Path) -> list[Path]:
    """A file of CACHE/REPOSITORY/snapshots/REVISION is a link into REPOSITORY/blobs, and maybe on into CACHE/blobs."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [owner / "blobs" for repository in repositories for owner in (repository, repository.parent)]


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
        raise ValueError(f"the weight {tensor.name!r} has no valid dtype and shape")
    # Types such as INT4 are packed, though NumPy gives each element a byte.
    named_bits = re.search(r"\d+", onnx.TensorProto.DataType.Name(tensor.data_type))
    bits = int(named_bits[0]) if named_bits else 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def _tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            for attribute in node.attribute:
                yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)
