"""Choosing and compiling the candidates of a pack."""

import contextlib
import functools
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, TcschedError
from tcsched._base.files import atomic_write
from tcsched._base.text import counts_text
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.tvm_runtime import runtime_libraries
from tcsched._kernels.configs.space_files import Space
from tcsched._runtime.kernel import Kernel
from tcsched._search.log.read import Log
from tcsched._search.log.record import BUILD, SPILL
from tcsched._search.pack.archive import PackWriter
from tcsched._search.pack.models.records import PackedModel
from tcsched._search.tuner.measurer import Builder, Trial
from tcsched._search.tuner.search import Observation
from tcsched._search.tuner.task import Task, history_of
from tcsched._workloads.records import Workload

_SPARE_BUILDS = 8  # for each workload, beyond twice its candidates, to replace those that spill or fail


def write_pack(
    path: Path,
    workloads: Sequence[tuple[Workload, int]],
    gpu: Gpu,
    builder: Builder,
    *,
    candidates: int,
    seed: int = 0,
    spaces: Sequence[Space] | None = None,
    log: Log | None = None,
    models: Iterable[tuple[PackedModel, Mapping[str, bytes]]] = (),
    sources: Sequence[object] = (),
    on_workload: Callable[[Workload, int], None] = lambda workload, packed: None,
) -> dict[str, Any]:
    """The search proposes the candidates. It learns from `log`, and leaves out what that has measured.

    Each of `models` comes with its files. `sources` are the files that were read, which the pack may not replace.
    It closes `builder`.
    """
    known = log or Log(path, [], [])
    tasks = [Task(workload, count, gpu, spaces, known, timed=True) for workload, count in workloads]
    history = functools.cache(lambda: history_of(gpu, known))
    dropped: Counter[str] = Counter()
    packed, packed_models = {}, []
    with (
        _new_archive(path, sources) as archive,
        ThreadPoolExecutor(builder.width) as threads,
        contextlib.closing(builder),
    ):
        writer = PackWriter(archive)
        for model, files in models:
            writer.add_model(model, files)
            packed_models.append(model)
        if packed_models:
            writer.add_runtime(runtime_libraries())
        for task in tasks:
            if built := _build_candidates(task, candidates, seed, history, threads, builder, dropped):
                writer.add(task.count, built)
            packed[str(task.workload)] = len(built)
            on_workload(task.workload, len(built))
        if not any(packed.values()) and not packed_models:
            why = f"every one was dropped ({counts_text(dropped)})" if dropped else "the log has measured them all"
            raise Failed(f"there is no candidate to pack: {why}.")
        writer.finish(gpu, builder.versions, builder.template_versions)
    return {
        "pack": str(path),
        "gpu": gpu.name,
        "cuda": builder.cuda,
        "bytes": path.stat().st_size,
        "candidates": sum(packed.values()),
        "dropped": dict(dropped),
        "workloads": [{"workload": spec, "candidates": count} for spec, count in packed.items()],
        "models": [
            {
                "model": each.name,
                "inputs": [case.label for case in each.cases],
                "tensor_core_share": each.tensor_core_share,
            }
            for each in packed_models
        ],
    }


def _build_candidates(
    task: Task,
    wanted: int,
    seed: int,
    history: Callable[[], list[Observation]],
    threads: ThreadPoolExecutor,
    builder: Builder,
    dropped: Counter[str],
) -> list[tuple[Trial, Kernel]]:
    built: list[tuple[Trial, Kernel]] = []
    builds_left = 2 * wanted + _SPARE_BUILDS
    while (count := min(wanted - len(built), builds_left)) and (trials := task.searched(count, seed, history)):
        builds_left -= len(trials)
        for trial, future in [(one, threads.submit(builder.build, one.workload, one.config)) for one in trials]:
            try:
                kernel = future.result()
            except TcschedError:
                dropped[BUILD] += 1
                continue
            if kernel.resources.defect:
                dropped[SPILL] += 1
            else:
                built.append((trial, kernel))
    return built


@contextlib.contextmanager
def _new_archive(path: Path, sources: Sequence[object]) -> Iterator[zipfile.ZipFile]:
    """A zip file that is also an executable script."""
    with atomic_write(path, *sources, make_folder=True) as temporary:
        with temporary.open("wb") as file:
            file.write(b"#!/usr/bin/env python3\n")
            with zipfile.ZipFile(file, "w") as archive:
                yield archive
        temporary.chmod(temporary.stat().st_mode | 0o111)
