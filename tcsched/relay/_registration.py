"""The public functions. Each imports TVM only once that is known to have Relay."""

import contextlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused
from tcsched._cuda.driver import CUDA_VERSIONS
from tcsched.relay._command import Command
from tcsched.relay._settings import Settings

_active: list["Registration"] = []


class Registration(contextlib.ExitStack):
    """What `register` did. `undo()`, or the end of a `with` block, puts TVM back as it was."""

    def undo(self) -> None:
        self.close()


def register(
    *,
    command: str | os.PathLike[str] | Sequence[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    gpu: str | None = None,
    plevel: int = 22,
    prefer_autotvm: bool = False,
    from_cpu: bool = False,
    cuda: int | None = None,
) -> Registration:
    """Make Relay use tcsched's kernels for dense, matmul, batch_matmul and conv2d, and stop it narrowing float32.

    command: the `tcsched` program of the other environment. The default is the first on PATH outside this one.
    log: a tuning log, read at each build.
    gpu: the GPU to build for, such as "a100". The default is what the CUDA target says.
    plevel: our priority. TVM's own schedules have at most 20, and cuBLAS and cuDNN 25 or 30.
    prefer_autotvm: let a stock schedule win wherever an AutoTVM record is applied for it.
    from_cpu: also handle CPU targets, copying each operator's tensors to `gpu` and back.
    cuda: 12 builds for drivers before 580, and 13 for later ones. The default is what this machine's driver needs.

    It replaces an earlier registration.
    """
    _require_relay()
    if from_cpu and gpu is None:
        raise Refused("from_cpu needs gpu=, such as gpu='a100': a CPU target names no GPU.")
    if log is not None and not Path(log).is_file():
        raise Refused(f"there is no tuning log at {log}.")
    if cuda is not None and cuda not in CUDA_VERSIONS:
        raise Refused(f"cuda is a major version of CUDA, 12 or 13, not {cuda!r}.")
    settings = Settings(gpu, int(plevel), prefer_autotvm, from_cpu)
    exporter = Command(command, None if log is None else Path(log).absolute(), cuda)

    from tcsched.relay._linking import linking_kernels
    from tcsched.relay._strategies import wrapping_strategies

    unregister()
    with Registration() as changes:
        changes.enter_context(linking_kernels(exporter))
        changes.enter_context(wrapping_strategies(settings))
        _active.append(changes.pop_all())
    return _active[0]


def unregister() -> None:
    """Undo the registration, if there is one. Libraries that are already built keep their kernels."""
    while _active:
        _active.pop().undo()


def workloads(mod: Any, target: Any = None, params: Mapping[str, Any] | None = None) -> list[str]:
    """The specs that building a Relay module or function looks up in the log, sorted and each once, for `tcsched tune`.

    `target` and `params` are those of `relay.build`. The default target is the current one, or else CUDA. The current
    PassContext and registration apply, as they do to a build. No registration is needed.
    """
    _require_relay()
    from tcsched.relay._extraction import specs_of

    return specs_of(mod, target, params)


def _require_relay() -> None:
    if importlib.util.find_spec("tvm") is None:
        raise Refused("tcsched.relay needs a TVM with Relay (0.19 or older), and this environment has no TVM.")
    if importlib.util.find_spec("tvm.relay") is None:
        raise Refused(
            f"TVM {importlib.import_module('tvm').__version__} has no Relay, which left in 0.20. "
            'Use the Relax pipeline: tvm.compile(mod, target, relax_pipeline="tcsched").'
        )
