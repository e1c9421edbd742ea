"""Published timings and measured logs, as tables of kernels. docs/cost-model.md credits each file's source."""

import csv
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.configs.rank import describe_kernels, describe_tilings
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Config
from tcsched._search.log.read import read_log, workload_of
from tcsched._search.log.record import MEASURED, OK, config_key
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload

# Too old for tcsched, so it is described here, from NVIDIA's data sheet for the SXM2 card. It has no int8 tensor cores.
V100 = Gpu("v100", 70, 80, 125, 125, 62, 900, 6 * 2**20, 96 * 2**10, 2048, 32)
TOPI_WORKLOAD = Matmul(m=65536, n=1024, k=1024, accumulate="float16")

Row = dict[str, str]
Key = TypeVar("Key", bound=Hashable)

_CUTLASS_GPUS = {"A100-80GB-PCIe": GPUS["a100"], "RTX 4090 (inferred)": GPUS["rtx4090"]}
_CUTLASS_KNOBS = ("cta_m", "cta_n", "cta_k", "stages", "warps_m", "warps_n", "warps_k", "inst_m", "inst_k")


@dataclass(frozen=True, eq=False)
class Sweep:
    """Measured kernels that all solve one problem, so that one could choose among them."""

    source: str
    gpu: Gpu
    shape: str
    kernels: Kernels
    seconds: np.ndarray
    names: list[Hashable]  # the same config has the same name in every sweep
    is_aligned: bool = True  # whether loads are as wide as the hardware allows


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tiling(template: str, *knobs: int) -> Config:
    keys = ("block_m", "block_n", "block_k", "warps_m", "warps_n", "stages", "split_k")
    return {"template": template, **dict(zip(keys, knobs, strict=True))}


def cutlass_sweeps(folder: Path) -> list[Sweep]:
    """One sweep for each GPU, shape, pair of dtypes, pair of layouts and alignment."""
    problem = ("gpu", "m", "n", "k", "dtype", "c_dtype", "a_layout", "b_layout", "align")
    grouped = _grouped(read_rows(folder / "cutlass_gemm_configs.csv"), lambda row: tuple(map(row.get, problem)))
    return list(map(_cutlass_sweep, grouped.values()))


def _cutlass_sweep(rows: list[Row]) -> Sweep:
    first = rows[0]
    gpu, is_int8 = _CUTLASS_GPUS[first["gpu"]], first["dtype"] == "s8"
    # For a column-major output CUTLASS computes the transposed GEMM, so cta_m tiles n, and B is the first operand.
    workload = Matmul(
        m=int(first["n"]),
        n=int(first["m"]),
        k=int(first["k"]),
        transpose_a=first["b_layout"] == "row",
        transpose_b=first["a_layout"] != "column",
        dtype="int8" if is_int8 else "float16",
        accumulate="int32" if is_int8 else "float16",
    )
    names = [tuple(int(row[key]) for key in _CUTLASS_KNOBS) for row in rows]
    configs = [tiling("mma", m, n, k, wm * wk, wn, stages, 1) for m, n, k, stages, wm, wn, wk, _, _ in names]
    kernels = describe_tilings(workload, gpu, configs)
    vector_bytes = int(first["align"]) * (1 if is_int8 else 2)
    is_half_rate = np.array([row["inst_m"] == "8" for row in rows])  # Turing's int8 instruction, on Ampere
    kernels = kernels.with_values(
        vector_bytes=vector_bytes,
        is_async=kernels.stages > 2,  # its two-stage kernels prefetch through registers
        output_bytes={"f16": 2, "s32": 4, "s8": 1}[first["c_dtype"]],
        peak_macs_per_s=kernels.peak_macs_per_s / (1 + is_half_rate),
        run_bytes=128 if first["a_layout"] == "nk32" else kernels.run_bytes,  # interleaved tiles are contiguous
        stages_output=1,
    )
    seconds = np.array([float(row["time_ms"]) for row in rows]) / 1e3
    shape = "{m}x{n}x{k}".format_map(first)
    return Sweep("cutlass", gpu, shape, kernels, seconds, list(names), is_aligned=vector_bytes == 16)


