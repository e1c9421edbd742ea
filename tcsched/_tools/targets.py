"""What a TARGET can be: a spec, a suite, an operator's part of all suites, a file of workloads or a model."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcsched._base.errors import IllegalWorkload, Refused, unknown
from tcsched._base.file_kinds import is_tvm_json, refuse_lookalike
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.registry import templates_on
from tcsched._runtime.arguments import require_extents_in_shapes
from tcsched._workloads.files import read_workload_file
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.records import Workload
from tcsched._workloads.spec import OPERATORS, as_workload
from tcsched._workloads.suites import BASE_SUITES, SUITES
from tcsched._workloads.work import Work

_MODEL_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth")
_SPEC = re.compile(r"\s*\w+\s*:|[^/]*=")


@dataclass(frozen=True)
class ModelOptions:
    """What decides a model's workloads, as `tcsched.compile` takes it."""

    shapes: Any = None
    profiles: Any = None  # a model then has only their workloads
    cast: str | None = None
    keep: Any = None
    weights_apart: bool = False
    state: Any = None


NO_OPTIONS = ModelOptions()


def workloads_of(targets: Any, gpu: Gpu, options: ModelOptions = NO_OPTIONS) -> list[tuple[Workload, int]]:
    """The distinct workloads of one target or a list of them, in order, each with the number of times that it occurs.

    One that may not run on `gpu`'s tensor cores is refused if it was listed, and left out if it is a model's.
    """
    counts: Counter[Workload] = Counter()
    for target in _as_list(targets, options):
        for work in _accepted(_work_of(target, gpu, options)):
            counts.update(dict.fromkeys(work.workloads, work.count))
    return list(counts.items())


def work_of(targets: Any, gpu: Gpu, options: ModelOptions = NO_OPTIONS) -> list[Work]:
    """All that the targets compute, with what a model leaves to the fallback."""
    return [work for target in _as_list(targets, options) for work in _work_of(target, gpu, options)]


def _work_of(target: Any, gpu: Gpu, options: ModelOptions) -> list[Work]:
    if is_model(target):
        return _model_work(target, gpu, options)
    listed = _listed_workloads(target)
    for workload, _ in listed:
        require_extents_in_shapes(workload)
        if reason := why_illegal(workload, gpu):
            raise IllegalWorkload(f"{workload}: {reason}")
    return [Work(workload.op, (workload,), count, workload.macs) for workload, count in listed]


def suites_for(gpu: Gpu) -> list[str]:
    """The suites that `gpu` can run whole. sm_75 has no attention."""
    return [name for name, suite in SUITES.items() if all(templates_on(as_workload(spec), gpu) for spec, _ in suite)]


def _as_list(targets: Any, options: ModelOptions) -> list[Any]:
    """The targets, once it is sure that no option for models would be ignored."""
    listed = list(targets) if isinstance(targets, list | tuple) else [targets]
    if not listed:
        raise Refused("no target was given. Give a spec, a suite's name, a file of workloads or a model.")
    if any(map(is_model, listed)):
        return listed
    if options.shapes or options.cast:
        raise Refused("--shape and --cast apply to models, and no target is one. A spec gives its own sizes and dtype.")
    if options.profiles:
        raise Refused("--profile applies to models, and no target is one. A spec gives its own sizes.")
    for flag, given in {
        "--keep": options.keep,
        "--state": options.state,
        "--weights-apart": options.weights_apart,
    }.items():
        if given:
            raise Refused(f"{flag} applies to models, and no target is one.")
    return listed


def is_model(target: Any) -> bool:
    if isinstance(target, str | os.PathLike):
        return Path(target).suffix.lower() in _MODEL_SUFFIXES or is_tvm_json(Path(target))
    return not isinstance(target, Workload)


def _listed_workloads(target: str | os.PathLike[str] | Workload) -> list[tuple[Workload, int]]:
    """The workloads of any target but a model. A file wins over a suite of the same name."""
    if isinstance(target, Workload):
        return [(target, 1)]
    # Unlike pathlib's, these two answer False for a spec that is too long to be a file's name.
    if not isinstance(target, str) or (os.path.exists(target) and not os.path.isdir(target)):  # noqa: PTH110, PTH112
        return _read_file(Path(target))
    name = target.strip().lower()
    if name in SUITES:
        return [(as_workload(spec), count) for spec, count in SUITES[name]]
    if of_operator := [spec for suite in BASE_SUITES.values() for spec, _ in suite if spec.startswith(f"{name}:")]:
        return [(workload, 1) for workload in dict.fromkeys(map(as_workload, of_operator))]
    if _SPEC.match(target) or name in OPERATORS:
        return [(as_workload(target), 1)]
    if "/" in target or "." in target or os.path.isdir(target):  # noqa: PTH112
        return _read_file(Path(target))
    raise Refused(unknown("suite", target, SUITES) + " A target can also be a spec, a file of workloads or a model.")


def _read_file(path: Path) -> list[tuple[Workload, int]]:
    refuse_lookalike(path)
    return read_workload_file(path)


def _model_work(model: Any, gpu: Gpu, options: ModelOptions) -> list[Work]:
    from tcsched._compiler.frontend.load import load_to_tune
    from tcsched._compiler.pipeline import model_sites

    mod = load_to_tune(
        model,
        options.shapes,
        options.cast,
        keep=options.keep,
        keep_dynamic=bool(options.profiles),
        weights_apart=options.weights_apart,
        state=options.state,
    )
    sites = model_sites(mod, gpu, options.profiles)
    return [Work(site.operator, site.workloads, 1, site.macs, site.declined) for site in sites]


def _accepted(found: list[Work]) -> list[Work]:
    if accepted := [work for work in found if not work.declined]:
        return accepted
    if not found:
        raise Refused("the model has no matmul and no convolution.")
    first = next(iter(found[0].workloads), found[0].operator)
    raise IllegalWorkload(
        f"no matmul or convolution of the model can run on tensor cores. {first}: {found[0].declined}"
    )
