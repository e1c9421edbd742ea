"""The inputs that a model changes, which are written in the caller's own tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tcsched._base.errors import Refused
from tcsched._cuda.tensors.layout import Memory, share_memory
from tcsched._cuda.tensors.view import View, read_view
from tcsched._runtime.model.manifest import Manifest


class _Span(NamedTuple):
    start: int
    end: int
    label: str
    memory: Memory
    is_written: bool


def strided_written_inputs(
    manifest: Manifest, inputs: Mapping[str, Any], views: Sequence[View], targets: Mapping[str, View]
) -> list[tuple[View, View]]:
    """Check the inputs that are written. Gives each that is strided, with the copy in `views` that the call writes."""
    spans, strided = [_span(f"out[{name!r}]", view, False) for name, view in targets.items()], []
    for wanted, view in zip(manifest.inputs, views, strict=True):
        label, given = f"the input {wanted.name!r}", inputs[wanted.name]
        is_written, is_tensor = wanted.name in manifest.written_inputs, hasattr(given, "__dlpack__")
        own = view if given is view.tensor or not is_tensor else read_view(label, given)
        if is_written and (reason := _why_unwritable(own) if is_tensor else f"it is a {type(given).__name__}"):
            raise Refused(f"the model writes into {label}, and {reason}. Pass a tensor that it can write.")
        if is_written and own.address != view.address:
            strided.append((own, view))
        spans.append(_span(label, own, is_written))
    _require_apart(spans)
    return strided


def _why_unwritable(view: View) -> str | None:
    if view.layout.read_only or view.framework.is_immutable:
        return "that is read-only"
    axes = zip(view.layout.strides, view.layout.shape, strict=True)
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for stride, extent in axes if extent > 1):
        if stride <= reach and view.layout.nbytes:
            return "its elements may overlap, as those of an expanded tensor do"
        reach += stride * (extent - 1)
    return None


def _span(label: str, view: View, is_written: bool) -> _Span:
    layout = view.layout
    steps = [
        (extent - 1) * stride * layout.itemsize for extent, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    start, last = (view.address + sum(side(step, 0) for step in steps) for side in (min, max))
    memory = view.address, layout.itemsize, layout.shape, layout.strides
    return _Span(start, last + layout.itemsize, label, memory, is_written)


def _require_apart(spans: Sequence[_Span]) -> None:
    """The model was traced with tensors that share nothing."""
    reaching: list[_Span] = []
    for span in sorted(spans):
        reaching = [each for each in reaching if each.end > span.start]
        for other in reaching:
            if (span.is_written or other.is_written) and share_memory(span.memory, other.memory):
                written, read = (span, other) if span.is_written else (other, span)
                raise Refused(
                    f"the model writes into {written.label}, which overlaps {read.label}. Pass a copy of one."
                )
        reaching.append(span)
