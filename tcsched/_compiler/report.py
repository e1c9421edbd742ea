"""What `compile --json` says of a model: its tensors, launches and memory, and what became of each GEMM."""

from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._compiler.compilation import Compilation
from tcsched._compiler.int8_report import int8_report
from tcsched._compiler.partition.sites import Site
from tcsched._compiler.partition.variants import Variant, condition_of
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.model.usage import launches_of, memory_of, typical_sizes
from tcsched._search.strategy.choice import FALLBACK, Choice, count_hits
from tcsched._workloads.records import Workload


def report_of(compilation: Compilation) -> dict[str, Any]:
    """A module of several functions has each one's tensors, launches and memory under `functions`."""
    functions = {name: summarise_manifest(each) for name, each in compilation.manifests.items()}
    return {
        "gpu": compilation.gpu.name,
        "arch": compilation.gpu.arch,
        "kernels": len(compilation.kernels),
        **functions.get("main", {}),
        **({} if list(functions) == ["main"] else {"functions": functions}),
        **summarise(compilation.emitted, compilation.choices),
        "int8": int8_report(compilation),
        "branches": compilation.branches,
        "fallback": [launch.as_json() for launch in compilation.fallbacks],
    }


def summarise_manifest(manifest: Manifest) -> dict[str, Any]:
    sizes = typical_sizes(manifest)
    launches = [(call, launches_of(manifest, call, sizes)) for call in manifest.calls]
    return {
        "inputs": [each.as_json() for each in manifest.inputs],
        "outputs": [each.as_json() for each in manifest.outputs],
        "state": [each.as_json() for each in manifest.state_tensors],
        "written_inputs": manifest.written_inputs,
        "profiles": manifest.profiles,
        "typical_sizes": sizes,
        "launches": sum(count for _, count in launches),
        "fallback_launches": sum(count for call, count in launches if call.schedule),
        "memory": memory_of(manifest, sizes),
    }


def summarise(emitted: Sequence[Site], choices: Mapping[Workload, Choice]) -> dict[str, Any]:
    """The part of `compile --json` that says where the library multiplies."""
    total = sum(site.macs * site.steps for site in emitted)
    on_tensor_cores = [site for site in emitted if not site.declined]
    used = {workload: choices[workload] for site in on_tensor_cores for workload in _tunable(site)}
    return {
        "tensor_core_share": sum(site.macs * site.steps for site in on_tensor_cores) / total if total else 0.0,
        "macs": total,
        "log": count_hits(used.values()),
        "ops": [entry for site in emitted for entry in _entries(site, choices)],
    }


def _tunable(site: Site) -> Sequence[Workload]:
    """With profiles, the sizes between them are left to the cost model."""
    return [each.workload for each in site.variants if each.profiles] or site.workloads


def _entries(site: Site, choices: Mapping[Workload, Choice]) -> list[dict[str, Any]]:
    """One entry, or with dynamic axes one for each range of sizes."""
    if site.declined:
        workload = str(site.workloads[0]) if site.workloads else site.operator
        facts = {"implementation": FALLBACK, "origin": "default", "reason": site.declined}
        return [{"workload": workload, **facts, "config": None, "log": None, "profiles": [], "when": None}]
    return [_entry(variant, choices[variant.workload], len(site.variants) > 1) for variant in site.variants]


def _entry(variant: Variant, choice: Choice, is_one_of_several: bool) -> dict[str, Any]:
    return {
        "workload": str(variant.workload),
        **{key: getattr(choice, key) for key in ("implementation", "origin", "reason", "config", "log")},
        "profiles": list(variant.profiles),
        "when": condition_of(variant.boxes) if is_one_of_several else None,
    }
