"""Files that never end or lie about their size, limits on memory, and signals."""

import io
import os
import signal
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tvm

import tcsched
from tcsched._base.errors import Refused, TcschedWarning
from tcsched._compiler.partition import choice
from tcsched._runtime.model.npz import read_tensors
from tcsched._tools.cli.main import main
from tcsched._workloads.files import read_workload_file
from tests.compiler.frontend.support import Net

SPEC = "dense:m=16,n=16,k=32"


def table(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    return [str(workload) for workload, _ in read_workload_file(tmp_path / "table.csv")]


@pytest.mark.parametrize(
    "last",
    ["Total,,96,96,96", "Grand total:,,96,96,96", ",,96,96,96", ",Sum,96,96,96", "Average,,48,48,48", "Max,,64,64,64"],
)
def test_a_row_of_totals_is_passed_over(tmp_path, last):
    with pytest.warns(TcschedWarning, match="line 4: passed over"):
        found = table(tmp_path, f"name,op,m,n,k\nfc1,dense,32,32,32\nfc2,dense,64,64,64\n{last}\n")
    assert found == ["dense:m=32,n=32,k=32", "dense:m=64,n=64,k=64"]


@pytest.mark.parametrize("label", ["Total MACs", "model total (all)", ""])
def test_so_it_is_in_a_table_that_names_no_operator(tmp_path, label):
    with pytest.warns(TcschedWarning, match="line 4: passed over"):
        assert len(table(tmp_path, f"name,m,n,k\na,32,32,32\nb,64,64,64\n{label},96,96,96\n")) == 2
    assert len(table(tmp_path, f"name,m,n,k\na,32,32,32\nb,64,64,64\n{label},96,96,8\n")) == 3


def test_a_row_that_only_looks_like_totals_is_read(tmp_path):
    assert len(table(tmp_path, "m,n,k\n32,32,32\n32,32,32\n64,64,64\n")) == 3
    assert len(table(tmp_path, "name,op,m,n,k\na,dense,32,32,32\nb,dense,32,32,32\nsum,dense,64,64,64\n")) == 3


@pytest.mark.parametrize("name", ['"first\nlayer"', '"\n# one, two\n\n""three"""', '"a\r\nb"', '5" wide'])
def test_a_quoted_line_break_is_read(tmp_path, name):
    assert table(tmp_path, f"name,m,n,k\n{name},8,16,24\nb,1,2,3\n") == ["dense:m=8,n=16,k=24", "dense:m=1,n=2,k=3"]


def test_lines_keep_their_numbers_after_a_quoted_line_break(tmp_path):
    with pytest.raises(Refused, match="line 4"):
        table(tmp_path, 'name,m,n,k\n"a\nb",8,16,24\n"c,1,2,3\nd,1,2,3\n')


@pytest.mark.parametrize(
    "command",
    [
        "log check /dev/zero",
        "explain /dev/zero --gpu a100",
        f"explain {SPEC} --gpu a100 --log /dev/zero",
        f"tune {SPEC} --gpu a100 --log new.jsonl --space /dev/zero",
        f"bench {SPEC} --gpu a100 --compare /dev/zero",
        "compile /dev/zero --gpu a100",
        "measure /dev/zero --out results",
        "run /dev/zero --inputs /dev/zero --outputs out.npz",
        "verify dense:m=16,n=16,k=2000000000 --gpu a100 --device emulator",
    ],
)
def test_what_has_no_end_is_refused(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert "Usage" not in capsys.readouterr().err


def test_a_check_beyond_a_memory_limit_is_refused():
    command = (
        'ulimit -v 16000000; exec "$0" -m tcsched verify dense:m=131072,n=131072,k=16 --gpu a100 --device emulator'
    )
    ended = subprocess.run(["bash", "-c", command, sys.executable], capture_output=True, text=True)
    assert (ended.returncode, "more memory than" in ended.stderr) == (2, True), ended.stderr


def npz(tmp_path, shape=(2, 3), patch=None):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(24))
    data = bytearray((tmp_path / "x.npz").read_bytes())
    if patch:  # a field of the central directory
        struct.pack_into("<H", data, data.index(b"PK\x01\x02") + patch[0], patch[1])
    (tmp_path / "x.npz").write_bytes(data)
    return tmp_path / "x.npz"


def test_an_npz_that_cannot_be_read_is_refused(tmp_path):
    assert read_tensors(npz(tmp_path))["x"].shape == (2, 3)
    for options, message in [
        ({"shape": (10**6, 10**7)}, "claims 40,000,000,000,000 bytes"),
        ({"patch": (10, 9)}, "compression method"),  # Deflate64
        ({"patch": (10, 12)}, "cannot read"),  # bzip2, which it is not
        ({"patch": (8, 1)}, "encrypted"),
    ]:
        with pytest.raises(Refused, match=message):
            read_tensors(npz(tmp_path, **options))


@pytest.mark.parametrize("header", [b"{'shape': (1,", b"{[1]: 2}", b"(" * 3000, b" 1\n2\n  3\n 4"])
def test_so_is_one_whose_header_does_not_parse(tmp_path, header):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", np.lib.format.magic(1, 0) + struct.pack("<H", len(header)) + header)
    with pytest.raises(Refused, match=r"not an \.npz file"):
        read_tensors(tmp_path / "x.npz")


@pytest.fixture
def signalled_inside_tvm(tmp_path, monkeypatch):
    def arrange(number):
        def inside(*_):
            kill = tvm.transform.module_pass(lambda *_: os.kill(os.getpid(), number), opt_level=0)
            kill(tvm.IRModule())

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(choice, "find_sites", inside)
        net = Net()
        model = net.model(net.op("Relu", net.input("x", np.ones(4, "float32"))))
        (tmp_path / "net.onnx").write_bytes(model.SerializeToString())

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield arrange
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_while_tvm_compiles_leaves_nothing(signalled_inside_tvm, number, status, capsys):
    signalled_inside_tvm(number)
    before = signal.getsignal(number)
    assert main(["compile", "net.onnx", "--gpu", "a100"]) == status
    assert "interrupted" in capsys.readouterr().err
    assert (list(Path().iterdir()), signal.getsignal(number)) == ([Path("net.onnx")], before)


def test_ctrl_c_reaches_a_caller_as_itself(signalled_inside_tvm):
    signalled_inside_tvm(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        tcsched.compile("net.onnx", "a100")
