"""The source model's own outputs, from the library that it belongs to."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tcsched._base.errors import Failed, Refused
from tcsched._base.versions import install_command
from tcsched._compiler.frontend.load import form_of, load_model
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._compiler.passes import run_stages
from tcsched._tvm.aliases import RuntimeModule
from tcsched._tvm.tensors import flattened

LIBRARIES = {"onnx": "onnxruntime", "torch": "PyTorch", "tvm": "TVM on the CPU"}
_MOST_PROTOBUF_BYTES = 2**31 - 2**24  # less some room for the graph


def require_reference(model: Any) -> None:
    if form_of(model) == "onnx" and importlib.util.find_spec("onnxruntime") is None:
        raise Refused(f"checking an ONNX model needs onnxruntime. Run: {install_command('onnx')}")
    if form_of(model) == "onnx" and not isinstance(model, str | os.PathLike):
        from tcsched._compiler.frontend.onnx.weights import weight_bytes

        if weight_bytes(model) > _MOST_PROTOBUF_BYTES:
            raise Refused(
                "onnxruntime cannot be given a ModelProto of 2 GB or more, so it cannot be checked. Save it with "
                "onnx.save(model, path, save_as_external_data=True), and pass the path."
            )


def reference_outputs(model: Any, shapes: Any, inputs: dict[str, np.ndarray]) -> tuple[str, list[np.ndarray]]:
    """The reference's name and outputs. `inputs` are in the model's order."""
    form = form_of(model)
    if form == "onnx":
        return LIBRARIES[form], _onnxruntime(model, inputs)
    try:
        return LIBRARIES[form], _pytorch(model, inputs) if form == "torch" else _tvm(model, shapes, inputs)
    except CONVERSION_ERRORS as error:
        raise _cannot_run(form, error) from None


def _cannot_run(form: str, error: Exception) -> Failed:
    return Failed(
        f"cannot check, since {LIBRARIES[form]} does not run the source model on these inputs: {cause(error)}"
    )


def _onnxruntime(model: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as states

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Without this, int8 matmuls saturate to 16 bits on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else model.SerializeToString()
    errors = tuple(kind for kind in vars(states).values() if isinstance(kind, type) and issubclass(kind, Exception))
    try:
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, inputs)
    except errors as error:
        raise _cannot_run("onnx", error) from None


def _pytorch(model: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    import torch
    from torch.utils import _pytree as pytree

    from tcsched._compiler.frontend.torch.cuda_operators import without_cuda_operators
    from tcsched._compiler.frontend.torch.program import read_program

    program = read_program(Path(model)) if isinstance(model, str | os.PathLike) else model
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    arrays = iter(inputs.values())
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    leaves = [
        spec.value if hasattr(spec, "value") else torch.tensor(next(arrays), device=examples[spec.name].device)
        for spec in specs
    ]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    with torch.no_grad():
        results = pytree.tree_leaves(without_cuda_operators(program).module()(*args, **kwargs))
    tensors = (result.cpu() for result in results if isinstance(result, torch.Tensor))
    return [(result.float() if result.dtype == torch.bfloat16 else result).numpy() for result in tensors]


def _tvm(model: tvm.IRModule, shapes: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    executable = tvm.compile(run_stages(load_model(model, shapes), "dataflow", "precision"), "llvm")
    return execute(executable, tvm.cpu(), list(inputs.values()))


def execute(library: RuntimeModule, device: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """`main` in a plain virtual machine, on any of TVM's devices."""
    machine = tvm.relax.VirtualMachine(library, device)
    results = flattened(machine["main"](*(tvm.runtime.tensor(array, device) for array in arrays)))
    return [np.array(result) if isinstance(result, int | float) else result.numpy() for result in results]
