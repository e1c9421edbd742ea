"""The peak memory of compiling, against three times the weights plus 1 GB. It exits 1 if any case takes more.

    python -m benchmarks.compile_memory [--sizes 50,500,2200] [--cases 'pt2*'] [--run CASE]

Each step is a new process. Its peak is that of the resident memory of it and all its children together, read every
5 ms, or the kernel's own record for any one of them if that is more. Of the largest size, the library of `--run`'s case
is then run in the emulator, and compared with onnxruntime.
"""

import argparse
import contextlib
import fnmatch
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MB = 10**6
_PROTOBUF_LIMIT = 2**31
_TOLERANCE = 1e-2  # of the output's norm


@dataclass(frozen=True)
class Case:
    form: str
    model: str  # of benchmarks.large_models
    dtype: str = "float16"

    @property
    def cast(self) -> str | None:
        return "float16" if self.dtype in ("float32", "bfloat16") else None

    @property
    def file(self) -> str:
        return "model.pt2" if self.form == "pt2" else "model.onnx"


_ONNX = [("layers",), ("dense",), ("tied",), ("convs", "float32"), ("qdq", "int8"), ("uint8", "int8"), ("shared",)]
_ONNX += [("nbits", "uint4"), ("int4", "int4")]
_TORCH = [("layers",), ("tied",), ("convs", "float32"), ("layers", "bfloat16")]
# The last four forms are in memory, and the caller's own copy of the weights counts too.
_FORMS = {
    "external": _ONNX,
    "inline": _ONNX[:2],
    "pt2": _TORCH,
    "ModelProto": [_ONNX[0], _ONNX[2]],
    "Relax": [_ONNX[0], _ONNX[3]],
    "ExportedProgram": _TORCH[:3],
    "torch.compile": _TORCH[:1],
}
CASES = {
    f"{case.form}-{case.model}-{case.dtype}": case
    for case in (Case(form, *each) for form, models in _FORMS.items() for each in models)
}


def peak_of(folder: Path, *args: object) -> int:
    """Of Python with these arguments."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, *map(str, args)], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    ) as child:
        peak = 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            peak = max(peak, _resident(child.pid))
            time.sleep(0.005)
        child.returncode = os.waitstatus_to_exitcode(ended[1])
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return max(peak, ended[2].ru_maxrss * 1024)


def _resident(pid: int, parent: str | None = None) -> int:
    """A child that has not yet started its own program shows its parent's memory."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
        pages = 0 if command == parent else int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = (
            int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()
        )
        return pages * resource.getpagesize() + sum(_resident(child, command) for child in children)
    return 0


def step(folder: Path, function: str, *args: object) -> int:
    """The peak of one of this module's functions."""
    return peak_of(folder, "-c", f"import benchmarks.compile_memory as steps; steps.{function}(*{args!r})")


def write(name: str, nbytes: int) -> None:
    import onnx
    import torch

    from benchmarks.large_models import OnnxModel, torch_model

    case = CASES[name]
    if case.form == "pt2":
        module, x = torch_model(case.model, nbytes, case.dtype)
        torch.export.save(torch.export.export(module, (x,)), case.file)
    elif case.form not in ("ExportedProgram", "torch.compile"):
        model = OnnxModel(case.model, nbytes)
        np.savez("in.npz", x=model.x)
        onnx.save(model.proto(None if case.form == "inline" else Path("weights.bin")), case.file)


def compile_from_memory(name: str, nbytes: int) -> None:
    import onnx
    import torch

    import tcsched
    from benchmarks.large_models import torch_model
    from tcsched._compiler.frontend.load import load_model
    from tcsched._tools.dynamo import backend

    case = CASES[name]
    if case.form in ("ModelProto", "Relax"):
        tcsched.compile((onnx.load if case.form == "ModelProto" else load_model)(case.file), "a100", cast=case.cast)
        return
    module, x = torch_model(case.model, nbytes, case.dtype)
    if case.form == "ExportedProgram":
        tcsched.compile(torch.export.export(module, (x,)), "a100", cast=case.cast)
        return
    backend.load = lambda *_: sys.exit(0)  # the library is written, and loading is measured apart
    with torch.no_grad():
        torch.compile(module, backend="tcsched", options={"device": "emulator"})(x)
    sys.exit("torch.compile left the model to PyTorch")


def write_reference() -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # which would copy weights
    options.add_session_config_entry("session.x64quantprecision", "1")
    np.save("wanted.npy", onnxruntime.InferenceSession("model.onnx", options).run(None, dict(np.load("in.npz")))[0])


def compile_peak(folder: Path, name: str, nbytes: int) -> int:
    case = CASES[name]
    step(folder, "write", name, nbytes)
    if case.form not in ("external", "inline", "pt2"):
        return step(folder, "compile_from_memory", name, nbytes)
    cast = ["--cast", case.cast] if case.cast else []
    return peak_of(folder, "-m", "tcsched", "compile", case.file, "--gpu", "a100", *cast)


def run_peak(folder: Path) -> tuple[int, float]:
    """And the output's error, relative to its norm."""
    step(folder, "write_reference")
    files = ("--inputs", "in.npz", "--outputs", "out.npz")
    peak = peak_of(folder, "-m", "tcsched", "run", "model.so", *files, "--device", "emulator")
    (found,), wanted = np.load(folder / "out.npz").values(), np.load(folder / "wanted.npy").astype(np.float32)
    return peak, float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", default="50,500,2200", help="of the weights, in MB")
    parser.add_argument("--cases", default="*", help=f"patterns, with commas, among: {', '.join(CASES)}")
    parser.add_argument("--run", default="external-layers-float16", help="patterns for the ONNX cases to run")
    options, failures = parser.parse_args(), 0
    sizes = [int(size) * MB for size in options.sizes.split(",")]
    if not (names := _matching(options.cases)):
        parser.error(f"no case matches {options.cases!r}")
    for nbytes in sizes:
        for name in (name for name in names if nbytes < _PROTOBUF_LIMIT or CASES[name].form != "inline"):
            with tempfile.TemporaryDirectory(prefix="tcsched-") as folder:
                peak, limit = compile_peak(Path(folder), name, nbytes), 3 * nbytes + 1000 * MB
                verdict = "" if peak <= limit else "  OVER"
                print(f"{name:34} {nbytes // MB:5} MB: {peak // MB:5} MB of {limit // MB:5}{verdict}", flush=True)
                failures += peak > limit
                if nbytes == max(sizes) and name in _matching(options.run):
                    peak, error = run_peak(Path(folder))
                    print(f"  loaded and run in {peak // MB} MB, with a relative error of {error:.1e}", flush=True)
                    failures += not error <= _TOLERANCE
    return int(failures > 0)


def _matching(patterns: str) -> list[str]:
    return [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns.split(","))]


if __name__ == "__main__":
    sys.exit(main())
