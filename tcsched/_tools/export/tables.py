"""One kernel as the C tables that `launch.c` reads."""

import bisect
import string
import struct
import textwrap
from collections.abc import Iterable

from tcsched._base.dtypes import BITS
from tcsched._base.errors import Refused
from tcsched._base.sizes import Size, as_c
from tcsched._cuda.fatbin import fatbin
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.launcher import TENSOR_MAP_DTYPES, TENSOR_MAP_SWIZZLES, capabilities_that_run
from tcsched._runtime.program import COUNTERS, SM_COUNT, Argument, Launch, Pointer, Scalar, TensorMap
from tcsched._workloads.records import MAX_EXTENT, TensorSpec, Workload

_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}


def tensors_of(kernel: Kernel) -> list[TensorSpec]:
    """A C function takes a workspace even if it needs none."""
    return [*kernel.workload.inputs, kernel.workload.output, kernel.workspace]


def braces(items: Iterable[object]) -> str:
    """An initialiser. C has no empty one."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


class Tables:
    """`text` has definitions that end in `static Kernel <name>`. Each method gives an initialiser, or a name."""

    def __init__(self, kernel: Kernel, name: str) -> None:
        self._kernel, self._name, workload = kernel, name, kernel.workload
        self._definitions: list[str] = []
        self._sizes: dict[Size, str] = {}
        fields = (
            f'"{workload}"',
            self._array("const uint64_t", _words(fatbin(kernel.ptx, kernel.cubin, kernel.arch))),
            hex(sum(1 << capability % 10 for capability in capabilities_that_run(kernel))),
            len(workload.dynamic),
            braces(workload.least_extents.values()),
            braces(_largest_extent(workload, key) for key in workload.dynamic),
            len(workload.inputs),
            self._array("const Tensor", map(self._tensor, tensors_of(kernel))),
            kernel.program.counters,
            len(kernel.program.launches),
            self._array("Launch", map(self._launch, kernel.program.alone().launches)),
            "NULL",
        )
        self.text = "\n".join([*self._definitions, f"static Kernel {name} = {braces(fields)};"])

    def _array(self, kind: str, items: Iterable[str]) -> str:
        lines = textwrap.indent(",\n".join(items), "    ")  # first, since the items may need definitions of their own
        name = f"{self._name}_table{len(self._definitions)}"
        self._definitions.append(f"static {kind} {name}[] = {{\n{lines}\n}};")
        return name

    def _size(self, size: Size) -> str:
        if size not in self._sizes:
            places = {SM_COUNT: "SM_COUNT"} | {key: str(at) for at, key in enumerate(self._kernel.workload.dynamic)}
            value = as_c(size, {key: f"(int64_t)extents[{place}]" for key, place in places.items()})
            self._sizes[size] = f"{self._name}_size{len(self._sizes)}"
            self._definitions.append(f"DEFINE_SIZE({self._sizes[size]}, {value})")
        return self._sizes[size]

    def _tensor(self, tensor: TensorSpec) -> str:
        code, keys = _DLPACK_CODES[tensor.dtype.rstrip(string.digits)], self._kernel.workload.dynamic
        axes = (braces([self._size(size), keys.index(str(size)) if str(size) in keys else -1]) for size in tensor.shape)
        names = f'"{tensor.name}"', f'"{tensor.dtype}"'
        return braces([*names, code, BITS[tensor.dtype], len(tensor.shape), braces(axes)])

    def _launch(self, launch: Launch) -> str:
        limits = [braces([self._size(size), greatest]) for size, greatest in launch.limits]
        fields = (
            f'"{launch.name}"',
            self._size(launch.condition),
            braces(map(self._size, launch.grid)),
            braces(launch.block),
            launch.shared_bytes,
            launch.cluster,
            int(launch.programmatic),
            len(launch.args),
            self._array("const Argument", map(self._argument, launch.args)),
            self._array("const Limit", [*limits, braces(["NULL", 0])]),
            "NULL",
        )
        return braces(fields)

    def _argument(self, argument: Argument) -> str:
        if isinstance(argument, Scalar):
            return braces([self._size(argument.value), 0, "NULL"])
        if argument.tensor == COUNTERS:
            return braces(["NULL", "COUNTERS", "NULL"])
        index = [tensor.name for tensor in tensors_of(self._kernel)].index(argument.tensor)
        return braces(["NULL", index, "NULL" if isinstance(argument, Pointer) else self._tensor_map(argument)])

    def _tensor_map(self, spec: TensorMap) -> str:
        fields = (
            TENSOR_MAP_DTYPES[spec.dtype],
            TENSOR_MAP_SWIZZLES[spec.swizzle_bytes],
            len(spec.dims),
            braces(map(self._size, spec.dims)),
            braces(map(self._size, spec.stride_bytes)),
            braces(spec.box),
            self._size(spec.bits_to_clear(self._kernel.gpu)),
            spec.offset_bytes,
        )
        return self._array("const TensorMap", [braces(fields)])


def _words(image: bytes) -> list[str]:
    """Whole words keep the image aligned, and compile much faster than bytes. Both supported CPUs are little-endian."""
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", image + bytes(-len(image) % 8))]
    return [",".join(words[start : start + 6]) for start in range(0, len(words), 6)]


def _largest_extent(workload: Workload, key: str) -> int:
    """The largest value that the workload accepts while its other run-time extents are at their least."""

    def is_refused(value: int) -> bool:
        try:
            workload.at(**{**workload.least_extents, key: value})
        except Refused:
            return True
        return False

    least = workload.least_extents[key]
    return least - 1 + bisect.bisect(range(least, MAX_EXTENT + 1), False, key=is_refused)
