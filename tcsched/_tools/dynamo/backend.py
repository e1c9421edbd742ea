"""The backend: it keeps the libraries of one of Dynamo's graphs, and runs in PyTorch what they cannot."""

import collections
import contextlib
import logging
import tempfile
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tcsched._base.errors import CheckFailed, Refused, TcschedError, unknown
from tcsched._compiler.compile import compile
from tcsched._compiler.frontend.load import cast_named
from tcsched._compiler.frontend.torch.program import import_program
from tcsched._compiler.transform.cast_keep import keep_patterns
from tcsched._cuda.driver import NoGpu, local_device, why_no_models
from tcsched._cuda.gpus import describe_local
from tcsched._cuda.tensors.view import View
from tcsched._runtime.serve.model import ordinal_of
from tcsched._runtime.serve.weights import ModelWithWeights
from tcsched._search.log.read import open_log
from tcsched._tools.dynamo.graph import DynamoGraph

logger = logging.getLogger("tcsched")

_EMULATED_GPU = "a100"
_MOST_LIBRARIES = 16  # of one graph


@dataclass(frozen=True)
class Options:
    log: Any = None
    cast: str | None = None
    keep: Any = None
    device: str | None = None
    freeze: bool = False
    cuda_graph: bool = True


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> "CompiledGraph":
    """Compiling waits for the first call, which has real sizes. `mode` chooses among Inductor's ways, and none here."""
    for name in options or ():
        if name not in Options.__annotations__:
            raise Refused(unknown("option", name, Options.__annotations__))
    given = Options(**options or {})
    for name in ("freeze", "cuda_graph"):
        if not isinstance(value := getattr(given, name), bool):
            raise Refused(f'the option "{name}" is True or False, not {value!r}.')
    keep_patterns(given.keep, cast_named(given.cast))
    ordinal_of("gpu" if given.device is None else given.device)
    if given.log is not None:
        open_log(given.log)
    return CompiledGraph(DynamoGraph(graph, example_inputs), given)


class _Library:
    """The graph, compiled for some of its sizes."""

    def __init__(self, graph: DynamoGraph, args: Sequence[Any], dynamic: bool, options: Options) -> None:
        device = options.device or f"gpu:{graph.gpu or 0}"
        gpu, ordinal = _gpu_of(device), ordinal_of(device)
        memory = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)
        self._graph, self._roles = graph, graph.roles(args, memory, options.freeze)
        self._frozen = [args[index] for index in self._roles.frozen]  # so that no other tensor takes their identities
        program, self._constants = graph.exported(args, self._roles, dynamic)
        mod = import_program(program, None, may_write_inputs=False)
        self._folder = tempfile.TemporaryDirectory(prefix="tcsched-")
        path = Path(self._folder.name, "model.so")
        compiled = compile(mod, gpu, path, log=options.log, cast=options.cast, keep=options.keep)
        self.model = ModelWithWeights(compiled.path, device, len(self._roles.weights), options.cuda_graph)
        share, reasons = compiled.report["tensor_core_share"], _fallback_reasons(compiled.report)
        logger.info(
            "compiled %s, with %.1f%% of its multiply-accumulates on tensor cores.",
            self.model,
            100 * share,
            extra={"report": compiled.report},
        )
        for reason in reasons:
            logger.info("not on tensor cores: %s", reason)

    def read(self, args: Sequence[Any]) -> list[View]:
        tensors = (args[index] for index in self._roles.inputs)
        return self.model.read([each.detach() if each.requires_grad else each for each in tensors])

    def run(self, inputs: list[View], args: Sequence[Any]) -> list[Any]:
        computed = self.model.run(inputs, tuple([args[index].data_ptr() for index in self._roles.weights]))
        for index, constant in self._constants.items():
            computed.insert(index, constant)
        results = self._graph.results.as_eager(computed, args)
        if self._graph.final_grad_mode is not None:
            torch.set_grad_enabled(self._graph.final_grad_mode)
        return results


