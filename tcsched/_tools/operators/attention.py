"""From the tensors of a call, shaped as for PyTorch's SDPA, to the attention workload that reads them in place."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tcsched._base.dtypes import BITS
from tcsched._base.errors import IllegalWorkload, Refused
from tcsched._cuda.tensors.frameworks import Framework
from tcsched._cuda.tensors.layout import Layout, Shape
from tcsched._tools.operators.plan import Family, LegalCall, Options, out_dtype_of
from tcsched._tools.operators.shapes import NeedsCopy, Order, from_text_keys, stored_order
from tcsched._workloads.attention.operands import HEADS_FIRST, HEADS_LAST
from tcsched._workloads.attention.workload import ALIGNMENTS, LENGTHS, MASK_AXES, STARTS, VECTOR, Attention
from tcsched._workloads.legality import require_legal

_OPERANDS = {"query": "q", "key": "k", "value": "v"}


def _check_call(options: Options, layouts: Mapping[str, Layout], framework: Framework) -> LegalCall:
    query, key, value = (layouts[name] for name in _OPERANDS)
    batch, heads, kv_heads = _leading_axes(query, key, value)
    rank = max(len(layout.shape) for layout in (query, key, value))
    scores_shape = (*batch, heads, query.shape[-2], key.shape[-2])
    out_shape = (*scores_shape[:-1], value.shape[-1])[-rank:]
    if "mask" in layouts and _broadcast(layouts["mask"].shape, scores_shape[-rank:]) != scores_shape[-rank:]:
        raise Refused(f"mask has shape {list(layouts['mask'].shape)}, and the scores {list(scores_shape[-rank:])}.")
    _check_key_bounds(layouts, batch)
    extents = {"b": math.prod(batch), "heads": heads, "kv_heads": kv_heads, "seq_q": query.shape[-2]}
    workload = _plain_workload(options, layouts, {**extents, "seq_kv": key.shape[-2]})
    if "out" in layouts and (layouts["out"].dtype, layouts["out"].shape) != (workload.out, out_shape):
        raise Refused(f"out is {layouts['out']}, and must be {workload.out}{list(out_shape)} for {workload}.")
    names = tuple(name for name in layouts if name != "out")
    if 0 in (*out_shape, key.shape[-2]):
        zeros = {name: (*layouts[name].shape[:-2], 1, layouts[name].shape[-1]) for name in ("key", "value")}
        unused = dict.fromkeys(("mask", LENGTHS, STARTS))
        return LegalCall(workload, names, out_shape, tuple(range(rank)), {"query": query.shape, **zeros, **unused})

    workload = _with_storage(workload, layouts, batch)
    if "mask" in layouts:
        workload = replace(workload, mask_axes=_mask_axes(layouts["mask"], scores_shape))
    order = _out_order(
        rank, layouts.get("out"), follows_query=workload.layout[0] == HEADS_LAST and framework.can_permute
    )
    out_layout = HEADS_FIRST if order == tuple(range(rank)) else HEADS_LAST
    workload = replace(workload, layout=(*workload.layout[:3], out_layout))
    return LegalCall(workload, names, out_shape, order, spans=tuple(_span(layouts[name]) for name in names))


ATTENTION = Family((*_OPERANDS, "mask", LENGTHS, STARTS, "out"), 3, _check_call)


def _leading_axes(query: Layout, key: Layout, value: Layout) -> tuple[Shape, int, int]:
    """The batch's shape, the heads, and the heads of keys and values."""
    shapes = [layout.shape for layout in (query, key, value)]
    if min(map(len, shapes)) >= 2 and query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]:
        batch = _broadcast(*(shape[:-3] for shape in shapes))
        heads, *shared = (math.prod(shape[-3:-2]) for shape in shapes)
        kv_heads = math.lcm(*shared)
        heads = kv_heads if heads == 1 else heads
        is_grouped = kv_heads and not heads % kv_heads and set(shared) <= {1, kv_heads}
        if batch is not None and (is_grouped or heads == kv_heads == 0):
            return batch, heads, kv_heads
    raise Refused(
        "attention takes query[..., heads, L, E], key[..., kv_heads, S, E] and value[..., kv_heads, S, Ev], whose "
        f"leading axes broadcast and where kv_heads divides heads, not {', '.join(str(list(s)) for s in shapes)}."
    )


def _check_key_bounds(layouts: Mapping[str, Layout], batch: Shape) -> None:
    for name in (LENGTHS, STARTS):
        if (layout := layouts.get(name)) is None:
            continue
        if layout.dtype != "int32" or layout.shape not in (batch, batch or (1,)):
            raise Refused(f"{name} is {layout}, and must be int32{list(batch)}: one for each sequence of the batch.")
        stored_order(name, layout, [tuple(range(len(layout.shape)))], "contiguous")


