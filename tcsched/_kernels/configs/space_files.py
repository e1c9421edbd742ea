"""Reading the TOML files that hold each template's search space and defaults."""

import functools
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tcsched._base.errors import Refused, unknown
from tcsched._base.text import read_text
from tcsched._kernels.templates.base import Template
from tcsched._kernels.templates.registry import TEMPLATES, template_named

SPACE_FORMAT = 1
SHIPPED_SPACES = Path(__file__).parents[2] / "_shipped" / "schedules"
MAX_KNOB = 4096
MAX_COMBINATIONS = 2_000_000
_MAX_FILE_BYTES = 2**24
_MAX_NESTING, _MAX_DIGITS = 8, 100
_TOKEN = re.compile(
    r"""
    \#.*                                        # a comment
    | "{3} (?:\\[\s\S]|[^\\])*? (?:"{3,5}|\Z)   # strings of several lines
    | '{3} [\s\S]*? (?:'{3,5}|\Z)
    | " (?:\\.|[^"\\\n])* "?                    # strings of one line
    | ' [^'\n]* '?
    | \w+ | \S
    """,
    re.VERBOSE,
)
_DTYPES = ("float16", "int8")

SpacePaths: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None"


@dataclass(frozen=True, eq=False)
class Space:
    template: Template
    values: Mapping[str, Mapping[str, tuple[int, ...]]]  # by dtype, then by key
    defaults: Mapping[str, Mapping[str, int]]


def load_spaces(paths: SpacePaths = None) -> tuple[Space, ...]:
    """The spaces in these files, or else the shipped one of every template."""
    files: list[Any] = [] if paths is None else [paths]
    if isinstance(paths, Iterable) and not isinstance(paths, str | Mapping):
        files = list(paths)
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise Refused(f"a space is named by the path of its TOML file, not by {paths!r:.60}.")
    return tuple(map(_read_user_space, map(Path, files))) if files else tuple(map(shipped_space, TEMPLATES))


def spaces_to_search(paths: SpacePaths, template: str | None) -> tuple[Space, ...] | None:
    """What `--space` and `--template` ask for. None leaves it to the templates' priorities."""
    if template is None:
        return load_spaces(paths) if paths else None
    named = template_named(template)
    if spaces := tuple(space for space in load_spaces(paths) if space.template is named):
        return spaces
    raise Refused(f"no space that was given is of the {template} template. Leave out --space or --template.")


@functools.cache
def shipped_space(name: str) -> Space:
    return _space_from(_parsed(read_text(SHIPPED_SPACES / f"{name}.toml", max_bytes=_MAX_FILE_BYTES)), base=None)


def is_knob_value(value: object) -> bool:
    return type(value) is int and 1 <= value <= MAX_KNOB


def _read_user_space(path: Path) -> Space:
    text = read_text(path, max_bytes=_MAX_FILE_BYTES)
    try:
        document = _parsed(text)
        if "template" not in document:
            raise Refused('it names no template. Add a line such as template = "mma" before the first table.')
        return _space_from(document, base=shipped_space(template_named(document["template"]).name))
    except Refused as error:
        raise Refused(f"{path}: {error}") from None


def _parsed(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    _require_shallow(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"the space is not valid TOML: {error}.") from None


def _require_shallow(text: str) -> None:
    """The parser recurses into arrays and tables, takes quadratic time for a dotted key, and fails on a huge number."""
    brackets = dots = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        brackets += (token in ("[", "{")) - (token in ("]", "}"))
        dots = 0 if token in ("=", ",", "]") else dots + (token == ".")
        if (is_deep := brackets + dots > _MAX_NESTING) or (token[0].isdigit() and len(token) > _MAX_DIGITS):
            line = text.count("\n", 0, match.start()) + 1
            problem = f"is nested more than {_MAX_NESTING} deep" if is_deep else "has a number that is far too long"
            raise Refused(f"line {line} {problem}.")


def _space_from(document: Mapping[str, Any], base: Space | None) -> Space:
    """What the document leaves out is taken from `base`."""
    sections = ("format", "template", "space", "default")
    for section in document:
        if section not in sections:
            raise Refused(unknown("entry", section, sections))
    version = document.get("format", SPACE_FORMAT)
    if not is_knob_value(version):
        raise Refused(f"format = {version!r} must be a whole number, without quotes: format = {SPACE_FORMAT}.")
    if version > SPACE_FORMAT:
        raise Refused(f"it has format {version}, and this tcsched reads {SPACE_FORMAT}. Upgrade tcsched.")
    template = template_named(document["template"])
    values, defaults = {}, {}
    for dtype in _DTYPES:
        values[dtype] = {**(base.values[dtype] if base else {}), **_table(document, "space", dtype, template)}
        chosen = {key: listed[0] for key, listed in _table(document, "default", dtype, template).items()}
        defaults[dtype] = {**(base.defaults[dtype] if base else {}), **chosen}
        if (size := math.prod(map(len, values[dtype].values()))) > MAX_COMBINATIONS:
            raise Refused(f"the space has {size:,} combinations; the limit is {MAX_COMBINATIONS:,}.")
    return Space(template, values, defaults)


def _table(document: Mapping[str, Any], section: str, dtype: str, template: Template) -> dict[str, tuple[int, ...]]:
    """A section's keys, overridden by those of its table for `dtype`."""
    table = document.get(section, {})
    if not isinstance(table, dict) or not isinstance(table.get(dtype, {}), dict):
        raise Refused(f"[{section}] and [{section}.{dtype}] must be tables.")
    result = {}
    for key, given in {**{key: table[key] for key in table if key not in _DTYPES}, **table.get(dtype, {})}.items():
        if key not in template.keys:
            raise Refused(unknown(f"{template.name} key", key, template.keys))
        listed = given if isinstance(given, list) and section == "space" else [given]
        if not listed or not all(map(is_knob_value, listed)):
            raise Refused(f"{section}.{key} = {given!r} needs whole numbers from 1 to {MAX_KNOB}.")
        result[key] = tuple(sorted(set(listed)))
    return result
