"""Files of workloads: one spec a line, or a table with a column for each key."""

import csv
import operator
import re
import warnings
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from tcsched._base.errors import Refused, TcschedWarning, unknown
from tcsched._base.text import read_text
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import OPERATORS, as_workload, from_keys

MAX_FILE_BYTES = 16 * 2**20

_KEYS = tuple(dict.fromkeys(key for each in OPERATORS.values() for key in each.readers))
_COLUMNS = ("op", "workload", "count", *_KEYS)
_COLUMN_ALIASES = {"operator": "op", "spec": "workload"}
# These are for people. Any other unknown column is refused, since it may be a misspelt key.
_LABEL_COLUMNS = ("name", "label", "layer", "model", "set", "note", "notes", "comment", "remarks", "description")
_DELIMITERS = ",;\t|"
_PADDING = _DELIMITERS + " \xa0\"'"

# A spreadsheet's error, such as #DIV/0!, is no comment: its row must not vanish.
_COMMENT_LINE = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+[,;\t|]\d)|//|```|[Ss][Ee][Pp]=.?$")
_TRAILING_COMMENT = re.compile(r"\s(#|//).*")
_SUMMARY_LABEL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|average|avg|mean):?",
    re.IGNORECASE,
)
_TOTAL_WORD = re.compile(rf"\b({_SUMMARY_LABEL.pattern})\b", re.IGNORECASE)
_STATISTIC = re.compile(r"(median|max(imum)?|min(imum)?|geomean):?", re.IGNORECASE)
_KEY_AND_VALUE = re.compile(rf"\b({'|'.join(_KEYS)})\s*=", re.IGNORECASE)
_OPERATOR_AND_COLON = re.compile(rf"({'|'.join(OPERATORS)})\s*:", re.IGNORECASE)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,'’_\s])\d{3}(\1\d{3})*")  # noqa: RUF001
_ZERO_FRACTION = re.compile(r"(\d+)[.,]0+")
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]{1,30})?[Ee]\+?[0-9]{1,2}")
_THOUSANDS_OR_FRACTION = re.compile(r"([1-9]\d{0,2})[.,]000")


@dataclass(frozen=True)
class _Header:
    delimiter: str
    columns: tuple[str, ...]


def read_workload_file(path: Path) -> list[tuple[Workload, int]]:
    """Each workload of the file with its count, in order."""
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    if "\0" in text:
        raise Refused(f"{path} is not text. Save a spreadsheet as CSV, and give a model as .onnx or .pt2.")
    found: list[tuple[Workload, int]] = []
    header = None
    rows: list[dict[str, str]] = []  # those read so far under `header`
    lines, end = text.split("\n"), 0
    while end < len(lines):
        number, bare = end + 1, lines[end].strip().strip(_PADDING)
        if _COMMENT_LINE.match(bare) or not (bare or (header and '"' in lines[end])):
            end += 1
            continue
        end += _lines_of_row(lines, end, header.delimiter) if header else 1
        line = " ".join(lines[number - 1 : end])
        if not (bare := line.strip().strip(_PADDING)):
            continue
        try:
            if new_header := _as_header(line):
                header, rows = new_header, []
            elif header and ("workload" in header.columns or not _OPERATOR_AND_COLON.match(bare)):
                row = _read_cells(header, line)
                if _is_summary(row, rows):
                    warnings.warn(f"{path}, line {number}: passed over a row of totals.", TcschedWarning, stacklevel=1)
                else:
                    rows.append(row)
                    found.append(_workload_of(row))
            elif found or not _is_title(bare):
                found.append((as_workload(_TRAILING_COMMENT.sub("", bare).strip(_PADDING)), 1))
        except (Refused, csv.Error) as error:
            raise Refused(f"{path}, line {number}: {error}") from None
    if not found:
        raise Refused(
            f"{path} holds no workload. Write one spec a line, such as dense:m=128,n=1000,k=512, "
            "or CSV under a header such as op,m,n,k."
        )
    return found


def _lines_of_row(lines: list[str], start: int, delimiter: str) -> int:
    """More than one if a quoted cell holds line breaks. A quote that is never properly closed ends with its line."""
    following = (lines[index] for index in range(start, len(lines)))
    reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        return 1
    return reader.line_num


