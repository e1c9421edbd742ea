"""One refusal for all the nodes that cannot be imported, each with its place in the user's model."""

import re
from collections import defaultdict

from torch import fx

from tcsched._base.errors import Refused

_FRAME = re.compile(r'File "(?P<file>[^"\n]*)", line (?P<line>\d+)[^\n]*(?:\n +(?P<code>[^\n]*))?')
_PYTORCHS_OWN = re.compile(r"[/\\]torch[/\\](nn|_\w+|export|fx|functional)\b")
_PLACES_SHOWN = 3
_LONGEST_TEXT = 200


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that ran the node; empty for the model itself."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def layer_name(node: fx.Node) -> str:
    return "/".join(filter(None, (module_of(node), node.name)))


def refusal(failures: list[tuple[fx.Node, str]]) -> Refused:
    grouped = defaultdict(list)
    for node, reason in failures:
        grouped[getattr(node.target, "__name__", "") if _is_python(node) else str(node.target), reason].append(node)
    lines = []
    for (op, reason), nodes in grouped.items():
        by_line = list({_source_line(node): node for node in reversed(nodes)}.values())
        shown = [node for node in nodes if node in by_line][:_PLACES_SHOWN]
        more = f"; and {len(nodes) - len(shown)} more" if len(nodes) > len(shown) else ""
        lines.append(f"{op!r} {'; '.join(map(_place, shown))}{more}: {reason}.")
    if len(lines) == 1:
        return Refused(f"cannot import the operator {lines[0]}")
    return Refused("\n  ".join([f"cannot import {len(lines)} operators:", *lines]))


def _is_python(node: fx.Node) -> bool:
    return not hasattr(node.target, "namespace")


def _place(node: fx.Node) -> str:
    module, line = module_of(node), _source_line(node)
    return f"(node {node.name!r})" + (f" in module {module!r}" if module else "") + (f" at {line}" if line else "")


def _source_line(node: fx.Node) -> str:
    """The innermost frame that is not PyTorch's own."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if not _PYTORCHS_OWN.search(frame["file"])] or frames
    if not frames:
        return ""
    file, line, code = ("".join(filter(str.isprintable, text or ""))[:_LONGEST_TEXT] for text in frames[-1].groups())
    return f"{file}:{line}" + (f", `{code.strip()}`" if code.strip() else "")
