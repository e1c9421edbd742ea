"""Launches that follow one another, and that may overlap."""

import weakref

from tcsched.emulator._arguments import Memory
from tcsched.emulator._library import core


class Stream:
    """Remembers what its launches read and wrote, so that a programmatic launch is checked against those before it.

    Each launch still runs to its end before `launch` returns. Use a stream from one thread at a time.
    """

    __module__ = "tcsched.emulator"

    def __init__(self) -> None:
        self._handle = core().tcemu_create_stream()
        self._memories: list[Memory] = []  # the core points into these
        weakref.finalize(self, core().tcemu_destroy_stream, self._handle).atexit = False

    def _enter(self, memory: Memory) -> int:
        """Returns the core's handle, for a launch on this memory."""
        self._memories.append(memory)
        return self._handle

    def _forget_earlier_launches(self) -> None:
        del self._memories[:-1]
