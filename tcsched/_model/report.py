"""What `compile --json` says of a model: its tensors, launches and memory, and what became of each GEMM."""

from typing import Any

from tcsched._model.manifest import Manifest
from tcsched._model.usage import launches_of, memory_of, typical_sizes
from tcsched._relax.partition.sites import Placement
from tcsched._strategy.choice import FALLBACK, count_hits


def summarise_manifest(manifest: Manifest) -> dict[str, Any]:
    sizes = typical_sizes(manifest)
    launches = [(call, launches_of(manifest, call, sizes)) for call in manifest.calls]
    return {
        "inputs": [each.as_json() for each in manifest.inputs],
        "outputs": [each.as_json() for each in manifest.outputs],
        "typical_sizes": sizes,
        "launches": sum(count for _, count in launches),
        "fallback_launches": sum(count for call, count in launches if call.schedule),
        "memory": memory_of(manifest, sizes),
    }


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
