"""The sizes of a manifest of format 2, which had three ways to write them."""

from typing import Any

from tcsched._base.sizes import Size, Stored, Symbolic, linear_size, parse, renamed, stored, symbol

_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%", "Min": "min", "Max": "max"}


def sizes_as_text(fields: dict[str, Any]) -> dict[str, Any]:
    def call(old: dict[str, Any]) -> dict[str, Any]:
        extents = {key: _text(tree) for key, tree in old["extents"].items()}
        return {**old, "extents": extents, "moved_bytes": _text(old["moved_bytes"]), "flops": _text(old["flops"])}

    def condition(text: str) -> str:
        return str(renamed(parse(text), lambda axis: axis.removeprefix("axis_")))

    def variant(function: str, old: dict[str, Any]) -> dict[str, Any]:
        """It was used up to a product of the extents."""
        up_to, extents = old.pop("up_to"), extents_by_function.get(function) or ["1"]
        return {**old, "when": "1" if up_to is None else f"{' * '.join(extents)} <= {up_to}"}

    extents_by_function = {each["function"]: list(each["extents"]) for each in fields["calls"]}
    return {
        **fields,
        "variants": {name: [variant(name, each) for each in own] for name, own in fields["variants"].items()},
        "calls": list(map(call, fields["calls"])),
        "storages": list(map(_text, fields["storages"])),
        "derived_axes": {axis: stored(linear_size(terms)) for axis, terms in fields["derived_axes"].items()},
        "not_negative": [stored(linear_size(terms)) for terms in fields["not_negative"]],
        "conditions": list(map(condition, fields["conditions"])),
    }


def _text(tree: Any) -> Stored:
    return stored(_size(tree))


def _size(tree: Any) -> Size:
    """Of a number, an axis's name, or a list of an operator and its operands."""
    if isinstance(tree, list):
        return Symbolic(_OPERATORS[tree[0]], tuple(map(_size, tree[1:])))
    return symbol(tree) if isinstance(tree, str) else tree
