"""The same workload on cuBLAS, cuDNN or SDPA, through PyTorch, timed by the method that times our kernels.

PyTorch gets the workload's layout with weights in its own, accumulates as we do, and picks its fastest algorithm. Its
time is the better of its fused call's and its separate calls'. The time of the bare GEMM is given as well.
"""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from tcsched._base.errors import Failed, first_line
from tcsched._runtime.check import large_inputs
from tcsched._runtime.gpu import Device, open_device
from tcsched._runtime.timing import Call, Timing, time_calls
from tcsched._runtime.torch_calls import torch_call, why_no_vendor
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload


@dataclass(frozen=True)
class VendorTiming:
    library: str  # "cuBLAS", "cuDNN" or "SDPA"
    torch_version: str
    timing: Timing  # with the epilogue
    gemm_timing: Timing  # without it


def why_no_torch() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def time_vendor(workload: Workload, *, budget_seconds: float = 0.05) -> VendorTiming | None:
    """None if `why_no_vendor` or `why_no_torch` has a reason. Raises Failed if PyTorch fails."""
    workload = workload.at()
    if why_no_vendor(workload) or why_no_torch():
        return None
    import torch

    device = open_device()
    arrays = large_inputs(workload, exact=False)

    def timed(variant: Workload, *, fused: bool = False) -> Timing:
        def call_on_copy(_: int) -> Call:
            return cast(Call, torch_call(variant, arrays[: len(variant.inputs)], "cuda", fused=fused))

        return time_calls(device, call_on_copy, budget_seconds=budget_seconds, capture=_captured)

    try:
        with _fair_settings(workload), torch.no_grad(), torch.cuda.stream(torch.cuda.ExternalStream(device.stream)):
            timing = bare = timed(workload)
            if without_epilogue(workload) != workload:
                bare = timed(without_epilogue(workload))
            if _runs(torch_call(workload, arrays, "cuda", fused=True)):
                timing = min(timing, timed(workload, fused=True), key=lambda each: each.seconds)
    # The first is the base of PyTorch's errors. The others say that it is too old for an argument or a setting.
    except (RuntimeError, TypeError, AttributeError) as error:
        raise Failed(f"PyTorch could not run {workload}: {first_line(error)}") from error
    finally:
        torch.cuda.empty_cache()
    library = "SDPA" if isinstance(workload, Attention) else "cuDNN" if isinstance(workload, Conv) else "cuBLAS"
    return VendorTiming(library, str(torch.__version__), timing, bare)


def without_epilogue(workload: Workload) -> Workload:
    """Nor any gate. A norm stays, since it makes the operand."""
    if isinstance(workload, GemmWorkload) and (workload.epilogue or workload.gate):
        return replace(workload, epilogue=(), gate="", gate_last=False, out="")
    return workload


def _runs(call: Call | None) -> bool:
    """cuDNN has no fused kernel for some shapes, and says so only when it is called."""
    try:
        return call is not None and call() is not None
    except RuntimeError:
        return False


@contextlib.contextmanager
def _fair_settings(workload: Workload) -> Iterator[None]:
    import torch

    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    in_float16 = workload.accumulate == "float16"
    settings = [(cudnn, "benchmark", True), (matmul, "allow_fp16_reduced_precision_reduction", in_float16)]
    with contextlib.ExitStack() as restore:
        for owner, name, value in settings + [(matmul, "allow_fp16_accumulation", True)] * in_float16:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def _captured(device: Device, calls: Sequence[Call]) -> Iterator[Call]:
    """PyTorch must do the capture itself, so that its allocator knows of it."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(device.stream)):
        results = [call() for call in calls]  # held, so that each call writes an output of its own
    yield graph.replay
    del results
