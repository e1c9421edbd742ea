"""The process that decodes PTX for the mock driver. `decoder.cpp` starts it, and is the other end of the pipe."""

import signal
import sys
from typing import BinaryIO

from tcsched._base.errors import Refused
from tcsched.emulator._ptx import decode, kernel_names

_LENGTH_BYTES = 8


def _receive(source: BinaryIO) -> str:
    return source.read(int.from_bytes(source.read(_LENGTH_BYTES), sys.byteorder)).decode(errors="replace")


def _answer(ptx: str, name: str) -> tuple[bytes, bytes]:
    try:
        if name not in kernel_names(ptx):
            return b"missing", f"the module has no kernel named {name}".encode()
        return b"decoded", decode(ptx, name).blob
    except Refused as error:
        return b"refused", str(error).encode()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
    while ptx := _receive(sys.stdin.buffer):
        for message in _answer(ptx, _receive(sys.stdin.buffer)):
            sys.stdout.buffer.write(len(message).to_bytes(_LENGTH_BYTES, sys.byteorder) + message)
        sys.stdout.buffer.flush()
