"""A model's calls on a GPU: their order across streams, their copies, and their capture as CUDA graphs."""

import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tcsched._base.errors import Failed, Refused, TcschedError, TcschedWarning
from tcsched._cuda.driver import CudaError, checked, error_of
from tcsched._cuda.tensors.view import View, view_of_array
from tcsched._runtime.gpu import open_device
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.model.usage import launches_in_loops
from tcsched._runtime.serve.graphs import Graph, GraphCache
from tcsched._runtime.serve.library import Library, address_in_place
from tcsched._runtime.serve.session import Place
from tcsched._runtime.serve.shapes import Addresses, ShapeRecord
from tcsched._runtime.serve.state import State
from tcsched._runtime.serve.step_inputs import StepInputs
from tcsched._tvm.faults import abandon_gpu_tensors, abandon_gpu_tensors_at_exit, never_free

_DEFAULT_STREAM = 0
_REMEMBERED_SHAPES = 1024
_EARLIER, _NOW_OR_EARLIER = "in an earlier call, ", "in this call or an earlier one that did not wait, "

# Only `close` may free a model's memory, since only it checks that this can be done.
_UNCLOSED: set["GpuSession"] = set()
never_free(_UNCLOSED)


class GpuSession:
    """Calls share the model's buffers, so each waits for an event that ends the last."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        ordinal: int,
        cuda_graph: bool,
        checkpoint: Path | None = None,
        *,
        raises_errors: bool = True,
    ) -> None:
        """Without `raises_errors`, bad indices and the like are passed over, as made-up inputs may hold some."""
        self.gpu: int | None = ordinal
        self.device = open_device(ordinal)
        self._cuda = cuda = self.device.cuda
        self._context = int(self.device.context)
        self.graphs = GraphCache(cuda)
        with self.device.current():
            self.library = Library(
                path, manifest, ordinal, before_reallocation=self.graphs.clear, checkpoint=checkpoint
            )
            _UNCLOSED.add(self)
            abandon_gpu_tensors_at_exit()
            self.state = State(cuda, manifest, self.library)
            self.step_inputs = StepInputs(cuda, manifest, self.library)
            checked(cuda.cuStreamSynchronize(_DEFAULT_STREAM), "copying the weights to the GPU")
            self._stream = int(checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING), "loading"))
            self._done = checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING), "loading")
        self._manifest, self._captures = manifest, cuda_graph and not self.library.reads_on_host
        # By the inputs' shapes, the weights' addresses and the inputs that choose branches. If the host reads other
        # values, these foretell nothing.
        remembered = 0 if self.library.reads_on_host else _REMEMBERED_SHAPES
        self._record_of: Callable[..., ShapeRecord] = functools.lru_cache(remembered)(
            lambda pinned, *_: ShapeRecord(dict(pinned))
        )
        self._flags = self.library.flags if raises_errors and manifest.errors else None
        self._has_waited = True  # for the last call
        self._written = [at for at, each in enumerate(manifest.inputs) if each.name in manifest.written_inputs]
        self._switches = [
            at for at, each in enumerate(manifest.inputs) if each.name in (manifest.condition_inputs or ())
        ]

    def reset(self) -> None:
        self.state.reset()

    def call(
        self, inputs: Sequence[View], place: Place, stream: int | None, wait: bool, weights: tuple[int, ...] = ()
    ) -> None:
        if int(self._cuda.cuCtxGetCurrent()[1] or 0) != self._context:
            with self.device.current():
                self.call(inputs, place, stream, wait, weights)
            return
        try:
            self._call(inputs, place, stream, wait, weights)
        except (Failed, RuntimeError):
            if self.device.has_faulted():
                abandon_gpu_tensors()
            raise

    def _call(
        self, inputs: Sequence[View], place: Place, stream: int | None, wait: bool, weights: tuple[int, ...]
    ) -> None:
        cuda = self._cuda
        if stream is None:
            stream = self._stream
        elif checked(cuda.cuStreamIsCapturing(stream), "using the caller's stream"):
            raise Refused("the current stream is being captured, and a model cannot be part of another CUDA graph.")
        if self.library.reads_on_host:
            self.device.synchronize(stream)
            stream, wait = _DEFAULT_STREAM, True
        if self._flags and self._manifest.growth:  # the host counts a cache's rows, so it must know if the call fails
            wait = True
        if self._flags and self._flags.are_set():
            self._raise_flagged_error(_EARLIER)
        when, self._has_waited = "" if self._has_waited else _NOW_OR_EARLIER, wait
        checked(cuda.cuStreamWaitEvent(stream, self._done, 0), "waiting for the previous call")
        try:
            try:
                unstaged, switches = self._written, self._switches and self._switch_values(inputs, weights, stream)
                if self._manifest.state:
                    self.state.prepare(inputs, stream)
                    inputs, in_own_memory = self.step_inputs.prepared(inputs, stream)
                    unstaged = unstaged + in_own_memory
                # These are never copied for a graph's sake, so each set of their addresses has its own record.
                pinned = tuple([(at, address_in_place(inputs[at])) for at in unstaged])
                shapes = [view.layout.shape for view in inputs]
                record = self._record_of(pinned, weights, *shapes, *self.state.shapes, *switches)
                enqueue = self._repeat_call if record.has_run else self._first_call
                enqueue(record, inputs, weights, place, stream)
            finally:
                cuda.cuEventRecord(self._done, stream)
        except TcschedError:
            self._raise_flagged_error(when)  # which may be the cause, and must not be left to the next call
            raise
        if wait:
            checked(cuda.cuStreamSynchronize(stream), "running the model")
            if self._flags and self._flags.are_set():
                self._raise_flagged_error(when)
        self.state.advance()

    def _switch_values(self, inputs: Sequence[View], weights: tuple[int, ...], stream: int) -> list[bytes]:
        """Of the inputs that choose branches. The host must wait for those that are on the GPU."""
        given = [*inputs, *self.library.weights_at(weights)]
        views = [given[at] for at in self._switches]
        arrays = [np.empty(view.layout.nbytes, np.uint8) for view in views]
        self._copy(list(map(view_of_array, arrays)), views, stream)
        if any(view.layout.gpu is not None for view in views):
            checked(self._cuda.cuStreamSynchronize(stream), "running the model")
        return [array.tobytes() for array in arrays]

    def _raise_flagged_error(self, when: str) -> None:
        if self._flags:
            self._wait_for_last_call()
            self._has_waited = True
            if error := self._flags.take_error(when):
                raise error from None

    def _first_call(
        self, record: ShapeRecord, inputs: Sequence[View], weights: tuple[int, ...], place: Place, stream: int
    ) -> None:
        """It loads the kernels and allocates the buffers for its shapes, which a capture may not do."""
        results = self._run(record, inputs, weights, {}, stream)
        record.learn(inputs, results, self.library.memory.storages_of(results))
        outputs = place(record.results)
        self._deliver(record, outputs, results, stream)
        if not self._captures:
            return
        addresses = record.without_overlaps(record.addresses_of(inputs, outputs), inputs, outputs)
        record.recurring(addresses)
        record.loop_launches = launches_in_loops(self._manifest, [view.layout.shape for view in inputs])
        is_sure_to_recur = self._manifest.is_static and not self.graphs
        if is_sure_to_recur and self.graphs.admits((record, addresses), record.loop_launches):
            self._capture(record, addresses, inputs, weights)
            return
        for at, view in enumerate(inputs):
            if at not in record.large_inputs:  # so that a repeat call allocates nothing
                self.library.staging(at, view.layout)

    def _repeat_call(
        self, record: ShapeRecord, inputs: Sequence[View], weights: tuple[int, ...], place: Place, stream: int
    ) -> None:
        # Unless the launch needs their addresses, new outputs are allocated while the GPU works.
        outputs = place(record.results) if record.large_outputs else []
        addresses = record.addresses_of(inputs, outputs)
        if (graph := self.graphs.get((record, addresses))) is None:
            addresses = record.without_overlaps(addresses, inputs, outputs)
            graph = self._graph_for(record, addresses, inputs, weights)
        if graph:
            self._copy(graph.staging, [inputs[at] for at in graph.staged_inputs] + graph.unaligned_weights, stream)
            checked(self._cuda.cuGraphLaunch(graph.handle, stream), "running the model")
            if self._written:
                self._write_back(inputs, dict(zip(graph.staged_inputs, graph.staging, strict=False)), stream)
            results = graph.results
        else:
            results = self._run(record, inputs, weights, record.storages_in_place(addresses), stream)
        self._deliver(record, outputs or place(record.results), results, stream)

    def _graph_for(
        self, record: ShapeRecord, addresses: Addresses, inputs: Sequence[View], weights: tuple[int, ...]
    ) -> Graph | None:
        """One that holds the addresses that recur. If the cache has no room for that, one that holds none may serve."""
        for held in dict.fromkeys([record.recurring(addresses), (None,) * len(addresses)]):
            if graph := self.graphs.get((record, held)):
                return graph
            if self._captures and self.graphs.admits((record, held), record.loop_launches):
                return self._capture(record, held, inputs, weights)
        return None

    def _run(
        self,
        record: ShapeRecord,
        inputs: Sequence[View],
        weights: tuple[int, ...],
        storages: dict[int, int],
        stream: int,
    ) -> list[View]:
        """Launch by launch. Each argument is read in place if it can be, and else from a copy."""
        others, staged = [*self.state.views, *self.library.weights_at(weights)], {}
        arguments = [*map(self.library.borrowed, inputs), *(view.tensor for view in others)]
        for at, view in enumerate([*inputs, *others]):
            if arguments[at] is None:
                staged[at] = self._staged(at, view, stream)
                arguments[at] = staged[at].tensor
        results = self.library.run(arguments, stream, storages, record.decisions)
        self._write_back(inputs, staged, stream)
        return results

    def _write_back(self, inputs: Sequence[View], staged: dict[int, View], stream: int) -> None:
        places = [at for at in self._written if at in staged]
        self._copy([inputs[at] for at in places], [staged[at] for at in places], stream)

    def _capture(
        self, record: ShapeRecord, addresses: Addresses, inputs: Sequence[View], weights: tuple[int, ...]
    ) -> Graph | None:
        """It runs nothing."""
        library, stream, results = self.library, self._stream, list[View]()
        in_place, storages = record.inputs_in_place(addresses), record.storages_in_place(addresses)
        views = [*inputs, *self.state.views, *library.weights_at(weights)]
        arguments = [library.borrowed(view) if at in in_place else None for at, view in enumerate(inputs)]
        arguments += [view.tensor for view in views[len(inputs) :]]
        try:
            staging = {at: library.staging(at, view.layout) for at, view in enumerate(views) if arguments[at] is None}
            for at, view in staging.items():
                arguments[at] = view.tensor
            run = functools.partial(library.run, arguments, stream, storages, record.decisions)
            handle = self.device.capture(stream, lambda: results.extend(run()))
        except Failed as error:  # as when another thread waits for the whole device
            self._captures = False
            warnings.warn(f"the model captures no more CUDA graphs: {error}", TcschedWarning, stacklevel=1)
            return None
        staged_inputs = [at for at in staging if at < len(inputs)]
        unaligned_weights = [views[at] for at in staging if at >= len(inputs)]
        graph = Graph(handle, staged_inputs, unaligned_weights, list(staging.values()), results, record.loop_launches)
        self.graphs.add((record, addresses), graph)
        return graph

    def _deliver(self, record: ShapeRecord, outputs: Sequence[View], results: list[View], stream: int) -> None:
        """A result that is one of the caller's own inputs could be overwritten through `out` before it is copied."""
        for at in record.may_be_inputs:
            if results[at].address != outputs[at].address and any(map(results[at].overlaps, outputs)):
                saved = self._staged(len(self._manifest.inputs) + at, results[at], stream)
                results = [*results[:at], saved, *results[at + 1 :]]
        self._copy(outputs, results, stream)

    def _staged(self, index: int, view: View, stream: int) -> View:
        staged = self.library.staging(index, view.layout)
        self._copy([staged], [view], stream)
        return staged

    def _wait_for_last_call(self) -> None:
        checked(self._cuda.cuEventSynchronize(self._done), "running the model")

    def _copy(self, targets: Sequence[View], sources: Sequence[View], stream: int) -> None:
        cuda = self._cuda
        for target, source in zip(targets, sources, strict=True):
            nbytes, from_host, to_host = source.layout.nbytes, source.layout.gpu is None, target.layout.gpu is None
            if not nbytes or target.address == source.address:
                continue
            if from_host and to_host:
                ctypes.memmove(target.address, source.address, nbytes)
                continue
            if from_host:
                copy = cuda.cuMemcpyHtoDAsync
            else:
                copy = cuda.cuMemcpyDtoHAsync if to_host else cuda.cuMemcpyDtoDAsync
            if status := copy(target.address, source.address, nbytes, stream)[0]:
                raise error_of(status, "running the model")  # a copy to the host is where a kernel's fault shows

    def close(self) -> None:
        try:
            with self.device.current():
                self._wait_for_last_call()
            self.device.check_frees()
        except CudaError:
            if self.device.has_faulted():
                abandon_gpu_tensors()
            return
        _UNCLOSED.discard(self)
        error = self._flags and self._flags.take_error(_EARLIER)
        with self.device.current():
            self.graphs.clear()
            self._cuda.cuEventDestroy(self._done)
            self._cuda.cuStreamDestroy(self._stream)
            self.library.unload()
        if error:
            raise error
