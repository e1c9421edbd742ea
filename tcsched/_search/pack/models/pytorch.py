"""A pack's model in this machine's PyTorch, with the same weights and inputs. These functions run in a worker."""

import contextlib
import functools
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Failed
from tcsched._runtime.gpu import open_device
from tcsched._search.pack.models import aten_graph
from tcsched._search.pack.models.records import GRAPH_FILE, STORED_FILE, Case, PackedModel
from tcsched._search.pack.models.timing import median_seconds

_CALLS_BEFORE_CAPTURE = 3  # they compile, choose cuDNN's algorithms and allocate
_MESSAGE_LENGTH = 500


def find_pytorch() -> tuple[str, bool] | None:
    """Its version, and whether it can use the GPU."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return str(torch.__version__), torch.cuda.is_available()


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """The worker would give only a traceback's last line, and PyTorch's messages end with general advice."""
    try:
        yield
    except RuntimeError as error:
        raise Failed(" ".join(str(error).split())[:_MESSAGE_LENGTH]) from None


@_reporting_errors()
def reference_outputs(unpacked: Path, model: PackedModel, case: Case, device: str) -> list[np.ndarray]:
    """In float32 throughout."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        module, inputs = module_and_inputs(unpacked, model, case, device, in_float32=True)
        return [output.cpu().numpy() for output in module(*inputs)]


@_reporting_errors()
def time_pytorch(unpacked: Path, model: PackedModel, case: Case, compiled: bool) -> tuple[float, float]:
    """The seconds of a call in the model's own dtypes, and of that call replayed as a CUDA graph."""
    import torch

    device = open_device()
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    with torch.no_grad(), torch.cuda.stream(torch.cuda.ExternalStream(device.stream)):
        call = prepared_call(unpacked, model, case, "cuda", compiled)
        seconds = median_seconds(device, call)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        return seconds, median_seconds(device, graph.replay)


def prepared_call(unpacked: Path, model: PackedModel, case: Case, device: str, compiled: bool) -> Callable[[], Any]:
    import torch

    module, inputs = module_and_inputs(unpacked, model, case, device, in_float32=False)
    if compiled:
        torch.compiler.reset()  # or it would give up after a few shapes, and run eagerly
        module = torch.compile(module, fullgraph=True, dynamic=False)
    call = functools.partial(module, *inputs)
    for _ in range(_CALLS_BEFORE_CAPTURE):
        call()
    return call


def module_and_inputs(
    unpacked: Path, model: PackedModel, case: Case, device: str, in_float32: bool
) -> tuple[Any, list[Any]]:
    import torch

    folder = unpacked / model.folder
    description = json.loads((folder / GRAPH_FILE).read_text(encoding="utf-8"))
    has_convolutions = any(call["function"].startswith("aten.conv") for call in description["calls"])

    def on_device(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).to(device)
        if in_float32:
            return tensor.float() if tensor.dtype == torch.float16 else tensor
        is_image = has_convolutions and tensor.ndim == 4  # cuDNN's tensor-core kernels want this layout
        return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor

    with np.load(folder / STORED_FILE) as stored:

        def tensor_of(kind: str, key: Any) -> Any:
            return on_device(model.weight(key) if kind == "weight" else stored[key])

        module = aten_graph.build(description, len(case.inputs), tensor_of, device, in_float32)
    return module, list(map(on_device, case.drawn()))
