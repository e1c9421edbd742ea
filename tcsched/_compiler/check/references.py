"""The source model's own outputs, from the library that it belongs to."""

import contextlib
import copy
import importlib.util
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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


class Source(NamedTuple):
    """A model, as `tcsched.compile` was given it."""

    model: Any
    shapes: Any = None
    state: Any = None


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
    reference, (outputs,) = reference_calls(Source(model, shapes), [inputs])
    return reference, outputs


def reference_calls(
    source: Source,
    calls: Sequence[dict[str, np.ndarray]],
    first_state: Iterable[tuple[str, np.ndarray]] = (),
    written: Collection[str] = (),
) -> tuple[str, list[list[np.ndarray]]]:
    """For calls in a row. The inputs that are `written` follow each call's outputs."""
    form = form_of(source.model)
    if form == "onnx":
        session = OnnxSession(source, source.model)
        return LIBRARIES[form], [session.returned(values) for values in session.run(calls, dict(first_state))]
    with failing_as_reference(form):
        if form == "torch":
            return LIBRARIES[form], list(_pytorch(source.model, calls, written))
        library = compiled_for_cpu(load_model(source.model, source.shapes))
        return LIBRARIES[form], [execute(library, tvm.cpu(), list(inputs.values())) for inputs in calls]


@contextlib.contextmanager
def failing_as_reference(form: str, errors: tuple[type[Exception], ...] = CONVERSION_ERRORS) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise Failed(
            f"cannot check, since {LIBRARIES[form]} does not run the source model on these inputs: {cause(error)}"
        ) from None


class OnnxSession:
    """`model` is the source's, or a ModelProto that is made from it and has the same external data."""

    def __init__(self, source: Source, model: Any, *, optimizes: bool = True) -> None:
        import onnxruntime
        from onnxruntime.capi import onnxruntime_pybind11_state as states

        from tcsched._compiler.frontend.onnx.state import state_pairs

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if not optimizes:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Without this, int8 matmuls saturate to 16 bits on processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        # A QDQ model runs as it is written. With the option above, fusing one may fail where zero points are shared.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Without this, it rounds the activations of a matmul with 4-bit weights to int8.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "0")
        model = _at_full_accuracy(model)
        if isinstance(source.model, str | os.PathLike) and isinstance(model, bytes):
            folder = str(Path(source.model).absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        kinds = (kind for kind in vars(states).values() if isinstance(kind, type))
        self._errors = tuple(kind for kind in (RuntimeError, *kinds) if issubclass(kind, Exception))
        with failing_as_reference("onnx", self._errors):
            # Its fallback would report on standard output, and try the same provider again.
            providers = ["CPUExecutionProvider"]
            self._session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
        self._names = [each.name for each in self._session.get_outputs()]
        self._dtypes = {each.name: each.type for each in self._session.get_inputs()}
        self._pairs = state_pairs(source.state, self._dtypes, self._names)

    def run(self, calls: Sequence[dict[str, np.ndarray]], state: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
        """All of the graph's outputs, in each call."""
        # --cast may have narrowed a cache.
        state = {
            name: state[name].astype("float32") if self._dtypes[name] == "tensor(float)" else state[name]
            for name in self._pairs
        }
        for inputs in calls:
            with failing_as_reference("onnx", self._errors):
                values = dict(zip(self._names, self._session.run(None, inputs | state), strict=True))
            state = {name: values[output] for name, output in self._pairs.items()}
            yield values

    def returned(self, values: dict[str, Any], count: int | None = None) -> list[np.ndarray]:
        """The tensors of the first `count` outputs, but for those that are state."""
        given = (values[name] for name in self._names[:count] if name not in self._pairs.values())
        return [tensor for each in given for tensor in (each if isinstance(each, list) else [each])]


def _at_full_accuracy(model: Any) -> str | bytes:
    """The model for onnxruntime, with no `accuracy_level`. A file that has none is left for it to read."""
    import onnx

    is_file = isinstance(model, str | os.PathLike)
    proto = onnx.load(model, format="protobuf", load_external_data=False) if is_file else model

    def levels(proto: Any) -> list[Any]:
        nodes = (node for node in proto.graph.node if node.op_type == "MatMulNBits")
        return [each for node in nodes for each in node.attribute if each.name == "accuracy_level" and each.i]

    if not levels(proto):
        return os.fspath(model) if is_file else model.SerializeToString()
    proto = proto if is_file else copy.deepcopy(model)
    for level in levels(proto):
        level.i = 0
    return proto.SerializeToString()


def _pytorch(
    model: Any, calls: Sequence[dict[str, np.ndarray]], written: Collection[str]
) -> Iterator[list[np.ndarray]]:
    import torch
    from torch.utils import _pytree as pytree

    from tcsched._compiler.frontend.torch.cuda_operators import without_cuda_operators
    from tcsched._compiler.frontend.torch.program import read_program
    from tcsched._compiler.frontend.torch.state import with_own_buffers

    program = read_program(Path(model)) if isinstance(model, str | os.PathLike) else model
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    module = without_cuda_operators(with_own_buffers(program)).module()  # the caller's own buffers must not change
    for inputs in calls:
        arrays = iter(inputs.values())
        leaves = [
            spec.value if hasattr(spec, "value") else torch.tensor(next(arrays), device=examples[spec.name].device)
            for spec in specs
        ]
        args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        with torch.no_grad():
            results = pytree.tree_leaves(module(*args, **kwargs))
        results += [leaf for spec, leaf in zip(specs, leaves, strict=True) if spec.name in written]
        # An output may be a buffer, which the next call changes.
        tensors = (result.detach().cpu() for result in results if isinstance(result, torch.Tensor))
        yield [(result.float() if result.dtype == torch.bfloat16 else result).numpy().copy() for result in tensors]


def compiled_for_cpu(mod: tvm.IRModule) -> RuntimeModule:
    mod = run_stages(mod, "dataflow", "precision")
    with tvm.transform.PassContext(disabled_pass=["StaticPlanBlockMemory"]):  # its plan for an `If` may crash
        return tvm.compile(mod, "llvm")


def execute(library: RuntimeModule, device: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """`main` in a plain virtual machine, on any of TVM's devices."""
    machine = tvm.relax.VirtualMachine(library, device)
    results = flattened(machine["main"](*(tvm.runtime.tensor(array, device) for array in arrays)))
    return [np.array(result) if isinstance(result, int | float) else result.numpy() for result in results]
