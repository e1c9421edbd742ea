"""The steps of an attention as a kernel takes them: one scale, perhaps a soft cap, and then masks."""

import math
from dataclasses import dataclass, replace

from tcsched._base.errors import Refused
from tcsched._compiler.graph.attention import AttentionCall, Step
from tcsched._compiler.graph.exprs import dims_of, dtype_of, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.attention import NOT_A_STEP
from tcsched._tvm.aliases import Dim, Expr

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True, eq=False)
class Mask:
    """A real tensor that is added to the scores, or a boolean one by which some are replaced with `fill`."""

    tensor: Expr
    scores_shape: list[Dim]  # to which it broadcasts
    factor: float = 1.0  # by which the scores are scaled after it
    fill: float | None = None
    attends_where: bool = True
    is_added: bool = False  # whether the model adds `fill` to those scores, and so keeps a NaN among them


def scale_cap_and_masks(graph: Graph, attention: AttentionCall) -> tuple[float, float, list[Mask]]:
    """A soft cap of 0 is none. Raises Refused for any other step."""
    scale, masks, types = 1.0, list[Mask](), attention.scores()
    inside_tanh: float | None = None
    for step, before, scores in zip(attention.steps[1:], types, types[1:], strict=False):
        if step.operator in ("astype", "reshape", "softmax"):
            continue
        is_whole = same_shape(shape_of(before), shape_of(scores))
        factor = _factor(graph, step)
        if is_whole and (mask := _mask(graph, step, scores)):
            masks.append(mask)
        elif is_whole and factor and (factor > 0 or not masks):
            scale, masks = scale * factor, [replace(each, factor=each.factor * factor) for each in masks]
        elif step.operator == "tanh" and inside_tanh is None and not masks:
            inside_tanh, scale = scale, 1.0
        else:
            raise Refused(NOT_A_STEP.format(step.operator))
    # tanh is odd, so a factor of either sign after it is a cap.
    return (scale, 0.0, masks) if inside_tanh is None else (inside_tanh * scale, abs(scale), masks)


def greatest_score(graph: Graph, attention: AttentionCall) -> float:
    """A bound on a score's magnitude as the softmax meets it, masks aside, for steps that a kernel takes.

    A score that the model itself keeps in float16 is within that dtype's range, unless the model overflows.
    """
    bound, is_masked = dims_of(attention.query)[-1] * _FLOAT16_MAX**2, False
    for step, scores in zip(attention.steps, attention.scores(), strict=True):
        if step.operator == "softmax":
            break
        is_masked = is_masked or _mask(graph, step, scores) is not None
        bound = 1.0 if step.operator == "tanh" else bound * abs(_factor(graph, step) or 1)
        if dtype_of(scores) == "float16" and not is_masked:
            bound = min(bound, _FLOAT16_MAX)
    return bound


def _mask(graph: Graph, step: Step, scores: Expr) -> Mask | None:
    if step.operator not in ("where", "add", "subtract") or None in map(shape_of, (scores, *step.operands)):
        return None
    mask = Mask(step.operands[0], dims_of(scores))
    if step.operator == "where":
        fill = graph.scalar(step.operands[1])
        hides = fill is not None and fill < math.inf
        return replace(mask, fill=fill, attends_where=step.position == 1) if hides else None
    if step.operator == "subtract":
        return None if step.position else replace(mask, factor=-1.0)
    return mask


def _factor(graph: Graph, step: Step) -> float | None:
    is_scale = step.operator == "multiply" or (step.operator == "divide" and not step.position)
    number = graph.scalar(step.operands[0]) if is_scale else None
    if not number or not math.isfinite(number):
        return None
    return number if step.operator == "multiply" else 1 / number
