"""Turns a launch's arguments into parameter bytes and a table of the memory that the kernel may touch."""

from collections.abc import Sequence

import numpy as np

from tcsched._base.errors import Refused
from tcsched.emulator._arrays import lazy_zeros
from tcsched.emulator._library import Allocation
from tcsched.emulator._ptx import Program

Argument = np.ndarray | np.generic | int | float | bytes

# A pointer argument gets a made-up address: aligned as cudaMalloc's are, whatever NumPy gave, and so far from the next
# array that no stray index reaches it.
_FIRST_ADDRESS, _SPACING = 1 << 56, 1 << 40
_SCAN_WORDS = 1 << 22


class Memory:
    """The arrays of one launch. Each is also found at its host address, for pointers inside bytes."""

    def __init__(self) -> None:
        self.table: list[Allocation] = []
        self._written: dict[tuple[int, int], np.ndarray] = {}
        self._addresses: dict[tuple[int, int, bool], int] = {}
        self._arrays: list[np.ndarray] = []  # so that no address is reused while this object lives

    def add(self, array: np.ndarray) -> int:
        """Returns the address to pass for the array."""
        if not array.flags.c_contiguous or array.dtype.hasobject:
            raise Refused("a kernel takes only C-contiguous arrays of numbers; use np.ascontiguousarray")
        host = array.ctypes.data
        key, writeable = (host, array.nbytes), array.flags.writeable
        identity = (*key, writeable)
        if identity in self._addresses:  # one allocation, so that its reads are checked against its writes
            return self._addresses[identity]
        if key not in self._written:
            self._written[key] = lazy_zeros(array.nbytes // 64 + 1, np.uint64)
        # A view keeps its offset into the array that it came from, and so its misalignment.
        offset = host - array.base.ctypes.data if isinstance(array.base, np.ndarray) else 0
        address = _FIRST_ADDRESS + len(self._arrays) * _SPACING + offset % 256
        self._arrays.append(array)
        self._addresses[identity] = address
        bits = self._written[key].ctypes.data
        self.table += [Allocation(at, array.nbytes, host, bits, not writeable) for at in (address, host)]
        return address

    def written(self, array: np.ndarray) -> np.ndarray:
        """The flat indices of the elements of which the kernel wrote every byte."""
        words = self._written[array.ctypes.data, array.nbytes]
        found = [np.zeros(0, np.int64)]
        for start in range(0, words.size, _SCAN_WORDS):
            touched = start + np.flatnonzero(words[start : start + _SCAN_WORDS])
            flags = np.unpackbits(words[touched].view(np.uint8), bitorder="little")
            whole = np.logical_and.reduce([flags[byte :: array.itemsize] for byte in range(array.itemsize)])
            per_word = 64 // array.itemsize
            found.append((touched[:, None] * per_word + np.arange(per_word)).reshape(-1)[whole])
        return np.concatenate(found)


def _encode(value: Argument, size: int, ptx_type: str, memory: Memory) -> bytes:
    is_float = ptx_type in ("f32", "f64")
    if isinstance(value, float | np.floating) and ptx_type[0] in "su":
        raise Refused(f"{value} is a float, and the parameter is an integer (.{ptx_type})")
    if isinstance(value, np.ndarray):
        return memory.add(value).to_bytes(8, "little")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, np.generic) and value.itemsize == size and (value.dtype.kind == "f" or not is_float):
        return value.tobytes()
    if isinstance(value, float | np.floating) or (is_float and isinstance(value, int | np.integer)):
        if size not in (2, 4, 8):
            raise Refused(f"a float cannot fill {size} bytes")
        return np.array(value, f"<f{size}").tobytes()
    if isinstance(value, int | np.integer):
        if not -(256**size) // 2 <= int(value) < 256**size:
            raise Refused(f"{value} does not fit in {size} bytes")
        return (int(value) % 256**size).to_bytes(size, "little")
    raise Refused(f"a {type(value).__name__} is not an array, a number or bytes")


def pack_params(program: Program, args: Sequence[Argument], memory: Memory) -> bytes:
    if len(args) != len(program.params):
        raise Refused(f"kernel {program.name} takes {len(program.params)} arguments, not {len(args)}")
    packed = bytearray(program.param_bytes)
    for index, (value, (offset, size)) in enumerate(zip(args, program.params, strict=True)):
        try:
            data = _encode(value, size, program.param_types[index], memory)
            if len(data) != size:
                raise Refused(f"it has {len(data)} bytes, and the parameter has {size}")
        except Refused as error:
            raise Refused(f"argument {index} of kernel {program.name}: {error}") from None
        packed[offset : offset + size] = data
    return bytes(packed)