def topi_trials(folder: Path) -> list[tuple[Config, float | None]]:
    """The AutoTVM log, in the order of its trials. A failed one has no seconds."""
    trials = []
    for row in read_rows(folder / "tvm_wmma_dense_configs_v100.csv"):
        knob = {key: int(text) for key, text in row.items() if text.isdigit()}
        warps_m, warps_n = knob["block_row_warps"], knob["block_col_warps"]
        block_m = knob["wmma_m"] * knob["warp_row_tiles"] * warps_m
        block_n = 256 // knob["wmma_m"] * knob["warp_col_tiles"] * warps_n
        config = tiling("wmma", block_m, block_n, 16 * knob["chunk"], warps_m, warps_n, 1, 1)
        config.update({key: knob[key] for key in ("offset", "offsetCS", "vec")}, fragment_m=knob["wmma_m"])
        trials.append((config, float(row["time_ms"]) / 1e3 if knob["error_no"] == 0 else None))
    return trials


def describe_topi(workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    """What TOPI's own knobs mean to the hardware: the width of loads, and the padding of rows in shared memory."""
    kernels = describe_tilings(workload, gpu, configs)
    offset, output_offset, vector = (np.array([c[key] for c in configs]) for key in ("offset", "offsetCS", "vec"))
    row_bytes = (kernels.block_k.astype(int) + offset) * 2
    smaller, larger = np.sort(kernels.tile * row_bytes, axis=0)
    output = kernels.tile[0] * (kernels.tile[1] + output_offset) * 2
    return kernels.with_values(
        vector_bytes=2 * vector,
        group_rows=np.inf,  # blockIdx.x is the row of tiles
        shared_bytes=smaller + np.maximum(larger, output),  # the output reuses one operand's buffer
        # Volta reads each element twice, and eight rows of 16 bytes share banks unless their stride is odd.
        fragment_passes=np.maximum(2, np.gcd(row_bytes // 16, 8)),
    )


def topi_sweep(folder: Path) -> Sweep:
    timed = [(config, seconds) for config, seconds in topi_trials(folder) if seconds]
    configs = [config for config, _ in timed]
    seconds = np.array([seconds for _, seconds in timed])
    kernels = describe_topi(TOPI_WORKLOAD, V100, configs)
    return Sweep("topi", V100, "65536x1024x1024", kernels, seconds, list(map(config_key, configs)))


def log_sweeps(path: Path) -> list[Sweep]:
    """Records measured on a GPU of the table, with today's templates. Estimated records are never fitted to."""
    usable = []
    for record in read_log(path).records:
        workload, gpu, template = workload_of(record), GPUS.get(record.gpu), TEMPLATES.get(record.config["template"])
        is_current = template and template.version == record.template_version and {*template.keys} <= {*record.config}
        is_measured = (record.origin, record.status) == (MEASURED, OK)
        if is_measured and is_current and workload and gpu and not template.check_config(workload, gpu, record.config):
            usable.append((workload, gpu, record))
    sweeps = []
    for (workload, gpu), entries in _grouped(usable, lambda entry: entry[:2]).items():
        latest = {config_key(record.config): record for _, _, record in entries}
        kernels = describe_kernels(workload, gpu, [record.config for record in latest.values()])
        seconds = np.array([record.seconds for record in latest.values()])
        sweeps.append(Sweep("log", gpu, str(workload), kernels, seconds, list(latest)))
    return sweeps


def all_sweeps(folder: Path, logs: Iterable[Path] = ()) -> list[Sweep]:
    return [*cutlass_sweeps(folder), topi_sweep(folder), *itertools.chain.from_iterable(map(log_sweeps, logs))]


def _grouped(items: Iterable, key: Callable[..., Key]) -> dict[Key, list]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
