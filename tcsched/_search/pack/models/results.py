"""The file of a pack's results for its models. A row is appended whenever it gains a figure, and the last one holds."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from tcsched._search.log.append import append_lines
from tcsched._search.pack.models.records import Case, PackedModel

MODELS_FILE = "models.jsonl"
MODELS_FORMAT = 1
OK, WRONG, FAILED, UNCHECKED, UNTRIED = "ok", "wrong", "failed", "unchecked", "untried"


@dataclass
class Row:
    """One model at one set of shapes. Every time is measured, and is None where none was."""

    model: str
    inputs: str
    checksum: str
    device: str
    tensor_core_share: float
    tolerance: float
    status: str = UNTRIED
    detail: str | None = None  # why it has failed or is unchecked
    relative_error: float | None = None  # the largest of its outputs'
    seconds: float | None = None
    torch_version: str | None = None
    eager_seconds: float | None = None
    eager_graph_seconds: float | None = None
    torch_compile_seconds: float | None = None
    torch_compile_graph_seconds: float | None = None


class Results:
    def __init__(self, path: Path, device: str) -> None:
        self._path, self._device = path, device
        self._rows: dict[tuple[str, str, str], Row] = {}
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # a torn row is only run again
                fields = json.loads(line)
                if fields.pop("format") == MODELS_FORMAT and (row := Row(**fields)).device == device:
                    self._rows[row.model, row.checksum, row.inputs] = row

    def row_of(self, model: PackedModel, case: Case) -> Row:
        new = Row(model.name, case.label, model.checksum, self._device, model.tensor_core_share, model.tolerance)
        return self._rows.setdefault((model.name, model.checksum, case.label), new)

    def save(self, row: Row) -> None:
        append_lines(self._path, [json.dumps({"format": MODELS_FORMAT, **dataclasses.asdict(row)})])
