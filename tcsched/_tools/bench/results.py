"""The results of a benchmark, and their JSON form."""

import dataclasses
import datetime
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from tcsched._base.errors import Refused
from tcsched._base.text import read_text
from tcsched._base.version import VERSION
from tcsched._base.versions import installed_version
from tcsched._cuda.driver import DEFAULT_CUDA, LocalDevice
from tcsched._cuda.wheels import PACKAGES
from tcsched._search.log.record import ESTIMATED, MEASURED

FORMAT = 1
_MAX_FILE_BYTES = 2**28

# The figures that a comparison uses.
_Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One workload. A kernel that fails its check is not timed."""

    workload: str
    count: int
    implementation: str
    config: dict[str, Any]
    origin: str  # of the config, not of the time
    passed: bool
    sampled: bool
    check: str
    seconds: _Seconds | None = None  # on the device: the median, or the estimate
    spread: _Amount | None = None  # the interquartile range, as a share of the median
    wall_seconds: float | None = None
    wall_spread: float | None = None
    tflops: float | None = None
    roofline_share: float | None = None
    accumulate: str  # the accumulator's dtype, which sets the peak
    peak_tflops: float | None = None  # None, like the share and the bound, if the GPU has no published peaks
    flops_per_byte: float
    bound: str | None = None  # "compute" or "memory"
    memory_bytes: int  # the tensors and the workspace
    registers: int
    shared_bytes: int
    blocks: int
    occupancy: float
    padding_waste: float
    product_seconds: float | None = None  # of our kernel without the epilogue, if the library was timed
    vendor: str | None = None  # the library
    vendor_seconds: float | None = None
    vendor_spread: float | None = None
    vendor_product_seconds: float | None = None  # without the epilogue
    vendor_note: str | None = None  # why there is no vendor time


@dataclass(frozen=True, kw_only=True)
class LaunchRow:
    """One call of a model. None stands for what a library of an earlier release does not say."""

    workload: str  # a spec, or a fallback kernel's schedule and operators
    layers: list[str] = dataclasses.field(default_factory=list)
    position: int = 0  # in the model's order, from 1
    launches: int | None = None  # split-K takes two
    implementation: str | None = None
    config: dict[str, Any] | None = None
    seconds: _Seconds
    spread: _Amount | None = None
    share: float = 0.0  # of all rows' time
    tflops: float | None = None
    roofline_share: float | None = None
    accumulate: str | None = None  # on tensor cores
    peak_tflops: float | None = None
    flops_per_byte: float | None = None
    bound: str | None = None


@dataclass(frozen=True, kw_only=True)
class WholeModel:
    """None stands for what only a GPU can give."""

    path: str
    inputs: list[str]  # each with its dtype and shape
    sizes: dict[str, int]  # of the dynamic axes
    seconds: _Amount = 0.0  # on the device: the median, or the sum of the estimates
    p99_seconds: float | None = None
    spread: _Amount | None = None
    wall_seconds: float | None = None
    calls_per_second: float | None = None
    warm_up_calls: int | None = None
    samples: int | None = None
    cuda_graph: bool | None = None
    launches: int | None = None
    memory: dict[str, int | None] = dataclasses.field(default_factory=dict)  # the bytes of `weights` and `workspace`


@dataclass(frozen=True, kw_only=True)
class _Header:
    timing: str  # MEASURED or ESTIMATED, for every row
    gpu: str  # that the kernels were built for
    device: str | None  # that timed them
    note: str  # where the times come from, for people
    dram_gb_per_s: float
    date: str
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}


@dataclass(frozen=True, kw_only=True)
class Results(_Header):
    ops: tuple[Row, ...]

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.ops)


@dataclass(frozen=True, kw_only=True)
class ModelResults(_Header):
    model: WholeModel
    ops: tuple[LaunchRow, ...]  # the slowest first


AnyResults: TypeAlias = Results | ModelResults


def provenance(device: LocalDevice | None, cuda: int = DEFAULT_CUDA) -> dict[str, Any]:
    """The `timing`, `device`, `date` and `versions` of results that are made now. With no device they are estimates."""
    packages = ("apache-tvm", PACKAGES[cuda]["nvrtc"], "torch")
    found = {package: version for package in packages if (version := installed_version(package))}
    return {
        "timing": MEASURED if device else ESTIMATED,
        "device": device.name if device else None,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "versions": {"tcsched": VERSION, **found, **({"driver": str(device.driver_version)} if device else {})},
    }


def load_results(path: Path) -> AnyResults:
    try:
        data = json.loads(read_text(path, max_bytes=_MAX_FILE_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise _not_results(path, f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise _not_results(path, "it has no format number")
    if data["format"] > FORMAT:
        raise Refused(f"{path} has format {data['format']}, and this tcsched reads up to {FORMAT}. Upgrade tcsched.")
    try:  # a key that a later release has added is passed over
        return msgspec.convert(data, ModelResults) if "model" in data else msgspec.convert(data, Results)
    except msgspec.ValidationError as error:
        raise _not_results(path, f"a field is missing or of the wrong kind ({error})") from None


def _not_results(path: Path, why: str) -> Refused:
    return Refused(f"{path} is not a result of `tcsched bench -o FILE.json`: {why}.")
