"""Which implementation each workload would get, and why."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import IllegalWorkload
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.kernel import Kernel
from tcsched._search.strategy.choice import FALLBACK, Choice, choose
from tcsched._tools.inspect.facts import facts_of
from tcsched._tools.inspect.kernels import chosen_kernels
from tcsched._workloads.records import Workload
from tcsched._workloads.work import Work


def explain(
    work: Sequence[Work],
    gpu: Gpu,
    log: Path | None,
    *,
    source: bool = False,
    cuda: int | None = None,
) -> dict[str, Any]:
    """The report of `tcsched explain --json`."""
    why_declined = functools.cache(lambda workload: _why_declined(workload, gpu, log))
    counts: Counter[tuple[Workload | str, str | None]] = Counter()
    macs, on_tensor_cores = 0, 0
    for each in work:
        reason = each.declined or next(filter(None, map(why_declined, each.workloads)), None)
        counts.update({(name, reason): each.count for name in each.workloads or (each.operator,)})
        macs += each.macs * each.count
        on_tensor_cores += 0 if reason else each.macs * each.count
    accepted = [workload for workload, reason in counts if isinstance(workload, Workload) and not reason]
    entries: dict[Workload | str, dict[str, Any]] = {
        kernel.workload: _accepted(choice, kernel, source)
        for choice, kernel in chosen_kernels(accepted, gpu, log, cuda)
    }
    return {
        "gpu": gpu.name,
        "arch": gpu.arch,
        "tensor_core_share": on_tensor_cores / max(macs, 1),
        "ops": [
            {"workload": str(name), "count": count, **(_declined(reason) if reason else entries[name])}
            for (name, reason), count in counts.items()
        ],
    }


def _declined(reason: str) -> dict[str, Any]:
    return {"implementation": FALLBACK, "origin": None, "reason": reason}


def _why_declined(workload: Workload, gpu: Gpu, log: Path | None) -> str | None:
    try:
        choose(workload, gpu, log)
    except IllegalWorkload as error:
        return str(error)
    return None


def _accepted(choice: Choice, kernel: Kernel, source: bool) -> dict[str, Any]:
    return {
        "implementation": choice.implementation,
        "origin": choice.origin,
        "reason": choice.reason,
        "config": choice.config,
        "seconds": choice.seconds,
        "passed_over": [loser._asdict() for loser in choice.passed_over],
        "notes": list(kernel.notes),
        "warnings": list(kernel.resources.warnings),
        **dataclasses.asdict(facts_of(kernel)),
        **({"source": kernel.source} if source else {}),
    }
