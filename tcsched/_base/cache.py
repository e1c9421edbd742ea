"""The cache of compiled code on disk. It only saves time: an entry that is damaged, or cannot be stored, is rebuilt."""

import contextlib
import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any

import platformdirs

from tcsched._base.errors import TcschedError
from tcsched._base.files import atomic_write


def cache_dir() -> Path:
    return Path(os.environ.get("TCSCHED_CACHE_DIR") or platformdirs.user_cache_dir("tcsched"))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def load(kind: str, key: str) -> Any | None:
    """The stored JSON value. zlib's checksum shows damage, and the key inside shows a misplaced file."""
    try:
        stored_key, value = json.loads(zlib.decompress(_path(kind, key).read_bytes()))
    except (OSError, zlib.error, ValueError, TypeError):
        return None
    return value if stored_key == key else None


def store(kind: str, key: str, value: Any) -> None:
    with contextlib.suppress(TcschedError), atomic_write(_path(kind, key), make_folder=True) as temporary:
        temporary.write_bytes(zlib.compress(json.dumps([key, value]).encode(), level=1))


def _path(kind: str, key: str) -> Path:
    return cache_dir() / kind / key