class CompiledGraph:
    def __init__(self, graph: DynamoGraph, options: Options) -> None:
        self._graph, self._options, self._lock = graph, options, threading.Lock()
        self._libraries: collections.OrderedDict[Hashable, _Library] = collections.OrderedDict()
        self._tries_dynamic = graph.has_dynamic_axes
        self._declined = self._has_met_a_capture = False

    def __call__(self, *args: Any) -> Any:
        if not self._declined and not self._is_being_captured():
            every = (*args, *self._graph.held.values())
            try:
                with self._lock:
                    library, inputs = self._library_for(every)
                return library.run(inputs, every)
            except CheckFailed:  # the program's own error, and perhaps an earlier call's
                raise
            except (TcschedError, torch.OutOfMemoryError) as error:
                self._decline(str(error))
        return self._graph.module(*args)

    def _is_being_captured(self) -> bool:
        """The caller's CUDA graph would outlive our buffers. Compiling would end the capture, so this comes first."""
        if self._graph.gpu is None or not torch.cuda.is_current_stream_capturing():
            return False
        if not self._has_met_a_capture:
            logger.warning("tcsched leaves a graph to PyTorch while it is being captured into a CUDA graph.")
            self._has_met_a_capture = True
        return True

    def _decline(self, reason: str) -> None:
        """PyTorch may need the memory that the libraries hold."""
        with self._lock:
            if not self._declined:
                logger.warning("tcsched leaves a graph to PyTorch: %s", reason)
            self._declined = True
            while self._libraries:
                self._libraries.popitem()[1].model.close()

    def _library_for(self, args: Sequence[Any]) -> tuple[_Library, list[View]]:
        if self._tries_dynamic:
            try:
                library = self._cached(args, dynamic=True)
            except TcschedError as error:
                logger.info("each shape of this graph is compiled on its own: %s", error)
                self._tries_dynamic = False
            else:
                with contextlib.suppress(Refused):  # export may have narrowed a range further than Dynamo's guards do
                    return library, library.read(args)
        library = self._cached(args, dynamic=False)
        return library, library.read(args)

    def _cached(self, args: Sequence[Any], *, dynamic: bool) -> _Library:
        # Dynamo gives one graph the weights of every module of a class, and may skip its guards on their layouts.
        weights = map(args.__getitem__, self._graph.weights)
        identities = tuple(map(id if self._options.freeze else _layout_of, weights))
        key = identities, dynamic, self._graph.specialised_on(args, dynamic)
        if (library := self._libraries.pop(key, None)) is None:
            self._graph.require_inference(args)
            _open_vendor_libraries(self._graph)
            library = _Library(self._graph, args, dynamic, self._options)
            if len(self._libraries) == _MOST_LIBRARIES:
                self._libraries.popitem(last=False)
        self._libraries[key] = library
        return library


def _layout_of(weight: torch.Tensor) -> Hashable:
    return weight.dtype, weight.shape, weight.layout is torch.strided and weight.stride(), weight.get_device()


def _open_vendor_libraries(graph: DynamoGraph) -> None:
    """PyTorch cannot start cuBLAS or cuDNN during a capture, and the caller's warm-up calls reach only our kernels."""
    if graph.gpu is not None:
        ones = torch.ones(8, 8, 8, 8, dtype=torch.float16, device=torch.device("cuda", graph.gpu))
        torch.addmm(ones[0, 0, 0], ones[0, 0] @ ones[0, 0], ones[0, 0])
        if graph.may_use_cudnn:
            torch.conv2d(ones, ones)


def _gpu_of(device: str) -> Any:
    if (ordinal := ordinal_of(device)) is None:
        return _EMULATED_GPU
    try:
        found = local_device(ordinal)
    except NoGpu as error:
        raise NoGpu(f'{error} The emulator needs no GPU: pass options={{"device": "emulator"}}.') from None
    if reason := why_no_models(found.driver_version):
        raise Refused(reason)
    return describe_local(found)


def _fallback_reasons(report: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(op["reason"] for op in report["ops"] if not op["config"]))
