"""Reading text files as editors, shells and spreadsheets save them, and wording text for a terminal."""

import json
import os
import shlex
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from tcsched._base.errors import Refused

_CHUNK_BYTES = 2**24


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. The zeros that a power cut can leave at a file's start say nothing of it."""
    return json.detect_encoding(data[:4] if any(data[:4]) else b"")


def decode(data: bytes) -> str:
    """The text with LF line ends and no byte-order mark. A byte that cannot be decoded becomes U+FFFD."""
    text = data.decode(encoding_of(data), errors="replace")
    # Files that were joined with `cat` have marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, *, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            return decode(read_at_most(file, max_bytes))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None


def read_at_most(file: BinaryIO, max_bytes: int) -> bytes:
    """All of a file or a pipe. A device, which may never end, gets one chunk."""
    status = os.fstat(file.fileno())
    limit = min(max_bytes, _CHUNK_BYTES) if stat.S_ISCHR(status.st_mode) else max_bytes
    chunks: list[bytes] = []  # a plain file comes in one, which is not copied again
    size = 0
    while max(status.st_size, size) <= limit:
        if not (chunk := file.read(max(_CHUNK_BYTES, status.st_size - size))):
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    raise Refused(f"{file.name} is too large: the limit is {limit:,} bytes.")


def printable(text: str) -> str:
    """Control characters are escaped, so that a name from a model cannot command the terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def shell_command(words: Iterable[str]) -> str:
    """One line that a terminal can show. A word with control characters is written as `$'...'`."""

    def escaped(word: str) -> str:
        return "".join(
            chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in os.fsencode(word)
        )

    return " ".join(shlex.quote(word) if word.isprintable() else f"$'{escaped(word)}'" for word in words)


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.1f} µs"


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(share * 1000) / 10:g}%"


def number_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def counts_text(counts: Mapping[str, int]) -> str:
    """Such as `4 build, 1 spill`."""
    return ", ".join(f"{count} {what}" for what, count in counts.items()) or "-"


def memory_text(memory: Mapping[str, int | None]) -> str:
    """Such as `51.1 MB of weights, 4.0 kB of workspace`."""

    def amount(nbytes: int) -> str:
        scale, unit = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
        return f"{nbytes / scale:.1f} {unit}"

    return ", ".join(f"{amount(nbytes)} of {what}" for what, nbytes in memory.items() if nbytes is not None)
