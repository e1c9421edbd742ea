"""Writes the latest release's fixtures with its own code. It has been run, and the fixtures are never edited.

    git worktree add ../release 2f6508d && (cd ../release && python setup.py build_ext --inplace)
    python -m tests.release.write_fixtures ../release [STEP...]

The private names here are the release's. No GPU timed the log's "measured" records: the release's tuner was given a
made-up clock, and each record's device says so.
"""

import argparse
import contextlib
import io
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

from tests.examples import pages_of, tutorials_of
from tests.release.models import MODELS, related_axes, whole_numbers
from tests.release.support import (
    PARTIAL_SPACE_WORKLOADS,
    RELEASES,
    SPACE_TARGETS,
    measure,
    read_records,
    report_of,
    space_sizes,
)

FIXTURES = RELEASES[-1]
RELEASE = FIXTURES.name
PARTIAL_SPACE = """\
# A user's space: no format, no [default], and no split_k, which keeps its shipped values.
template = "mma"

[space]
block_m = [32]
block_n = 64
block_k = [64]
warps_m = [1]
warps_n = [2]
stages = [2]

[space.int8]
block_m = [64]
block_k = [128]
"""
SPLIT = "dense:m=72,n=48,k=1024,epilogue=bias+relu"
CONV = "conv2d:n=1,h=8,w=8,ci=32,co=32,kernel=3,pad=1,epilogue=bias+residual+gelu"
INT8 = "dense:m=40,n=64,k=128,dtype=int8,epilogue=bias+requantize(-128),dynamic=m"
FULL_WAVE = "dense:m=380,n=528,k=512,out=float32"  # 66 tiles of 64x48: with split_k=2, one for each SM of an H100
BATCHED = "batch_matmul:b=2,m=32,n=32,k=64,transpose_b=0,epilogue=scale(0.125)"
ATTENTION = "attention:b=1,heads=2,seq_q=40,seq_kv=72,head_dim=32,causal=bottom_right"
GROUPED = "conv2d:n=1,h=8,w=8,ci=64,co=64,kernel=3,pad=1,groups=16"


def write_log(checkout):
    from tcsched._build import build_kernel  # noqa: I001 (ruff cannot find the release's modules)
    from tcsched._configs.space_files import load_spaces
    from tcsched._errors import Failed
    from tcsched._gpus import resolve_gpu
    from tcsched._tuning.compiler import Compiler
    from tcsched._tuning.loop import Budget
    from tcsched._tuning.session import run_session
    from tcsched._tuning.trial import DeviceFacts, Outcome
    from tcsched._workloads.spec import as_workload

    log = Path("tuned.jsonl")
    planted = ["wrong", "spill", "fault", "build", "crash", "timeout"]

    class MadeUpClock:
        """The second trial of a session meets the next planted failure."""

        width = 1

        def __init__(self, device):
            self.device, self.trials = device, 0

        def run(self, kernel, final):
            self.trials += 1
            if self.trials == 2 and planted and planted[0] not in ("spill", "build"):
                return Outcome(planted.pop(0), "planted")
            noise = zlib.crc32(f"{kernel.config}{final}".encode()) / 2**32
            return Outcome("ok", None, 5e-6 * (1 + noise), 0.02, 150 if final else 50)

        def close(self):
            pass

    def troubled_compiler(gpu):
        """In this process, one candidate at a time. Two of the planted failures are the compiler's."""
        compiler, lock, built = Compiler(gpu), threading.Lock(), []

        def build(workload, config):
            with lock:
                built.append(kernel := build_kernel(workload, gpu, config))
                if len(built) == 1 and planted and planted[0] in ("spill", "build"):
                    if planted.pop(0) == "build":
                        raise Failed("planted")
                    return replace(kernel, resources=replace(kernel.resources, spill_bytes=8))
                return kernel

        compiler.build = build
        return compiler

    for spec, name, sms, template in (
        (CONV, "T4", 40, "wmma"),
        (SPLIT, "A100", 108, "mma"),
        (INT8, "A100", 108, "mma"),
        (SPLIT, "H100", 132, "wgmma"),
        (CONV, "H100 PCIe", 114, "mma"),
        (SPLIT, "B200", 148, "tcgen05"),
        (ATTENTION, "H100", 132, "flash"),
        (GROUPED, "A100", 108, "grouped"),
        (BATCHED, "B200", 148, "wmma"),
    ):
        gpu = resolve_gpu(name.split()[0].lower())
        clock = MadeUpClock(DeviceFacts(f"NVIDIA {name}", gpu.capability, sms, 13000, is_mock=False))
        space = _space(template, split_k=[2, 4]) if spec == SPLIT else checkout / "schedules" / f"{template}.toml"
        options = {"spaces": load_spaces(space), "make_builder": troubled_compiler}
        with mock.patch.object(DeviceFacts, "versions", {"device": f"{name}, with made-up times", "driver": "13.0"}):
            run_session([[(as_workload(spec), 1)]], gpu, log, clock, Budget(3), **options)
    assert not planted, planted
    for gpu, spec in (("t4", INT8), ("rtx4090", CONV), ("h100", BATCHED), ("b200", INT8)):
        report_of("tune", spec, "--gpu", gpu, "--log", log, "--trials", 1)
    shutil.copy(log, FIXTURES)
    _write_json("tuned-best.json", report_of("log", "best", log))


def _space(template, **knobs):
    path = Path(f"{template}.toml")
    path.write_text("\n".join([f'template = "{template}"', "[space]", *(f"{k} = {v}" for k, v in knobs.items())]))
    return path


