"""What a model, a log, a table or a space says is read exactly, or refused by its line, and is printed as text."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._kernels.configs.space_files import load_spaces
from tcsched._tools.cli.main import main
from tcsched._workloads.files import read_workload_file
from tests.compiler.frontend.support import Net, normal
from tests.search.log.records import config, record, write

# It sets the window's title, clears the screen in two ways, rings, and turns the text round.
NAME = "a\x1b]0;title\x07\x1b[2J\x9b2J\r\u202eb"


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def assert_is_text(text):
    assert "title" in text
    assert text.replace("\n", "").isprintable()


def printed(capsys, *args, status=0):
    assert main(list(args)) == status
    return "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_models_names_command_no_terminal(capsys):
    net = Net()
    x = net.input(f"x{NAME}", normal(2, 3), [NAME, 3])
    net.nodes.append(onnx.helper.make_node("Relu", [x], [f"y{NAME}"], name=NAME))
    onnx.save(net.model(f"y{NAME}"), "net.onnx")
    np.savez("in.npz", **net.feeds)
    assert_is_text(printed(capsys, "compile", "net.onnx", "--gpu", "a100", status=2))
    assert_is_text(printed(capsys, "compile", "net.onnx", "--gpu", "a100", "--shape", f"{x}=nx3", "-v", "-o", "n.so"))
    assert_is_text(printed(capsys, "run", "n.so", "--inputs", "in.npz", "--outputs", "o.npz", "--device", "emulator"))
    assert list(np.load("o.npz")) == [f"y{NAME}"]
    files = [f"results.{suffix}" for suffix in ("csv", "md", "html", "json")]
    assert_is_text(printed(capsys, "bench", "n.so", "-v", *(f"--output={file}" for file in files)))
    for file in files:
        assert_is_text(Path(file).read_bytes().decode())


@pytest.mark.parametrize(("verb", "status"), [("show", 0), ("best", 0), ("check", 1)])
def test_a_logs_text_commands_no_terminal(capsys, verb, status):
    records = record(gpu=NAME, arch="sm_80"), record(status="wrong", detail=NAME), record(config(**{NAME: 1}))
    assert_is_text(printed(capsys, "log", verb, str(write(Path(f"{NAME}.jsonl"), *records)), status=status))


def test_no_command_prints_past_the_escaping():
    commands = Path(tcsched.__file__).parent.joinpath("_tools", "cli").glob("*.py")
    assert [file.name for file in commands if "click.echo(" in file.read_text()] == ["common.py"]


def test_log_best_names_the_records_that_it_cannot_use(capsys):
    later = record(config(template="later"), 1e-9), record(workload="fft:n=8")
    write(Path("log.jsonl"), record(), *later, record(gpu="rtx4090"))
    assert main(["log", "best", "log.jsonl", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["best"][0]["config"] == config()
    assert "passed over line 2: unknown template 'later'" in err and "lists 1 more" in err
    assert "passed over" not in printed(capsys, "log", "best", "log.jsonl", "--gpu", "rtx4090")


def rows_of(cell):
    Path("table.csv").write_text(f"m;n;k\n{cell};8;8\n")
    return read_workload_file(Path("table.csv"))[0][0].m


def test_scientific_notation_is_read_if_it_has_every_digit():
    cells = {"6.4E+01": 64, "6,40E+01": 64, "1.024e3": 1024, "8E+00": 8, "1.0000E+03": 1000}
    assert {cell: rows_of(cell) for cell in cells} == cells
    for cell in ("1.6E+04", "1.02E+03", "1e3", "6.45E+01", "9E+99", "6.4E-01"):
        with pytest.raises(Refused, match=r"line 2: m\b"):
            rows_of(cell)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("block_m = " + "[" * 5000 + "]" * 5000, "nested more than 8 deep"),
        ("block_m = " + "{a=" * 5000 + "1" + "}" * 5000, "nested more than 8 deep"),
        ("block_m" + ".a" * 50000 + " = 1", "nested more than 8 deep"),
        ("[space" + '."a"' * 50000 + "]", "nested more than 8 deep"),
        ("block_m = " + "1" * 5000, "has a number that is far too long"),
        ("block_m = 0x" + "f" * 5000, "has a number that is far too long"),
    ],
    ids=["arrays", "tables", "key", "header", "decimal", "hexadecimal"],
)
def test_a_space_that_would_overwhelm_the_parser_is_refused_by_its_line(line, words):
    head = 'template = "mma"  # ' + "[{." * 20 + "\n[space]\n"
    Path("space.toml").write_text(head + "block_m = [64]\n")
    assert load_spaces("space.toml")[0].values["float16"]["block_m"] == (64,)
    Path("space.toml").write_text(head + line)
    with pytest.raises(Refused, match=f"line 3 (is )?{words}"):
        load_spaces("space.toml")
