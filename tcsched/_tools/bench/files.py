"""Writing results as JSON, CSV, Markdown or HTML, by the file's suffix."""

import csv
import dataclasses
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.files import write_text
from tcsched._base.text import printable
from tcsched._kernels.configs.complete import describe
from tcsched._tools.bench.compare import WHOLE_MODEL, Change
from tcsched._tools.bench.page import as_html
from tcsched._tools.bench.results import FORMAT, AnyResults, LaunchRow, ModelResults
from tcsched._tools.bench.tables import TEXT_COLUMNS, Table, changes_table, results_table, summary, title

_FORMULA_STARTS = ("=", "+", "-", "@")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#]")


def document(results: AnyResults, changes: Sequence[Change]) -> dict[str, Any]:
    comparison = {"comparison": list(map(dataclasses.asdict, changes))} if changes else {}
    return {**results.to_json(), **comparison}


def as_json(results: AnyResults, changes: Sequence[Change]) -> str:
    return json.dumps(document(results, changes), indent=2, allow_nan=False) + "\n"


def as_csv(results: AnyResults, changes: Sequence[Change]) -> str:
    """Every field as a plain number. Each line says whether its times are estimates."""
    shared = {"format": FORMAT, "gpu": results.gpu, "device": results.device, "timing": results.timing}
    compared = {c.workload: {"old_seconds": c.old_seconds, "verdict": c.verdict} for c in changes}
    if isinstance(results, ModelResults):
        records = [{**record, **shared} for record in _model_records(results, compared.get(WHOLE_MODEL, {}))]
    else:
        records = [
            {**dataclasses.asdict(row), "config": describe(row.config), **shared, **compared.get(row.workload, {})}
            for row in results.ops
        ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([list(records[0]), *(map(_csv_cell, record.values()) for record in records)])
    return text.getvalue()


def _model_records(results: ModelResults, compared: dict[str, Any]) -> list[dict[str, Any]]:
    """The whole model, and then each launch, all with the same columns."""
    whole = {**dataclasses.asdict(results.model), **results.model.memory, **compared}
    whole = {key: value for key, value in whole.items() if not isinstance(value, list | dict)}
    empty = dict.fromkeys([*(field.name for field in dataclasses.fields(LaunchRow)), *whole])
    launches = (
        {**dataclasses.asdict(row), "layers": ", ".join(row.layers), "config": row.config and describe(row.config)}
        for row in results.ops
    )
    return [{**empty, **record} for record in ({"workload": WHOLE_MODEL, **whole}, *launches)]


def _csv_cell(value: object) -> object:
    """Text stays text, in a spreadsheet and in a terminal."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(_FORMULA_STARTS) + printable(value)


def as_markdown(results: AnyResults, changes: Sequence[Change]) -> str:
    parts = [f"# {_plain(title(results))}", *map(_plain, summary(results)), _markdown_table(results_table(results))]
    if changes:
        parts += ["## Against the earlier results", _markdown_table(changes_table(results, changes))]
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> str:
    rule = ["---" if column in TEXT_COLUMNS else "---:" for column in table.columns]
    lines = [table.columns, rule, *(list(map(_plain, row)) for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", printable(" ".join(text.split())))


_WRITERS: dict[str, Callable[[AnyResults, Sequence[Change]], str]] = {
    ".json": as_json,
    ".csv": as_csv,
    ".md": as_markdown,
    ".html": as_html,
}


def require_writable(path: Path) -> None:
    """Asked before the benchmark runs, so that its work is not lost at the end."""
    if path.suffix.lower() not in _WRITERS:
        raise Refused(f"cannot tell what to write to {path}: its name must end in {', '.join(_WRITERS)}.")
    if not path.parent.is_dir():
        raise Refused(f"cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise Refused(f"cannot write {path}: it is not a plain file.")
    # The file is replaced by a rename, which needs the folder to be writable too.
    if not all(os.access(one, os.W_OK) for one in (path, path.resolve().parent) if one.exists()):
        raise Refused(f"cannot write {path}: permission denied.")


def write(path: Path, results: AnyResults, changes: Sequence[Change]) -> None:
    write_text(path, _WRITERS[path.suffix.lower()](results, changes))
