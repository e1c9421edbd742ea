"""`tcsched.tune`."""

import functools
import math
import numbers
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused, TcschedWarning
from tcsched._base.versions import require_pinned_tvm
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.space_files import SpacePaths, spaces_to_search
from tcsched._kernels.templates.base import Template
from tcsched._kernels.templates.registry import template_named
from tcsched._kernels.toolchain.choice import choose_cuda
from tcsched._search.log.audit import gpu_for_log
from tcsched._search.log.read import LogPath
from tcsched._search.tuner.compiler import Compiler
from tcsched._search.tuner.loop import Budget
from tcsched._search.tuner.progress import shown_progress
from tcsched._search.tuner.session import Group, local_runner, run_session
from tcsched._tools.targets import NO_OPTIONS, ModelOptions, is_model, workloads_of
from tcsched._workloads.records import Workload
from tcsched._workloads.static import as_in_static_model


def tune(
    targets: Any,
    gpu: Any,
    log: LogPath,
    *,
    trials: int | None = None,
    time: float | None = None,
    seed: int = 0,
    space: SpacePaths = None,
    template: str | None = None,
    measure: bool = False,
    rpc: str | None = None,
    key: str | None = None,
    shapes: Any = None,
    profiles: Any = None,
    cast: str | None = None,
    keep: Any = None,
    weights_apart: bool = False,
    state: Any = None,
    progress: bool = False,
    cuda: int | None = None,
) -> dict[str, Any]:
    """Search for the best configs of a target or a list of them, append each trial to `log`, and report.

    A target is a spec, a suite's name, a file of workloads or a model. Candidates are timed on this machine's GPU if it
    has `gpu`'s arch, or on the servers that have `key` at the TVM RPC tracker `rpc`. Otherwise the records are the cost
    model's estimates, checked in the emulator; with `measure`, that is refused instead.

    `trials` is for each workload, and counts those already in the log, so the same call resumes. `time` is in seconds.
    With `template`, only that one is searched, and workloads that it cannot serve are left out.
    With `profiles`, a model is tuned at those shapes of its inputs, and the records serve static builds too.
    With `weights_apart`, a model has the workloads that `tcsched.compile` gives it with `weights`.
    `cast`, `keep` and `state` are as for `tcsched.compile`.
    `cuda` is 12 or 13. By default it is `TCSCHED_CUDA`, or else what the driver that runs the candidates needs.
    The report is what `tcsched tune --json` prints.
    """
    require_pinned_tvm()
    budget = _checked_budget(trials, time, seed)
    if not isinstance(log, str | os.PathLike):
        raise Refused(f"log is the path of the file to append to, not {log!r}.")
    if (rpc is None) != (key is None):
        raise Refused("--rpc and --key go together: the tracker's host:port, and the key that its servers have.")
    device = gpu_for_log(gpu, log)
    built_with = choose_cuda(cuda, device.arch)
    spaces = spaces_to_search(space, template)
    options = ModelOptions(shapes, profiles, cast, keep, weights_apart, state)
    groups = grouped_workloads(targets, device, options, template)
    if rpc is not None and key is not None:
        from tcsched._search.tuner.rpc.runner import remote_runner

        runner, note = remote_runner(rpc, key, device, must_measure=measure, cuda=cuda)
        assert runner.device is not None
        built_with = choose_cuda(cuda, device.arch, runner.device.driver_version)
    else:
        runner, note = local_runner(device, must_measure=measure, cuda=built_with)
    with shown_progress(progress) as shown:
        report = run_session(
            groups,
            device,
            Path(log).expanduser(),
            runner,
            budget,
            spaces=spaces,
            template=template,
            progress=shown,
            make_builder=functools.partial(Compiler, cuda=built_with),
        )
    return {**report, "note": note}


def grouped_workloads(targets: Any, gpu: Gpu, options: ModelOptions, template: str | None = None) -> list[Group]:
    """Each target's workloads. One that an earlier target has, or that `template` cannot serve, is left out."""
    groups: list[Group] = []
    seen: set[Workload] = set()
    listed = list(targets) if isinstance(targets, list | tuple) and targets else [targets]
    any_model = any(map(is_model, listed))
    for target in listed:
        # With no model among the targets, options for models are handed on to be refused.
        found = workloads_of(target, gpu, options if is_model(target) or not any_model else NO_OPTIONS)
        if options.profiles and is_model(target):
            static: Counter[Workload] = Counter()
            for workload, count in found:
                static[as_in_static_model(workload)] += count
            found = list(static.items())
        if fresh := [(workload, count) for workload, count in found if workload not in seen]:
            groups.append(fresh)
        seen.update(workload for workload, _ in found)
    return groups if template is None else _served_by(template_named(template), groups, gpu)


def _served_by(template: Template, groups: list[Group], gpu: Gpu) -> list[Group]:
    reasons = {
        workload: template.why_not(workload, gpu) if template.accepts(workload) else f"it is not for {workload.op}."
        for group in groups
        for workload, _ in group
    }
    left_out = [f"{workload}: {reason}" for workload, reason in reasons.items() if reason]
    if len(left_out) == len(reasons):
        raise Refused(f"the {template.name} template cannot serve {left_out[0]}")
    if left_out:
        message = f"{len(left_out)} workloads are left out, which {template.name} cannot serve, such as {left_out[0]}"
        warnings.warn(message, TcschedWarning, stacklevel=4)
    served = ([pair for pair in group if not reasons[pair[0]]] for group in groups)
    return [group for group in served if group]


def _checked_budget(trials: Any, seconds: Any, seed: Any) -> Budget:
    if trials is not None and not (isinstance(trials, numbers.Integral) and int(trials) >= 1):
        raise Refused(f"trials must be a whole number from 1, not {trials!r}.")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < float(seconds) < math.inf):
        raise Refused(f"time must be a number of seconds above 0, not {seconds!r}.")
    if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**31):
        raise Refused(f"seed must be a whole number from 0 to {2**31 - 1}, not {seed!r}.")
    return Budget(None if trials is None else int(trials), None if seconds is None else float(seconds), int(seed))