def _is_summary(row: dict[str, str], above: list[dict[str, str]]) -> bool:
    """Whether a spreadsheet computed this row. It says so, or it stands out and holds the others' sums."""
    kind = row.get("op") or row.get("workload", "")
    if kind:
        return bool(_SUMMARY_LABEL.fullmatch(kind))
    labels = [row[column] for column in ("", *_LABEL_COLUMNS) if column in row]
    others_name_one = bool(above) and all("op" in each for each in above)
    if any(_SUMMARY_LABEL.fullmatch(each) or (others_name_one and _STATISTIC.fullmatch(each)) for each in labels):
        return True
    numbers = [column for column in row if column in _KEYS and row[column].isdecimal()]
    sums = (sum(int(cell) for each in above if (cell := each.get(column, "")).isdecimal()) for column in numbers)
    others_have_labels = all(each.keys() & _LABEL_COLUMNS for each in above)
    stands_out = others_name_one or any(map(_TOTAL_WORD.search, labels)) or (others_have_labels and not labels)
    return (
        len(above) > 1
        and stands_out
        and bool(numbers)
        and all(map(operator.eq, sums, (int(row[column]) for column in numbers)))
    )


def _is_title(line: str) -> bool:
    """Whether a line above the first workload is prose. What may be a mistyped workload is never passed over."""
    if sum(cell.strip(_PADDING).isdigit() for cell in re.split(f"[{_DELIMITERS}]", line)) >= 3:
        raise Refused("a row of numbers needs a header above it that names each column, such as op,m,n,k.")
    return not (_KEY_AND_VALUE.search(line) or _OPERATOR_AND_COLON.match(line))


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip().strip("'\"").strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.lower())
    return _COLUMN_ALIASES.get(name, name)


def _as_header(line: str) -> _Header | None:
    if "=" in line:
        return None
    candidates = (_Header(delimiter, tuple(map(_column_name, _cells(line, delimiter)))) for delimiter in _DELIMITERS)
    header = max(candidates, key=lambda candidate: len(set(candidate.columns) & set(_COLUMNS)))
    known = [column for column in header.columns if column in _COLUMNS]
    if len(known) < 2 and "workload" not in known:
        return None
    for column in header.columns:
        if column and column not in _COLUMNS + _LABEL_COLUMNS:
            raise Refused(unknown("column", column, _COLUMNS + _LABEL_COLUMNS))
        if known.count(column) > 1:
            raise Refused(f"the column {column!r} stands twice.")
    return header


def _read_cells(header: _Header, line: str) -> dict[str, str]:
    """Those that are not empty, by column."""
    if header.columns == ("workload",):
        return {"workload": line.strip(_PADDING)}
    cells = _cells(
        line if '"' in line or set(header.columns) & set(_LABEL_COLUMNS) else _TRAILING_COMMENT.sub("", line),
        header.delimiter,
    )
    if any(cells[len(header.columns) :]):
        raise Refused(
            f"it has {len(cells)} cells under {len(header.columns)} columns. "
            f"Put quotes around a value that holds {header.delimiter!r}."
        )
    return {column: cell for column, cell in zip(header.columns, cells, strict=False) if cell}


def _workload_of(row: dict[str, str]) -> tuple[Workload, int]:
    values = {column: _plain_number(column, cell) for column, cell in row.items() if column in _COLUMNS}
    count = values.pop("count", "1")
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", count):
        raise Refused(f"count needs a whole number from 1 to 999,999,999, not {count[:40]!r}.")
    if "workload" not in values:
        return from_keys(values.pop("op", "") or _implied_operator(values), values), int(count)
    spec = values.pop("workload")
    if values:
        raise Refused(f"it gives both a whole spec and {', '.join(values)}. Keep one or the other.")
    return as_workload(spec), int(count)


def _implied_operator(values: dict[str, str]) -> str:
    if values.keys() & {"ci", "co", "kernel"}:
        return "conv3d" if "d" in values else "conv2d"
    if "head_dim" in values:
        return "attention"
    return "batch_matmul" if "b" in values else "dense"


def _plain_number(column: str, cell: str) -> str:
    """Undo a spreadsheet's number format. All but a scale are whole, so only `1,000` can be read two ways."""
    if column == "scale":
        return cell.replace(",", ".")
    if both := _THOUSANDS_OR_FRACTION.fullmatch(cell):
        raise Refused(f"{column}={cell} may mean {both[1]} or {both[1]}000. Write it with no separator.")
    if _GROUPED_DIGITS.fullmatch(cell):
        return re.sub(r"\D", "", cell)
    if _SCIENTIFIC.fullmatch(cell):
        number = Decimal(cell.replace(",", "."))
        if int(number.as_tuple().exponent) > 0:
            raise Refused(f"{column}={cell} may be rounded, since it lacks the last digits. Write it out in full.")
        return str(int(number)) if number == int(number) else cell
    whole = _ZERO_FRACTION.fullmatch(cell)
    return whole[1] if whole else cell
