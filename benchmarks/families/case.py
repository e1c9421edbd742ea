"""A model with its inputs, and the three ways in which PyTorch exports one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

Inputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    module: torch.nn.Module  # in float32
    runs: Sequence[Inputs]  # in the order of its parameters. It is exported on the first, and compiled once for all
    # By input and axis. A name that ends in "+1" is one more than the axis of that name.
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    shortest: int = 1
    longest: int = 4096
    multiple: int = 1  # of every dynamic axis


def dtype_of(form: str) -> str:
    """The legacy exporter's files are mostly met in float32."""
    return "float32" if form == "legacy.onnx" else "float16"


def in_dtype(inputs: Inputs, dtype: str) -> Inputs:
    return {name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in inputs.items()}


def _module_and_example(case: Case, dtype: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    example = tuple(map(torch.from_numpy, in_dtype(case.runs[0], dtype).values()))
    return case.module.eval().to(getattr(torch, dtype)), example


def exported_program(case: Case, dtype: str) -> torch.export.ExportedProgram:
    module, example = _module_and_example(case, dtype)
    shapes = _dynamic_shapes(case, example)
    # Of a cache's strides, PyTorch cannot prove what is true for every length, so it is told to check at run time.
    return torch.export.export(module, example, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True)


def export(case: Case, form: str, path: Path) -> None:
    dtype, names = dtype_of(form), list(case.runs[0])
    with torch.no_grad():
        if form == "legacy.onnx":
            axes = {
                name: {axis: label.replace("+1", "_and_one") for axis, label in labels.items()}
                for name, labels in case.dynamic_axes.items()
            }
            torch.onnx.export(
                *_module_and_example(case, dtype), path, input_names=names, dynamic_axes=axes, dynamo=False
            )
            return
        program = exported_program(case, dtype)
        if form == "pt2":
            torch.export.save(program, path)
        else:
            torch.onnx.export(program, f=path, input_names=names, external_data=False, verbose=False)


def _dynamic_shapes(case: Case, example: Sequence[torch.Tensor]) -> torch.export.ShapesCollection | None:
    labels = {label.removesuffix("+1") for axes in case.dynamic_axes.values() for label in axes.values()}
    ends = {"min": case.shortest // case.multiple, "max": case.longest // case.multiple}
    dims = {label: torch.export.Dim(label, **ends) for label in labels}
    dims = {label: dim if case.multiple == 1 else case.multiple * dim for label, dim in dims.items()}
    dims.update({f"{label}+1": dim + 1 for label, dim in dims.items()})
    shapes = torch.export.ShapesCollection()
    for name, tensor in zip(case.runs[0], example, strict=True):
        shapes[tensor] = {axis: dims[label] for axis, label in case.dynamic_axes.get(name, {}).items()}
    return shapes if labels else None


class Selected(torch.nn.Module):
    """A transformers model as a function from tensors in order to the named fields of its output."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)