def write_spaces(checkout):
    folder = FIXTURES / "spaces"
    folder.mkdir(exist_ok=True)
    copies = {name: shutil.copy(checkout / "schedules" / f"{name}.toml", folder) for name in SPACE_TARGETS}
    sizes = {name: space_sizes(path, "unused.jsonl") for name, path in copies.items()}
    (partial := folder / "partial.toml").write_text(PARTIAL_SPACE)
    report = report_of("tune", *PARTIAL_SPACE_WORKLOADS, "--gpu", "a100", "--space", partial, "--log", "partial.jsonl")
    assert not any(row["untried"] for row in report["workloads"])
    tried = sorted(([one["workload"], one["config"]] for one in read_records("partial.jsonl")), key=str)
    _write_json("spaces/read-as.json", {"sizes": sizes, "partial": tried})


def write_packs(checkout):
    from tcsched.emulator._driver import run_on_mock_driver

    (FIXTURES / "packs").mkdir(exist_ok=True)
    for gpu, specs, space in (
        (
            "h100",
            (SPLIT, FULL_WAVE),
            _space("wgmma", split_k=[1, 2], stages=[3], block_n=[48], block_m=[64]),
        ),
        ("b200", (FULL_WAVE, SPLIT), checkout / "schedules" / "tcgen05.toml"),
    ):
        # Git ignores *.pyz here, and the suffix means nothing to Python or to tcsched.
        report_of("pack", *specs, "--gpu", gpu, "--space", space, "--trials", 2, "-o", f"{gpu}.zip")
        measure(run_on_mock_driver, f"{gpu}.zip", gpu, f"{gpu}-results")
        shutil.copyfile(f"{gpu}.zip", FIXTURES / "packs" / f"{gpu}.zip")
        shutil.copytree(f"{gpu}-results", FIXTURES / "packs" / f"{gpu}-results", dirs_exist_ok=True)


def write_bench(checkout):
    report_of("bench", SPLIT, INT8, "--gpu", "a100", "--log", FIXTURES / "tuned.jsonl", "-o", FIXTURES / "bench.json")


def write_models(checkout):
    import numpy as np

    import tcsched

    (FIXTURES / "models").mkdir(exist_ok=True)
    runs = {}
    for name, model in MODELS.items():
        with tcsched.strategy.register("*", "fixture", model.config) if model.config else contextlib.nullcontext():
            shapes = model.dynamic_shape and {"x": model.dynamic_shape}
            compiled = tcsched.compile(model.as_onnx(), model.gpu, f"{name}.so", shapes=shapes)
        print(name, [(op["workload"], op["config"]) for op in compiled.report["ops"]])
        (FIXTURES / "models" / f"{name}.xz").write_bytes(lzma.compress(compiled.path.read_bytes()))
        np.savez("in.npz", x=whole_numbers(model.shapes[0], model.dtype))
        report = report_of("run", compiled.path, "--inputs", "in.npz", "--outputs", "out.npz", "--device", "emulator")
        runs[name] = {key: report[key] for key in ("outputs", "launches")}
    _write_json("models/runs.json", runs)
    report_of("bench", "h100-attention.so", "--shape", "x=1x2x70x32", "-o", FIXTURES / "model-bench.json")


def write_archive(checkout):
    """The first step, since the command line hides PyTorch from its process once it has run."""
    import tcsched

    related = tcsched.compile(related_axes(), "a100", "related.tar")
    (FIXTURES / "related-axes.tar.xz").write_bytes(lzma.compress(related.path.read_bytes()))


def _write_json(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


def _unpacked(name, content):
    """The bytes of a file, and of whatever it holds."""
    yield content
    if name.endswith(".xz"):
        yield lzma.decompress(content)
    elif name.endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from _unpacked(member, archive.read(member))


def write_manual(checkout):
    with zipfile.ZipFile(FIXTURES / "manual.zip", "w") as archive:
        for file in (*pages_of(checkout), *tutorials_of(checkout)):
            archive.writestr(zipfile.ZipInfo(str(file.relative_to(checkout))), file.read_bytes(), zipfile.ZIP_LZMA)


def write_surface(checkout):
    from tests.release.surface import PARTS

    (FIXTURES / "surface").mkdir(exist_ok=True)
    for part in ("names", "options"):
        (FIXTURES / "surface" / f"{part}.txt").write_text("".join(f"{fact}\n" for fact in PARTS[part]()), "utf-8")


def _require_no_local_path(folders):
    for path in filter(Path.is_file, FIXTURES.rglob("*")):
        for content in _unpacked(path.name, path.read_bytes()):
            found = [folder for folder in folders if f"{folder}/".encode() in content]
            assert not found, f"{path} names {found}"


STEPS = {
    step.__name__.removeprefix("write_"): step
    for step in (
        write_archive,
        write_log,
        write_spaces,
        write_packs,
        write_bench,
        write_models,
        write_manual,
        write_surface,
    )
}


def main():
    parser = argparse.ArgumentParser(description=f"Write the fixtures with a checkout of {RELEASE}.")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}; all by default")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    head = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    if not head.startswith(RELEASE):
        parser.error(f"{checkout} is not a checkout of {RELEASE}")
    sys.path.insert(0, str(checkout))
    import tcsched

    assert Path(tcsched.__file__).is_relative_to(checkout), tcsched.__file__
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PYTHONPATH=str(checkout), TCSCHED_CACHE_DIR=str(Path(folder, "cache")))
        os.chdir(folder)
        for name in options.steps or STEPS:
            STEPS[name](checkout)
    _require_no_local_path([checkout, FIXTURES.parents[2], sys.prefix, tempfile.gettempdir(), Path.home()])


if __name__ == "__main__":
    main()
