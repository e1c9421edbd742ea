"""A graph's results, in the layouts that PyTorch gives them, and sharing memory where PyTorch's do.

A library gives each result new, contiguous memory. So where results are views of one tensor, it computes that tensor.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from tcsched._base.errors import Refused
from tcsched._compiler.graph.layouts import inverse


class _Result(NamedTuple):
    source: int  # among what the library computes
    view: torch.Tensor | None  # an example of it, unless it is that tensor itself


class Results:
    def __init__(self, module: fx.GraphModule) -> None:
        returned = list(module.graph.find_nodes(op="output")[0].args[0])
        self.need_gradients = any(getattr(example_of(each), "requires_grad", False) for each in returned)
        bases = _bases(module.graph, returned)
        self._computed = list(dict.fromkeys(bases))
        self._results = [
            _Result(self._computed.index(base), None if example_of(base) is example_of(each) else example_of(each))
            for each, base in zip(returned, bases, strict=True)
        ]
        examples = [example_of(each) for each in self._computed]
        self._forms = [(each.device, axis_order(each)) if _is_tensor(each) else None for each in examples]
        # Dynamo passes each size that is symbolic as an argument.
        arguments = enumerate(map(example_of, module.graph.find_nodes(op="placeholder")))
        self._symbols = {each.node.expr: at for at, each in arguments if isinstance(each, torch.SymInt)}
        self._geometry = functools.lru_cache(256)(self._geometry_at)

    def computing(self, module: fx.GraphModule) -> fx.GraphModule:
        """The graph, returning what a library is to compute."""
        for source, view in self._results:
            if view is not None and not self._can_view(example_of(self._computed[source]), view):
                raise Refused("its results share memory in a way that is known only as it runs.")
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        graph.graph_copy(module.graph, copies)
        graph.output(fx.map_arg(tuple(self._computed), copies.__getitem__))
        return fx.GraphModule(module, graph)

    def as_eager(self, computed: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        """Later code may take a view of a result, or write through one."""
        bases = [_laid_out(each, *form) if form else each for each, form in zip(computed, self._forms, strict=True)]
        sizes = tuple(args[at] for at in self._symbols.values())
        return [
            bases[source] if view is None else bases[source].as_strided(*self._geometry(index, sizes))
            for index, (source, view) in enumerate(self._results)
        ]

    def _can_view(self, base: torch.Tensor, view: torch.Tensor) -> bool:
        numbers = (*view.shape, *view.stride(), view.storage_offset())
        symbols = {symbol for each in numbers if not isinstance(each, int) for symbol in each.node.expr.free_symbols}
        is_plain = view.dtype == base.dtype and not view.is_neg() and _hint(base.storage_offset()) == 0
        return is_plain and is_dense(base) and symbols <= self._symbols.keys()

    def _geometry_at(self, index: int, sizes: tuple[int, ...]) -> tuple[list[int], list[int], int]:
        view, values = self._results[index].view, dict(zip(self._symbols, sizes, strict=True))

        def value(number: Any) -> int:
            return number if isinstance(number, int) else int(number.node.expr.subs(values))

        assert view is not None
        return [*map(value, view.shape)], [*map(value, view.stride())], value(view.storage_offset())


def example_of(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def axis_order(tensor: torch.Tensor) -> list[int]:
    """From the outermost in memory. It is empty if that is their own order, or is not known."""
    strides = [_hint(each) for each in tensor.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis]) if all(strides) else []
    moved = [axis for axis in order if _hint(tensor.shape[axis]) != 1]
    return [] if moved == sorted(moved) else order


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order of the axes."""
    return all(excess == 0 for excess in _stride_excesses(tensor))


def _stride_excesses(tensor: torch.Tensor) -> list[int | None]:
    """By how much each stride exceeds the span of the axes inside it. Dynamo's guards keep that so at other sizes."""
    axes = [(_hint(stride), _hint(size)) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)]
    if any(None in axis for axis in axes):  # a size that depends on data
        return [0 if stride != 0 else None for stride, _ in axes]
    excesses, span = [], 1
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        excesses.append(stride - span)
        span += stride * (size - 1)
    return excesses


def _bases(graph: fx.Graph, returned: list[Any]) -> list[Any]:
    """For each result, itself; or if it shares memory with another or with itself, the node that makes that memory."""
    first: dict[StorageWeakRef, fx.Node] = {}
    for node in graph.nodes:
        first.setdefault(_memory_of(node), node)
    counts = collections.Counter(map(_memory_of, returned))

    def is_shared(node: Any) -> bool:
        if _memory_of(node) is None:
            return False
        overlaps = any(excess is None or excess < 0 for excess in _stride_excesses(example_of(node)))
        return overlaps or counts[_memory_of(node)] > 1

    return [first[_memory_of(each)] if is_shared(each) else each for each in returned]


def _laid_out(result: Any, device: torch.device, order: list[int]) -> torch.Tensor:
    tensor = torch.as_tensor(result, device=device)
    return tensor.permute(order).contiguous().permute(inverse(order)) if order else tensor


def _memory_of(node: Any) -> Any:
    return StorageWeakRef(example_of(node).untyped_storage()) if _is_tensor(example_of(node)) else None


def _is_tensor(example: Any) -> bool:
    """The tensors within `vmap` have no memory of their own."""
    return isinstance(example, torch.Tensor) and torch._C._has_storage(example) and example.layout == torch.strided


def _hint(number: Any) -> Any:
    return number.node.hint if isinstance(number, torch.SymInt) else number
