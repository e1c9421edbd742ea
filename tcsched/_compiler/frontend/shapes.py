"""The shapes that a user gives a model's inputs, checked against those that the model declares."""

import operator
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tcsched._base.errors import Refused, unknown
from tcsched._workloads.records import MAX_EXTENT


@dataclass(frozen=True)
class Dynamic:
    """An axis whose extent is read at run time. Axes of one name have one extent; an empty name is no name."""

    name: str = ""
    low: int | None = None
    high: int | None = None
    may_be_empty: bool = False  # whether the model's format lets a user give it a range from 0

    @property
    def least(self) -> int:
        return 1 if self.low is None else self.low

    def __str__(self) -> str:
        bounds = f"{self.least}..{self.high}" if self.high else ""
        return ":".join(filter(None, (self.name, bounds))) or "?"


Axis = int | Dynamic
Shape = tuple[Axis, ...]

_DYNAMIC = re.compile(r"(?:(?P<name>[^\W\d]\w*)|\?)|(?:(?P<ranged>[^\W\d]\w*):)?(?P<low>\d+)\.\.(?P<high>\d+)")
_TIMES = r"[x×]|(?<=[\d\s])[X*](?=[\d\s])"  # any other X is part of an axis's name
_MOST_NAMES = 6
_AXIS_FORMS = "An axis is a number (128) or, to be read at run time, a name (seq) or a range (16..512, seq:16..512)."


def parse_shapes(options: Iterable[str]) -> dict[str, str]:
    """`NAME=1x128` options as a mapping. An input's name may itself hold `=`."""
    shapes: dict[str, str] = {}
    for option in options:
        name, equals, text = map(str.strip, option.rpartition("="))
        if not (name and equals):
            raise Refused(f"cannot read the shape {option!r}. It looks like input_ids=1x128.")
        if shapes.setdefault(name, text) != text:
            raise Refused(f"input {name!r} is given two shapes, {shapes[name]} and {text}.")
    return shapes


def resolve_shapes(
    declared: Mapping[str, Shape | None],
    given: Mapping[str, Any] | Sequence[str] | None,
    *,
    keep_dynamic: bool,
    least: int = 1,
) -> dict[str, Shape]:
    """Each input's shape, in which every dynamic axis has a name. None declares an input of unknown rank.

    What is given for a named axis holds wherever the model uses that name. An open axis for which nothing is given
    stays dynamic with `keep_dynamic`, and is refused without. `least` is the smallest size that may be given.
    """
    wanted = _read_all(given, declared, least)
    ranked = [name for name, shape in declared.items() if shape is not None or name in wanted]
    named = {name: _with_names(name, declared[name], wanted.get(name, ())) for name in ranked}
    chosen: dict[str, tuple[Axis, str]] = {}
    for name, shape in wanted.items():
        _choose_axes(name, named[name], shape, chosen)

    def is_open(shape: Shape) -> bool:
        return not keep_dynamic and any(isinstance(axis, Dynamic) and axis.name not in chosen for axis in shape)

    if missing := {name: named.get(name) for name in declared if name not in named or is_open(named[name])}:
        raise _needs_shapes({name: declared[name] for name in missing}, _examples(missing, chosen))

    resolved: dict[str, Shape] = {}
    for name, shape in named.items():
        resolved[name] = tuple(
            chosen[axis.name][0] if isinstance(axis, Dynamic) and axis.name in chosen else axis for axis in shape
        )
    return _with_shared_bounds(resolved)


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def _read_all(
    given: Mapping[str, Any] | Sequence[str] | None, declared: Mapping[str, Any], least: int
) -> dict[str, Shape]:
    if isinstance(given, list | tuple) and all(isinstance(option, str) for option in given):
        given = parse_shapes(given)
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise Refused(f"shapes maps each input's name to its shape, as in {{'input_ids': (1, 128)}}, not {given!r}.")
    for name in given:
        if name not in declared:
            raise Refused(unknown("model input", name, declared))
    return {name: _read_shape(name, shape, least) for name, shape in given.items()}


def _read_shape(name: str, shape: Any, least: int) -> Shape:
    if isinstance(shape, str):
        # Commas are needed where an axis's name holds an x.
        shape = re.split("," if "," in shape else _TIMES, shape.strip("()[] ").rstrip(",")) if shape.strip() else ()
    if isinstance(shape, range) or not isinstance(shape, Iterable):
        raise Refused(f"the shape of {name!r} must be a sequence of axes or text such as '1x128', not {shape!r}.")
    return tuple(_read_axis(name, axis, least) for axis in shape)


def _read_axis(name: str, given: Any, least: int) -> Axis:
    axis: Axis
    text = given.strip() if isinstance(given, str) else ""
    if given is None:
        return Dynamic()
    if isinstance(given, range) and given.step == 1:
        axis = Dynamic("", given.start, given.stop - 1)
    elif match := _DYNAMIC.fullmatch(text):
        if not match["low"]:
            return Dynamic(match["name"] or "")
        axis = Dynamic(match["ranged"] or "", int(match["low"]), int(match["high"]))
    else:
        try:
            axis = int(text) if isinstance(given, str) else operator.index(given)
        except (TypeError, ValueError):
            raise Refused(f"cannot read the axis {given!r} in the shape of {name!r}. {_AXIS_FORMS}") from None
    low, high = (axis, axis) if isinstance(axis, int) else (axis.low or 0, axis.high or 0)
    if not (0 <= low <= high <= MAX_EXTENT and high >= least):
        raise Refused(
            f"the axis {given!r} in the shape of {name!r} must lie from 1 to {MAX_EXTENT:,}, low end first. "
            + _AXIS_FORMS
        )
    return axis


