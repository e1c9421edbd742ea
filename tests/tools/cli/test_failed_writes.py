"""A write that fails part way leaves the old file, for each command that writes. A limit on file size stops it."""

import contextlib
import re
import resource
import stat
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from tcsched._base import cache
from tcsched._base.errors import Failed
from tcsched._cuda.driver import NoGpu
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.serve.library import Library
from tcsched._search.pack import run as pack_run
from tcsched._search.tuner.progress import Progress
from tcsched._tools.cli.main import main
from tcsched._tools.inspect import kernels
from tcsched.emulator._driver import call_on_mock_driver
from tests.compiler.frontend.support import Net, normal
from tests.search.log.records import config, record, write
from tests.search.tuner.fakes import DENSE, Runner
from tests.search.tuner.test_pack import pack_of
from tests.tools.cli.test_verify_and_explain import SPEC


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernels, "local_device", mock.Mock(side_effect=NoGpu("there is no GPU.")))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a truncated .pyc file


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextlib.contextmanager
def nothing_changes_with_files_limited_to(nbytes):
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        *(f"bench {SPEC} --gpu a100 -o results.{suffix}" for suffix in ("json", "csv", "md", "html")),
        f"bench {SPEC} --gpu a100 -o baseline.json --compare baseline.json",
        *(f"log show log.jsonl --plot plot.{suffix}" for suffix in ("png", "svg")),
        f"export {SPEC} --gpu a100 -o kernels",
    ],
)
def test_a_command_that_replaces_a_file(command, capsys):
    if "--plot" in command:
        pytest.importorskip("matplotlib")
    write(Path("log.jsonl"), record())
    assert main(command.partition(" --compare")[0].split()) == 0
    with nothing_changes_with_files_limited_to(100):
        assert main(command.split()) == 1
    assert "cannot write" in capsys.readouterr().err


def test_export_keeps_the_old_header_if_only_the_source_fails(capsys):
    command = ["export", SPEC, "--gpu", "a100", "-o", "."]
    assert main(command) == 0
    header = Path("tcsched.h")
    header.write_text(header.read_text() + "/* the old one */\n")
    with nothing_changes_with_files_limited_to(header.stat().st_size):
        assert main(command) == 1
    assert "cannot write 'tcsched.c'" in capsys.readouterr().err


def compile_net():
    return main(["compile", "net.onnx", "--gpu", "a100"])


@pytest.fixture
def library():
    net = Net()
    onnx.save(net.model(net.op("Add", net.input("x", np.ones(9000, "float32")), normal(9000))), "net.onnx")
    assert compile_net() == 0
    return Path("model.so")


def test_compile_whichever_file_meets_the_limit(library, capsys):
    """LLVM's object, the weights' object, and the linker's output."""
    for nbytes, words in [
        (100, "cannot write 'model.so'"),
        (30_000, "cannot write"),
        (library.stat().st_size - 1, "link"),
    ]:
        capsys.readouterr()
        with nothing_changes_with_files_limited_to(nbytes):
            assert compile_net() == 1
        assert re.search(f"tcsched: .*{words}.*(too large|size limit)", capsys.readouterr().err, re.S)
    content = library.read_bytes()
    with nothing_changes_with_files_limited_to(len(content)):
        assert compile_net() == 0


def _load_with_files_limited(path):
    manifest = read_manifest(path)
    with nothing_changes_with_files_limited_to(1000), pytest.raises(Failed, match=r"needs a copy of it in .*too large"):
        Library(path, manifest, 0)


@pytest.mark.slow
def test_loading_with_no_room_for_its_copy(library):
    call_on_mock_driver("a100", _load_with_files_limited, library.resolve())


def test_log_merge(capsys):
    target, _ = write(Path("old.jsonl"), record()), write(Path("new.jsonl"), record(config(128)))
    with nothing_changes_with_files_limited_to(target.stat().st_size + 20):
        assert main(["log", "merge", "new.jsonl", "-o", "old.jsonl"]) == 1
    assert "earlier records are safe" in capsys.readouterr().err


def test_pack(capsys):
    path = Path("pack.pyz")
    pack_of(path, [DENSE], candidates=1)
    assert path.stat().st_mode & stat.S_IXUSR
    with nothing_changes_with_files_limited_to(1000), pytest.raises(Failed, match=r"cannot write 'pack\.pyz'"):
        pack_of(path, [DENSE], candidates=2)


def test_a_pack_does_not_replace_its_own_input(capsys):
    write(Path("log.jsonl"), record())
    before = contents()
    assert main(["pack", DENSE, "--gpu", "a100", "--log", "log.jsonl", "-o", "log.jsonl"]) == 2
    assert "would overwrite an input" in capsys.readouterr().err
    assert contents() == before


def test_the_summary_of_a_packs_run(monkeypatch, capsys):
    monkeypatch.setattr(pack_run, "time_vendors", lambda *args: [])
    pack_of(Path("pack.pyz"), [DENSE], candidates=1)
    arguments = Path("pack.pyz"), Path("results"), None, Progress(), Runner
    pack_run.run_pack(*arguments)
    with nothing_changes_with_files_limited_to(100), pytest.raises(Failed, match=r"summary\.json.*records are safe"):
        pack_run.run_pack(*arguments)


def test_the_cache_keeps_its_entry_and_raises_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    cache.store("kind", "key", "old")
    with nothing_changes_with_files_limited_to(5):
        cache.store("kind", "key", "new")
    assert cache.load("kind", "key") == "old"
