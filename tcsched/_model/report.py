"""What became of each GEMM of a model."""

from collections import Counter
from typing import Any

from tcsched._configs.complete import describe
from tcsched._relax.partition.sites import Placement
from tcsched._strategy.choice import FALLBACK, count_hits

TABLE_COLUMNS = ("workload", "count", "implementation", "origin", "config, or why not")


def summarise(placements: list[Placement]) -> dict[str, Any]:
    """The part of `compile --json` that the pass knows."""
    total = sum(placement.site.macs for placement in placements)
    on_tensor_cores = sum(placement.site.macs for placement in placements if placement.choices)
    choices = {workload: choice for placement in placements for workload, choice in placement.choices.items()}
    return {
        "tensor_core_share": on_tensor_cores / total if total else 0.0,
        "macs": total,
        "log": count_hits(choices.values()),
        "ops": [entry for placement in placements for entry in _entries(placement)],
    }


def _entries(placement: Placement) -> list[dict[str, Any]]:
    """One entry, or with dynamic axes one for each range of sizes."""
    site = placement.site
    if not placement.choices:
        workload = str(site.workloads[0]) if site.workloads else site.operator
        facts = {"implementation": FALLBACK, "origin": "default", "reason": placement.declined}
        return [{"workload": workload, **facts, "config": None, "log": None}]
    keys = ("implementation", "origin", "reason", "config", "log")
    return [
        {"workload": str(workload), **{key: getattr(choice, key) for key in keys}}
        for workload, choice in placement.choices.items()
    ]


def table_rows(ops: list[dict[str, Any]]) -> list[tuple[object, ...]]:
    """One row for each distinct workload."""
    rows = Counter(
        (
            op["workload"],
            op["implementation"],
            op["origin"] + (f" ({op['log']} log)" if op["log"] else "") if op["config"] else "",
            describe(op["config"]) if op["config"] else op["reason"],
        )
        for op in ops
    )
    return [(workload, count, *rest) for (workload, *rest), count in rows.items()]
