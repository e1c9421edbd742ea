"""Pairs of workload and config whose generated code is pinned, and the hashes that pin it."""

import hashlib
import json
import re
import struct
from pathlib import Path

HASHES = Path(__file__).with_name("golden.json")

_ELF_SECTION = struct.Struct("<IIQQQQIIQQ")
_DECLARED = re.compile(
    r"\b(?:u?int(?:\d+_t)?|ushort|uchar|float|half|bool|char|void|CUtensorMap|>)\**\s+(\w+)\s*[=;\[]"
)


def load():
    return json.loads(HASHES.read_text(encoding="utf-8"))


def save(cases):
    HASHES.write_text(json.dumps(cases, indent=1) + "\n", encoding="utf-8")


def machine_code_hash(cubin):
    """Of the `.text` sections alone, so that symbols and the compiler's notes do not count."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    count, names_index = struct.unpack_from("<HH", cubin, 0x3C)
    sections = [_ELF_SECTION.unpack_from(cubin, table + index * _ELF_SECTION.size) for index in range(count)]
    names = sections[names_index][4]
    code = [
        cubin[at : at + size] for name, _, _, _, at, size, *_ in sections if cubin.startswith(b".text.", names + name)
    ]
    assert code, "the cubin has no machine code"
    return _digest(b"".join(sorted(code)))


def source_hash(source):
    """Of the CUDA with its variables numbered in order of declaration. It stands in where NVRTC is another release."""
    numbers = {name: f"v{index}" for index, name in enumerate(dict.fromkeys(_DECLARED.findall(source)))}
    return _digest(re.sub(r"\w+", lambda word: numbers.get(word[0], word[0]), source).encode())


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]
