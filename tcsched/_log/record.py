"""One line of a tuning log."""

import json
import math
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

from tcsched._errors import Refused

LOG_FORMAT = 1

MEASURED, ESTIMATED = "measured", "estimated"

OK = "ok"
WRONG = "wrong"  # it gave wrong values
SPILL = "spill"  # it spills registers, or ptxas warned that it will be slow
FAULT = "fault"  # the device stopped it
BUILD = "build"  # it did not compile
CRASH = "crash"  # the worker died while it ran
TIMEOUT = "timeout"
# These are the kernel's own doing. The other failures may have been the machine's.
DEFECTS = frozenset({WRONG, SPILL, FAULT})


class NewerFormat(Refused):
    """A record that only a later tcsched can read."""


class BadRecord(Refused):
    """A line that is no record."""


class Record(NamedTuple):
    """A tuple, since a log holds many and must open fast."""

    workload: str
    gpu: str
    arch: str
    config: dict[str, Any]
    template_version: int
    cubin_sha256: str | None
    origin: str
    status: str
    seconds: float | None  # None for a failure
    spread: float | None = None  # of the timing's samples, as a share of their median
    samples: int = 0
    detail: str | None = None  # what went wrong
    date: str | None = None
    versions: dict[str, str] | None = None
    line: int = 0  # where it was read; this is not written

    @property
    def trust(self) -> tuple[int, int, str, int]:
        """Of one config's records, the newest template's counts, then the longest timing, then the latest."""
        return self.template_version, self.samples, self.date or "", self.line

    def to_json(self) -> dict[str, Any]:
        optional = self._field_defaults
        fields = {key: value for key, value in self._asdict().items() if key not in optional or value != optional[key]}
        fields.pop("line", None)
        return {"format": LOG_FORMAT, **fields}

    def to_line(self) -> str:
        return json.dumps(self.to_json(), separators=(",", ":"), allow_nan=False)


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def config_key(config: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """A config as something to hash, whatever the order of its keys."""
    return tuple(sorted(config.items()))


def fastest_first(records: Iterable[Record]) -> list[Record]:
    """The most trusted record of each config, among the passes of one workload on one GPU.

    So once a finalist has been timed again, a lucky first time no longer counts.
    """
    trusted = {config_key(record.config): record for record in sorted(records, key=lambda record: record.trust)}
    return sorted(trusted.values(), key=lambda record: record.seconds or 0.0)


def record_from_json(data: object, line: int = 0) -> Record:
    """Letter case, stray spaces and numbers written as text make no difference."""
    if not isinstance(data, dict):
        raise BadRecord("it is not a JSON object")
    if not _KNOWN_KEYS.issuperset(data):
        data = {key.strip().lower(): value for key, value in data.items()}
    if data.get("format") != LOG_FORMAT:
        _check_format(data)
    origin, status = _word(data, "origin"), _word(data, "status")
    if origin not in (MEASURED, ESTIMATED):
        raise BadRecord(f"its origin is {origin!r}, not {MEASURED} or {ESTIMATED}")
    get = data.get
    versions, spread, samples = get("versions"), get("spread"), get("samples")
    return Record(
        _text(data, "workload"),
        _word(data, "gpu"),
        _word(data, "arch"),
        _config(get("config")),
        _whole("template_version", get("template_version", 1)),
        _optional_text(get("cubin_sha256")),
        origin,
        status,
        _seconds(get("seconds")) if status == OK else None,
        None if spread is None else _real("spread", spread),
        0 if samples is None else _whole("samples", samples),
        _optional_text(get("detail")),
        _optional_text(get("date")),
        versions if isinstance(versions, dict) else None,
        line,
    )


_KNOWN_KEYS = frozenset({"format", *Record._fields})


def _check_format(data: dict[str, Any]) -> None:
    if "format" not in data:
        from_autotvm = "result" in data and "input" in data
        raise BadRecord("it is from AutoTVM, whose configs tcsched cannot use" if from_autotvm else "it has no format")
    version = _whole("format", data["format"])
    if version > LOG_FORMAT:
        raise NewerFormat(f"it has format {version}, and this tcsched reads format {LOG_FORMAT}. Upgrade tcsched.")
    if version < LOG_FORMAT:
        raise BadRecord(f"there is no format {version}")


def _text(data: dict[str, Any], key: str) -> str:
    value = data.get(key)
    if isinstance(value, str) and (value := value.strip()):
        return value
    raise BadRecord(f"its {key} is {data[key]!r:.40}, not a name" if key in data else f"it has no {key}")


def _word(data: dict[str, Any], key: str) -> str:
    return _text(data, key).lower()


def _optional_text(value: object) -> str | None:
    return None if value is None else str(value).strip()


def _real(key: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord(f"its {key} is {value!r:.40}, not a number")


def _whole(key: str, value: object) -> int:
    if type(value) is int:
        return value
    if not (number := _real(key, value)).is_integer():
        raise BadRecord(f"its {key} is {value!r:.40}, not a whole number")
    return int(number)


def _seconds(value: object) -> float:
    if (seconds := _real("seconds", value)) <= 0:
        raise BadRecord(f"its seconds is {seconds}, not above zero")
    return seconds


def _config(given: object) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise BadRecord("it has no config" if given is None else f"its config is {given!r:.40}, not an object")
    config = {key.strip().lower(): value for key, value in given.items()}
    template = _word(config, "template")
    for key, value in config.items():
        if type(value) is not int and key != "template":
            config[key] = _whole(key, value)
    config["template"] = template
    return config
