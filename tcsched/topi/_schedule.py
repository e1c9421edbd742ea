"""The public schedule: a GEMM and the elementwise stages after it, as a kernel of the `wmma` template."""

import shlex
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import te

from tcsched._base.errors import IllegalConfig, Refused, TcschedWarning
from tcsched._cuda.gpus import OLDEST_CAPABILITY, Gpu
from tcsched._kernels.configs.complete import complete_config
from tcsched._kernels.templates.gemm.problem import Problem, problem_of
from tcsched._kernels.templates.registry import TOPI_TEMPLATE, template_named
from tcsched._kernels.templates.wmma.standalone import standalone_function
from tcsched._runtime.kernel import Config
from tcsched._search.log.audit import gpu_for_log
from tcsched._search.log.read import Log, LogPath, open_log
from tcsched._search.strategy.choice import USER_LOG, choose
from tcsched._workloads.records import Workload


def schedule_gemm(
    outs: Any, gpu: Any = None, config: Mapping[str, Any] | None = None, *, log: "LogPath | None" = None
) -> Any:
    """An IRModule for `tvm.compile`, whose function "main" computes `outs` on tensor cores.

    `outs` is what a `tcsched.topi` operator gave, or the last of some elementwise stages after it. The function takes
    the data, the weight, the bias, any other placeholders in the order they are first read, and then the output.
    To choose the order, pass all those tensors as a list, as to `te.create_prim_func`.

    `gpu` is a name, an arch or a target. It defaults to the current target. With neither, the kernel is one that
    every supported GPU can run. `config` is a whole or partial config of the `wmma` template. Without one, the
    config is the best in the tuning log `log`, or else the cost model's choice.
    """
    tensors = list(outs) if isinstance(outs, Sequence | tvm.ir.Array) else [outs]
    if not all(isinstance(tensor, te.Tensor) for tensor in tensors):
        raise Refused(f"a schedule takes the te.Tensor that a tcsched.topi operator gave, not {outs!r}.")
    outputs = [tensor for tensor in tensors if not isinstance(tensor.op, te.PlaceholderOp)]
    if len(outputs) != 1:
        raise Refused(f"a schedule takes one output, and was given {len(outputs)}.")
    problem = problem_of(outputs[0])
    target = tvm.target.Target.current() if gpu is None else gpu
    device = gpu_for_log(f"sm_{OLDEST_CAPABILITY}" if target is None else target, log)
    workload, partial = problem.view.workload, _of_topi_template(config)
    own = None if log is None else open_log(log)
    complete = complete_config(workload, device, partial) if len(partial) > 1 else _chosen(workload, device, own)
    return tvm.IRModule({"main": standalone_function(problem, device, complete, _parameters(problem, tensors))})


def _chosen(workload: Workload, gpu: Gpu, log: Log | None) -> Config:
    choice = choose(workload, gpu, log, template=TOPI_TEMPLATE.name)
    if log is not None and choice.log != USER_LOG:
        name, spec, path = TOPI_TEMPLATE.name, shlex.quote(str(workload)), shlex.quote(str(log.path))
        command = f"tcsched tune {spec} --gpu {shlex.quote(gpu.name)} --template {name} --log {path}"
        message = f"{log.path} has no {name} config for this operator on {gpu}. Run: {command}"
        warnings.warn(message, TcschedWarning, stacklevel=3)
    return choice.config


def _of_topi_template(config: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(config, Mapping | None):
        raise IllegalConfig(f"a config is a dict, such as {{'block_m': 128}}, not {config!r}.")
    partial = {"template": TOPI_TEMPLATE.name, **(config or {})}
    if template_named(partial["template"]) is not TOPI_TEMPLATE:
        named = partial["template"]
        raise IllegalConfig(f"topi schedules use the {TOPI_TEMPLATE.name} template, not {named!r}. Use tcsched.build.")
    return partial


def _placeholders(tensor: Any, data: Any) -> list[Any]:
    """What `tensor` is computed from. At each stage, the branch that leads back to the GEMM comes first."""
    if isinstance(tensor.op, te.PlaceholderOp):
        return [tensor]
    branches = [_placeholders(source, data) for source in tensor.op.input_tensors]
    branches.sort(key=lambda branch: not (branch and branch[0].op.same_as(data.op)))
    return list({found.op: found for branch in branches for found in branch}.values())


def _parameters(problem: Problem, given: Sequence[Any]) -> list[Any]:
    output = problem.tensors["out"]
    needed = [*_placeholders(output, problem.tensors["x"]), output]
    if len(given) == 1:
        return needed
    if len(given) != len(needed) or {tensor.op for tensor in given} != {tensor.op for tensor in needed}:
        listed = ", ".join(tensor.op.name for tensor in needed)
        raise Refused(f"a list of tensors must hold each of these once, in any order: {listed}.")
    return list(given)
