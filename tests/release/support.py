"""What the tests share with the script that wrote their fixtures. It runs on the release and on today's code."""

import contextlib
import io
import json
import runpy
import sys
import zipfile
from pathlib import Path
from unittest import mock

RELEASES = [Path(__file__).resolve().parent / commit for commit in ("d7f8d70", "2f6508d")]
FIRST_RELEASE = RELEASES[0]

PACKS = ("h100", "b200")
_DENSE = ("dense:m=256,n=256,k=2048", "dense:m=256,n=256,k=2048,dtype=int8")
# For each template's space, a GPU and the workloads that its configs are counted for.
SPACE_TARGETS = {
    **dict.fromkeys(("wmma", "mma", "wgmma"), ("h100", _DENSE)),
    "tcgen05": ("b200", _DENSE),
    "flash": ("h100", ("attention:b=1,heads=4,seq_q=256,seq_kv=512,head_dim=64",)),
    "grouped": ("h100", ("conv2d:n=2,h=28,w=28,ci=128,co=128,kernel=3,pad=1,groups=32",)),
}
PARTIAL_SPACE_WORKLOADS = ("dense:m=64,n=64,k=128", "dense:m=64,n=64,k=128,dtype=int8")


def tcsched_command(*args):
    """`python -m tcsched` in this process, which saves importing TVM again. Gives the exit status and the output."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", ["tcsched", *map(str, args)]), contextlib.redirect_stdout(output):
        try:
            runpy.run_module("tcsched", run_name="__main__")
        except SystemExit as ended:
            return ended.code, output.getvalue()
    raise AssertionError("the command gave no exit status")


def report_of(*args, status=0):
    found, output = tcsched_command(*args, "--json")
    assert found == status, output
    return json.loads(output)


def measure(run_on_mock_driver, pack, gpu, out):
    """`tcsched measure`. The mock driver has no public entrance for it, so the caller brings its own version's."""
    command = [sys.executable, "-m", "tcsched", "measure", pack, "--out", out, "--json"]
    done = run_on_mock_driver(command, gpu, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def space_sizes(space, log):
    """How many configs of the space suit each workload. No trial starts in so short a time, so the tuner exits 1."""
    gpu, workloads = SPACE_TARGETS[Path(space).stem]
    args = "--gpu", gpu, "--space", space, "--log", log, "--time", 1e-9
    return [row["untried"] for row in report_of("tune", *workloads, *args, status=1)["workloads"]]


def short_name(path):
    """A test's id: a release, or a file within one."""
    return str(path.relative_to(FIRST_RELEASE.parent))


def manual_of(release):
    """The text of its pages and tutorials, by path. A checkout may have no history to read them from."""
    with zipfile.ZipFile(release / "manual.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def narrowed(today, released):
    """`today` without the keys that were added since the release, at any depth."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {key: narrowed(today[key], released[key]) for key in released if key in today}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(narrowed, today, released))
    return today