def _broadcast(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _plain_workload(options: Options, layouts: Mapping[str, Layout], extents: Mapping[str, int]) -> Attention:
    """The legal workload, as if every tensor were contiguous. An extent of 0 stands as 1."""
    causal, scale, window, soft_cap = options.arguments
    if not (isinstance(causal, bool | np.bool_) or causal in (0, 1, *ALIGNMENTS)):
        raise Refused(f"causal={causal!r} must be False, True, 'top_left' or 'bottom_right'.")
    for name, number in (("scale", scale), ("soft_cap", soft_cap)):
        if not isinstance(number, numbers.Real | None):
            raise Refused(f"{name} is a number or None, not {type(number).__name__}.")
    if isinstance(window, bool) or not isinstance(window, numbers.Integral | None):
        raise Refused(f"window is a whole number of keys or None, not {type(window).__name__}.")
    dtypes = [layouts[name].dtype for name in _OPERANDS]
    if len(set(dtypes)) > 1 or dtypes[0] not in BITS:
        raise IllegalWorkload(f"attention: query, key and value must all be float16, not {', '.join(dtypes)}.")
    keys: dict[str, Any] = {key: extent or 1 for key, extent in extents.items()}
    keys["kv_heads"] = min(keys["kv_heads"], keys["heads"])
    keys.update(head_dim=layouts["key"].shape[-1], value_dim=layouts["value"].shape[-1], causal=causal, dtype=dtypes[0])
    optional = {
        "scale": None if scale is None else float(scale),
        "window": window,
        "soft_cap": None if soft_cap is None else float(soft_cap),
        "mask": layouts["mask"].dtype if "mask" in layouts else None,
        **{name: int(name in layouts) for name in (LENGTHS, STARTS)},
        "out": out_dtype_of(options, layouts),
    }
    workload = from_text_keys("attention", keys | {key: value for key, value in optional.items() if value is not None})
    require_legal(workload)
    if workload.out == "int8":
        raise IllegalWorkload("attention: the operator takes no scales, so it gives float16 or float32, not int8.")
    return workload


def _without_repeats(layout: Layout, rank: int) -> Layout:
    """With axes of 1 before it, and with 1 for an axis of stride 0, such as `expand` makes."""
    extra = rank - len(layout.shape)
    shape = tuple(extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True))
    return replace(layout, shape=(1,) * extra + shape, strides=(0,) * extra + layout.strides)


def _with_storage(workload: Attention, layouts: Mapping[str, Layout], batch: Shape) -> Attention:
    stored = {name: _without_repeats(layouts[name], len(batch) + 3) for name in _OPERANDS}
    if stored["key"].shape[-3] == stored["value"].shape[-3] == 1:
        workload = replace(workload, kv_heads=1)
    broadcast = [name for name, layout in stored.items() if workload.b > 1 and math.prod(layout.shape[:-3]) == 1][-2:]
    found = []
    for name, operand in zip(_OPERANDS, workload.operands, strict=True):
        shape = (*((1,) * len(batch) if name in broadcast else batch), operand.heads, *layouts[name].shape[-2:])
        if stored[name].shape != shape:
            raise _must_expand(name, layouts[name], shape)
        found.append(_layout_and_pitch(name, stored[name]))
    layout, pitch = zip(*found, strict=True)
    return replace(
        workload, layout=(*layout, HEADS_FIRST), pitch=pitch, broadcast=tuple(_OPERANDS[name] for name in broadcast)
    )


def _layout_and_pitch(name: str, layout: Layout) -> tuple[str, int]:
    *batch, heads, length, width = range(len(layout.shape))
    found = []
    for kind, (outer, inner) in ((HEADS_FIRST, (heads, length)), (HEADS_LAST, (length, heads))):
        columns = layout.shape[inner] * layout.shape[width]
        pitch = next((layout.strides[axis] for axis in (outer, *batch[::-1]) if layout.shape[axis] > 1), columns)
        has_rows = pitch >= columns and not pitch % VECTOR and _is_nested(layout, (*batch, outer), pitch)
        if has_rows and _is_nested(layout, (inner, width), 1):
            found.append((kind, 0 if pitch == columns else pitch))
    if not found:
        raise NeedsCopy(
            name,
            f"has strides {list(layout.strides)}, so it is not {HEADS_FIRST} or {HEADS_LAST} with its last two axes "
            "contiguous, at one pitch",
        )
    return min(found, key=lambda option: option[1])


def _is_nested(layout: Layout, axes: Order, step: int) -> bool:
    """Whether these axes, from the outermost, act as one whose stride is `step`."""
    shape, strides = (tuple(values[axis] for axis in axes) for values in (layout.shape, layout.strides))
    return replace(layout, shape=(*shape, step), strides=(*strides, 1)).is_stored_in(tuple(range(len(axes) + 1)))


def _mask_axes(mask: Layout, scores_shape: Shape) -> str:
    stored = _without_repeats(mask, len(scores_shape))
    if math.prod(stored.shape[:-3]) not in (1, math.prod(scores_shape[:-3])):
        raise _must_expand("mask", mask, (*scores_shape[:-3], *(1, 1, 1, *mask.shape)[-3:]))
    stored_order("mask", stored, [tuple(range(len(scores_shape)))], "contiguous")
    own, whole = ((math.prod(shape[:-3]), *shape[-3:]) for shape in (stored.shape, scores_shape))
    return "".join(axis for axis, mine, extent in zip(MASK_AXES, own, whole, strict=True) if mine == extent)


def _must_expand(name: str, layout: Layout, shape: Shape) -> NeedsCopy:
    why = (
        f"has shape {list(layout.shape)} and strides {list(layout.strides)}, and is read only as a whole {list(shape)}"
    )
    # A copy of a higher rank would give the result that rank.
    return NeedsCopy(name, why, shape[1:] if len(shape) == 3 > len(layout.shape) and shape[0] == 1 else shape)


def _out_order(rank: int, out: Layout | None, *, follows_query: bool) -> Order:
    """As in PyTorch, a new output lies as the query does, so that the next projection reads it with no copy."""
    plain = tuple(range(rank))
    heads_last = (*plain[:-3], *plain[-3:-1][::-1], plain[-1])
    if out is not None:
        return stored_order("out", out, [plain, heads_last], f"contiguous as {HEADS_FIRST} or as {HEADS_LAST}")
    return heads_last if follows_query else plain


def _span(layout: Layout) -> int:
    last = sum((extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
    return (last + 1) * layout.itemsize
