"""`tcsched.explain`."""

from pathlib import Path
from typing import Any

from tcsched._search.log.audit import gpu_for_log
from tcsched._search.log.read import LogPath
from tcsched._tools.inspect.explain import explain as explain_work
from tcsched._tools.targets import ModelOptions, work_of


def explain(
    targets: Any,
    gpu: Any,
    log: "LogPath | None" = None,
    *,
    shapes: Any = None,
    profiles: Any = None,
    cast: str | None = None,
    keep: Any = None,
    weights_apart: bool = False,
    state: Any = None,
    source: bool = False,
    cuda: int | None = None,
) -> dict[str, Any]:
    """Which kernel a build would use for each workload, and why, as `tcsched explain --json` prints it.

    The targets and the options for models are those of `tcsched.tune`. With `source`, each kernel's CUDA is included.
    """
    device = gpu_for_log(gpu, log)
    work = work_of(targets, device, ModelOptions(shapes, profiles, cast, keep, weights_apart, state))
    return explain_work(work, device, None if log is None else Path(log).expanduser(), source=source, cuda=cuda)
