"""A library's checksum. Loading a damaged library could crash the process, and damaged weights would go unnoticed.

It is a CRC-32 of all that the loader maps: host code, device code, weights and the manifest, which holds it.
`strip` changes none of that. Of a .tar, it covers the whole file.
"""

import mmap
import re
import struct
import zlib
from pathlib import Path

from tcsched._base.errors import Refused
from tcsched._base.file_kinds import ELF_MAGIC

UNSET = "--------"  # as plain `tvm.compile` leaves it

# Of a 64-bit ELF header: where the tables of segments and of sections start, and then each one's entry size and count.
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<I4xQ16xQ")  # its kind, offset and size in the file
_LOADED = 1
_BEFORE_SECTION_FIELDS = 40  # the header's bytes that do not depend on the table of sections, which `strip` moves
_CHUNK_BYTES = 2**24  # read at a time, and then unmapped, so that the process never holds the whole file
_FIELD = re.compile(rb'"checksum": "(.{8})"\}\n')


def write_checksum(path: Path, manifest_start: bytes) -> None:
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not (field := _FIELD.search(content, last_offset_of(manifest_start, content))):
                return
            start, checksum = field.start(1), _checksum(content, *field.span(1))
        file.seek(start)
        file.write(checksum)


def last_offset_of(marker: bytes, content: mmap.mmap) -> int:
    """As `content.rfind(marker)`."""
    for start in reversed(range(0, len(content), _CHUNK_BYTES)):
        if (found := content.rfind(marker, start, start + _CHUNK_BYTES + len(marker))) >= 0:
            return found
        content.madvise(mmap.MADV_DONTNEED)
    return -1


def require_whole(path: Path, content: mmap.mmap) -> None:
    if content[: len(ELF_MAGIC)] == ELF_MAGIC:
        _, start, _, _, entry_bytes, entries = _ELF_HEADER.unpack_from(content)
        # The table of sections is the last thing in a library.
        if (whole := start + entry_bytes * entries) > len(content):
            raise _damaged(path, f"it is cut short, at {len(content):,} of {whole:,} bytes")


def require_checksum(path: Path, content: mmap.mmap, line_start: int) -> None:
    line_end = content.find(b"\n", line_start) + 1
    field = _FIELD.search(content, line_start, line_end)
    if not field and content.find(b'"checksum": "', line_start, line_end) >= 0:
        raise _damaged(path, "its checksum cannot be read")
    if field and field[1] != UNSET.encode() and field[1] != _checksum(content, *field.span(1)):
        raise _damaged(path, "its checksum does not match")


def _damaged(path: Path, how: str) -> Refused:
    return Refused(f"{str(path)!r} is damaged: {how}. Copy or compile it again.")


def _checksum(content: mmap.mmap, own_start: int, own_end: int) -> bytes:
    crc = 0
    for whole_start, whole_end in _covered(content):
        whole_end = min(whole_end, len(content))
        for start, end in ((whole_start, min(whole_end, own_start)), (max(whole_start, own_end), whole_end)):
            for at in range(start, end, _CHUNK_BYTES):
                crc = zlib.crc32(memoryview(content)[at : min(at + _CHUNK_BYTES, end)], crc)
                content.madvise(mmap.MADV_DONTNEED)
    return b"%08x" % crc


def _covered(content: mmap.mmap) -> list[tuple[int, int]]:
    if content[: len(ELF_MAGIC)] != ELF_MAGIC:
        return [(0, len(content))]
    table, _, entry_bytes, entries, *_ = _ELF_HEADER.unpack_from(content)
    segments = (_SEGMENT.unpack_from(content, table + index * entry_bytes) for index in range(entries))
    loaded = [(max(start, _ELF_HEADER.size), start + size) for kind, start, size in segments if kind == _LOADED]
    return [(0, _BEFORE_SECTION_FIELDS), *loaded]
