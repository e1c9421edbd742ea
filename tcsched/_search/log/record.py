"""One line of a tuning log."""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import table_name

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
    def gpu_name(self) -> str:
        """What its GPU is called today."""
        return table_name(self.gpu)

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
    get = data.get
    if get("format") != LOG_FORMAT:
        _check_format(data)
    given = get("config")
    if not isinstance(given, dict):
        raise BadRecord("it has no config" if given is None else f"its config is {given!r:.40}, not an object")
    try:
        gpu, arch, origin, status, version = _labels(
            get("gpu"), get("arch"), get("origin"), get("status"), get("template_version", 1)
        )
        config = _config(*given, *given.values())
    except TypeError:  # from the caches, which hash their arguments
        raise BadRecord("it has a list or an object where a name or a number belongs") from None
    # Values that are already as they should be are the rule, and are spared a call.
    seconds = get("seconds") if status == OK else None
    if status == OK and not (type(seconds) is float and 0 < seconds < math.inf):
        seconds = _seconds(seconds)
    spread, samples, versions = get("spread"), get("samples") or 0, get("versions")
    cubin, detail, date = get("cubin_sha256"), get("detail"), get("date")
    fields = (
        _text("workload", get("workload")),
        gpu,
        arch,
        config,
        version,
        cubin if type(cubin) is str else None,
        origin,
        status,
        seconds,
        spread if spread is None or (type(spread) is float and 0 <= spread < math.inf) else _real("spread", spread),
        samples if type(samples) is int else _whole("samples", samples),
        detail if type(detail) is str else None,
        date if type(date) is str else None,
        _shared(versions) if type(versions) is dict else None,
        line,
    )
    return tuple.__new__(Record, fields)


def _shared(versions: dict[str, str]) -> dict[str, str]:
    """A run's records all name the same versions, so they share one copy."""
    if versions == (latest := _latest_versions[0]):
        return latest
    _latest_versions[0] = versions
    return versions


_latest_versions: list[dict[str, str]] = [{}]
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


# A log repeats a few labels and configs many times, so each is checked once. Records share the results.
@functools.lru_cache(maxsize=1024, typed=True)
def _labels(gpu: Any, arch: Any, origin: Any, status: Any, version: Any) -> tuple[str, str, str, str, int]:
    origin = _word("origin", origin)
    if origin not in (MEASURED, ESTIMATED):
        raise BadRecord(f"its origin is {origin!r}, not {MEASURED} or {ESTIMATED}")
    return _word("gpu", gpu), _word("arch", arch), origin, _word("status", status), _whole("template_version", version)


@functools.lru_cache(maxsize=16384, typed=True)
def _config(*keys_then_values: Any) -> dict[str, Any]:
    count = len(keys_then_values) // 2
    given = {key.strip().lower(): value for key, value in zip(keys_then_values, keys_then_values[count:], strict=False)}
    template = _word("template", given.pop("template", None))
    return {"template": template, **{key: _whole(key, value) for key, value in given.items()}}


def _text(key: str, value: object) -> str:
    if isinstance(value, str) and (text := value.strip()):
        return text
    raise BadRecord(f"it has no {key}" if value is None else f"its {key} is {value!r:.40}, not a name")


def _word(key: str, value: object) -> str:
    return _text(key, value).lower()


def _real(key: str, value: Any) -> float:
    try:
        if type(value) is not bool and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord(f"its {key} is {value!r:.40}, not a number")


def _seconds(value: object) -> float:
    if (seconds := _real("seconds", value)) <= 0:
        raise BadRecord(f"its seconds is {seconds}, not above zero")
    return seconds


def _whole(key: str, value: object) -> int:
    if type(value) is int:
        return value
    if not (number := _real(key, value)).is_integer():
        raise BadRecord(f"its {key} is {value!r:.40}, not a whole number")
    return int(number)