def _with_names(name: str, declared: Shape | None, wanted: Shape) -> Shape:
    if declared is None:
        declared = (Dynamic(),) * len(wanted)
    return tuple(
        replace(axis, name=f"{name}_{index}") if isinstance(axis, Dynamic) and not axis.name else axis
        for index, axis in enumerate(declared)
    )


def _choose_axes(name: str, declared: Shape, wanted: Shape, chosen: dict[str, tuple[Axis, str]]) -> None:
    """Note in `chosen`, under the model's name for each open axis, what the user wants there and for which input."""
    if len(wanted) != len(declared):
        names_given = any(isinstance(axis, Dynamic) and axis.name for axis in wanted)
        raise Refused(
            f"input {name!r} has {len(declared)} axes ({shape_text(declared)}), but the shape given has {len(wanted)}."
            + (" If an axis's name holds an x, separate the axes with commas." if names_given else "")
        )
    for index, (own, axis) in enumerate(zip(declared, wanted, strict=True)):
        if isinstance(own, int):
            if axis != own:
                raise Refused(
                    f"the model fixes axis {index} of {name!r} at {own} ({shape_text(declared)}), so it cannot be "
                    f"{axis}. Export the model with that axis dynamic, or at that size."
                )
            continue
        axis = _within(own, axis, f"axis {index} of {name!r}")
        earlier, source = chosen.setdefault(own.name, (axis, name))
        if isinstance(earlier, Dynamic) and isinstance(axis, Dynamic):
            chosen[own.name] = (_merged(earlier, axis), source)
        elif earlier != axis:
            raise Refused(
                f"inputs {source!r} and {name!r} share the axis {own.name!r}, but it is given as {earlier} and {axis}."
            )


def _within(own: Dynamic, axis: Axis, where: str) -> Axis:
    if own.may_be_empty and isinstance(axis, Dynamic) and axis.low == 0:
        own = replace(own, low=0)
    if isinstance(axis, Dynamic):
        axis = Dynamic(axis.name or own.name, own.low if axis.low is None else axis.low, axis.high or own.high)
    low, high = (axis, axis) if isinstance(axis, int) else (axis.least, axis.high)
    if low < own.least or (high or MAX_EXTENT) > (own.high or MAX_EXTENT):
        raise Refused(f"the model takes {own.least} to {own.high or 'any size'} for {where}, not {axis}.")
    return axis


def _merged(first: Dynamic, second: Dynamic) -> Dynamic:
    if first.high and second.high and (first.low, first.high) != (second.low, second.high):
        raise Refused(f"one axis is given two ranges, {first} and {second}.")
    return Dynamic(first.name, second.low if first.low is None else first.low, first.high or second.high)


def _with_shared_bounds(shapes: dict[str, Shape]) -> dict[str, Shape]:
    by_name: dict[str, Dynamic] = {}
    for shape in shapes.values():
        for axis in shape:
            if isinstance(axis, Dynamic):
                by_name[axis.name] = _merged(by_name.get(axis.name, axis), axis)
    return {
        name: tuple(by_name[axis.name] if isinstance(axis, Dynamic) else axis for axis in shape)
        for name, shape in shapes.items()
    }


def _needs_shapes(missing: Mapping[str, Shape | None], examples: Sequence[str]) -> Refused:
    """Inputs of one shape are named together, since a decoder has dozens."""
    by_shape: dict[Shape | None, list[str]] = {}
    for name, shape in missing.items():
        by_shape.setdefault(shape, []).append(repr(name))
    clauses = []
    for shape, (first, *others) in by_shape.items():
        lacks = "declares no shape" if shape is None else f"has open axes [{', '.join(map(str, shape))}]"
        more = f" and {len(others) - _MOST_NAMES} more" * (len(others) > _MOST_NAMES)
        clauses.append(f"input {first} {lacks}" + f", like {', '.join(others[:_MOST_NAMES])}{more}" * bool(others))
    options = " ".join(f"--shape {shlex.quote(example)}" for example in examples)
    what = "its shape" if len(missing) == 1 else "their shapes"
    return Refused(f"{'; '.join(clauses)}. Give {what}, as in {options}. {_AXIS_FORMS}")


def _examples(missing: Mapping[str, Shape | None], chosen: Mapping[str, tuple[Axis, str]]) -> list[str]:
    """Options that together fix every open axis. An input whose axes the others fix needs none."""
    sizes = {name: axis for name, (axis, _) in chosen.items()}
    examples = []
    for name, shape in missing.items():
        dynamic = [axis for axis in shape or () if isinstance(axis, Dynamic)]
        if shape is None:
            examples.append(f"{name}=1x128")
        elif any(axis.name not in sizes for axis in dynamic):
            for position, axis in enumerate(dynamic):
                sizes.setdefault(axis.name, min(max(128 if position else 1, axis.low or 1), axis.high or MAX_EXTENT))
            texts = [str(sizes[axis.name] if isinstance(axis, Dynamic) else axis) for axis in shape]
            examples.append(f"{name}={(',' if any('x' in text for text in texts) else 'x').join(texts)}")
    return examples
