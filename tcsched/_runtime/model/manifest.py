"""What a compiled model says about itself. It is read from the file's bytes, with no driver and no code run.

Format 2 added `output_types`, and the fields from `calls` to `conditions`. Format 3 added `profiles` and those
after it, holds its sizes and its variants' conditions as text, and has a `main` that may wait for the GPU.
"""

import dataclasses
import json
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tcsched._base.errors import Refused
from tcsched._base.sizes import Stored
from tcsched._runtime.model.checksum import UNSET, last_offset_of, require_checksum, require_whole, write_checksum
from tcsched._runtime.model.old_sizes import sizes_as_text

FORMAT = 3
# The model has a function of this name, which returns the marker and then the manifest as one line of JSON.
FUNCTION = "tcsched_manifest"
INITIAL_STATE = "tcsched_initial_state"  # a function that the model has if any of its state does not start as zeros
_MARKER = "tcsched-model-manifest "
_START = f'{_MARKER}{{"format"'.encode()  # no name inside the JSON can hold this, since its quotes would be escaped
WAIT = "tcsched_wait_for_tensor"  # a host function that launches nothing
BODY_PREFIX = "tcsched_body_of_"  # what the name of each function of a library begins with


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. None stands for what the library does not say."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None  # a string is a dynamic axis, or for an output an expression of them
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # the least and greatest size of each

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype, "shape": None if self.shape is None else list(self.shape)}

    @property
    def type(self) -> str:
        axes = ", ".join("?" if axis is None else str(axis) for axis in self.shape or ())
        return (self.dtype or "?") + ("" if self.shape is None else f"[{axes}]")

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True)
class StateInfo:
    """A tensor that the model keeps between calls."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    initial: int | None = None  # its first value's place in the result of INITIAL_STATE, or None for zeros
    grows_along: int | None = None  # the axis along which the source model's tensor grows, from empty
    size_of: str | None = (
        None  # if it is an int64 that the host sets before each call: the padded axis whose size it is
    )

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axis if isinstance(axis, int) else sizes[axis] for axis in self.shape)


@dataclass(frozen=True)
class Call:
    """One call of a host function that launches kernels."""

    function: str
    layers: list[str] = field(default_factory=list)  # the source model's names for what it computes
    extents: dict[str, Stored] = field(default_factory=dict)  # those that a tensor-core kernel reads at run time
    # The condition on the axes under which it counts. Of two branches that values choose between, the longer counts.
    when: Stored = 1
    steps: Stored = 1  # how often it is made, in a loop. A number that only a run can tell is a nominal one
    # The rest describes a fallback call.
    schedule: str | None = None
    operators: list[str] = field(default_factory=list)
    launches: int = 0
    moved_bytes: Stored = 0
    flops: Stored = 0


@dataclass(frozen=True)
class StoredWeight:
    """A tensor of the source model. A checkpoint gives it under the first of these names that it has."""

    names: list[str]
    tied: bool  # whether the names mean one tensor, so that those that a checkpoint has must be equal
    dtype: str
    shape: tuple[int, ...]
    crc32: int | None = None  # of its bytes, if it is compiled in


@dataclass(frozen=True)
class Transform:
    """How loading makes one of the tensors that a model with its weights apart reads."""

    function: str | None  # of the library; with none, the tensor is its one input as it is
    inputs: list[int]  # among the manifest's weights
    digest: str  # of what the function computes


@dataclass(frozen=True)
class Manifest:
    gpu: str
    arch: str
    machine: str  # the host's, as `uname -m` gives it
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]  # empty if the module did not name them
    axes: dict[str, list[int | None]]  # the least and the greatest size of each dynamic axis
    versions: dict[str, str]
    calls: list[Call] = field(default_factory=list)  # in `main`'s order
    # A tensor-core function's variants: `workload`, `config`, `launches` and `when`. The last two follow
    # the extents, and the first variant whose `when` holds is used.
    variants: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    storages: list[Stored] = field(default_factory=list)  # the bytes of each buffer that a run needs
    weight_bytes: int | None = None
    derived_axes: dict[str, Stored] = field(default_factory=dict)  # what each equals, linear in the other axes
    not_negative: list[Stored] = field(default_factory=list)  # linear in the axes
    conditions: list[str] = field(default_factory=list)  # what tracing assumed of the axes
    profiles: list[dict[str, int]] = field(default_factory=list)  # the size of each axis in each
    body: str | None = None  # the function that `main` wraps, which takes the kernels' flags and then the inputs
    errors: list[str] = field(default_factory=list)  # the message for each flag
    programmatic: bool = False  # whether its launches, but for plain ones, may overlap the launch before
    weights_file: str | None = None  # if the weights are apart, the name of the file that was written with the library
    weights: list[StoredWeight] = field(default_factory=list)  # that a checkpoint must have
    fixed_weights: list[StoredWeight] = field(default_factory=list)  # that a checkpoint may have, but not change
    transforms: list[Transform] = field(default_factory=list)  # if any, `main` takes their results last, as one tuple
    state: list[StateInfo] = field(default_factory=list)  # `main` takes these after the inputs, and updates them
    written_inputs: list[str] = field(default_factory=list)  # those that `main` changes in place
    # For the axis of each cache that grows: its size after a call, and the cache's capacity. It starts at 0.
    growth: dict[str, tuple[Stored, int]] = field(default_factory=dict)
    # The shape at which `main` takes each of these inputs. The host pads what the caller gives with zeros.
    padded_inputs: dict[str, tuple[int | str | None, ...]] = field(default_factory=dict)
    reads_conditions: bool = True  # false if sizes choose every branch
    # If the conditions follow from sizes and from the values of a few inputs of one element alone, those inputs.
    condition_inputs: list[str] | None = None
    condition_values: dict[str, list[int]] = field(
        default_factory=dict
    )  # by input, values that may take other branches
    checksum: str = UNSET

    @property
    def state_tensors(self) -> list[TensorInfo]:
        return [TensorInfo(each.name, each.dtype, each.shape) for each in self.state]

    @property
    def arguments(self) -> list[TensorInfo]:
        """What `main` takes, but for any weights."""
        inputs = (
            dataclasses.replace(each, shape=self.padded_inputs.get(each.name, each.shape)) for each in self.inputs
        )
        return [*inputs, *self.state_tensors]

    @property
    def is_static(self) -> bool:
        return all(each.shape is not None and all(type(axis) is int for axis in each.shape) for each in self.arguments)

    def range_of(self, axis: str) -> tuple[int, int | None]:
        return _range(self.axes[axis])

    def encoded(self) -> str:
        fields = {
            **dataclasses.asdict(self),
            "inputs": [each.as_json() for each in self.inputs],
            "outputs": [each.name for each in self.outputs],
            "output_types": [{"dtype": each.dtype, "shape": each.shape} for each in self.outputs],
        }
        fields["checksum"] = fields.pop("checksum")  # it is found at the line's end
        return _MARKER + json.dumps({"format": FORMAT, **fields}) + "\n"


def seal(path: Path) -> None:
    """Fill in the checksum of a finished library."""
    write_checksum(path, _START)


def read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(_manifest_line(path))
        if (version := fields["format"]) > FORMAT:
            raise Refused(
                f"{str(path)!r} has format {version}, and this tcsched reads up to {FORMAT}. "
                "Upgrade tcsched, or compile the model again."
            )
        return _decoded(sizes_as_text(fields) if version == 2 else fields)
    except OSError as error:
        raise Refused(f"cannot read the compiled model {str(path)!r}: {error.strerror}.") from None
    except Refused:
        raise
    except (msgspec.ValidationError, ValueError, KeyError, TypeError, OverflowError, RecursionError, struct.error):
        raise Refused(f"{str(path)!r} is not a compiled model, or is damaged. `tcsched compile` makes one.") from None


def _decoded(fields: dict[str, Any]) -> Manifest:
    """A field that an earlier format lacks takes its default."""

    def with_ranges(tensor: dict[str, Any]) -> dict[str, Any]:
        texts = [axis for axis in tensor["shape"] or () if isinstance(axis, str)]
        named = (word for text in texts for word in (text, *re.findall(r"\w+", text)))
        return {**tensor, "ranges": {axis: _range(fields["axes"][axis]) for axis in named if axis in fields["axes"]}}

    names = fields["outputs"]
    if len(set(names)) != len(names):
        names = [f"output_{index}" for index in range(len(names))]
    types = fields.get("output_types", [{"dtype": None, "shape": None}] * len(names))
    inputs = [with_ranges(each) for each in fields["inputs"]]
    outputs = [with_ranges({"name": name, **each}) for name, each in zip(names, types, strict=True)]
    checksum = UNSET if fields["format"] == 1 else fields["checksum"]  # it vouches for the other fields
    return msgspec.convert({**fields, "inputs": inputs, "outputs": outputs, "checksum": checksum}, Manifest)


def _range(ends: list[int | None]) -> tuple[int, int | None]:
    return 1 if ends[0] is None else ends[0], ends[1]


def _manifest_line(path: Path) -> bytes:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        require_whole(path, content)
        if (start := last_offset_of(_START, content)) < 0 and last_offset_of(BODY_PREFIX.encode(), content) >= 0:
            raise Refused(
                f"{str(path)!r} has no manifest. Either it is damaged, or its module has several functions and no "
                "`main`, and must be called through plain TVM."
            )
        content.seek(start)
        line = content.readline()
        require_checksum(path, content, start)
        return line[len(_MARKER) :]
