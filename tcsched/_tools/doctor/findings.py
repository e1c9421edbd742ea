"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Any

# A note is a limit on what can be done here, such as having no GPU. A fault is something broken.
OK, NOTE, FAULT = "ok", "note", "fault"


@dataclass(frozen=True)
class Finding:
    name: str
    status: str
    detail: str
    remedy: str | None = None
    check: dict[str, Any] | None = None  # for one that ran code: what ran, how it ended, and how to run it again
