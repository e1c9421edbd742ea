import json

import pytest

from tcsched._search.log.audit import problems_of, series_of
from tcsched._search.log.plot import best_so_far
from tcsched._search.log.read import read_log, shipped_logs
from tcsched._tools.cli.main import main
from tests.search.log.records import SPEC, config, lines, record, write

OTHER = "dense:m=64,n=64,k=64"


@pytest.fixture
def log(tmp_path):
    return write(
        tmp_path / "log.jsonl",
        record(config(32), 3e-5),
        record(config(64), status="wrong", detail="7 outputs"),
        record(config(128), 2e-5),
        record(config(32, stages=3), 1e-9, origin="estimated"),
        record(config(32), 1e-6, gpu="rtx4090"),
        record(config(32), workload=OTHER, status="spill"),
    )


def run(capsys, *args, status=0):
    assert main(["log", *map(str, args), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_show_lists_and_filters(capsys, log):
    def shown(*options):
        return [row["line"] for row in run(capsys, "show", log, *options)["records"]]

    assert shown() == [1, 2, 3, 4, 5, 6]
    assert shown("--gpu", "RTX 4090") == shown("--gpu", "sm_89") == [5]
    assert shown("--workload", "dense:k=64,n=64,m=64") == [6]


def test_best_names_the_record_that_is_used_on_each_gpu(capsys, log):
    rows = run(capsys, "best", log)["best"]
    assert [(row["workload"], row["gpu"], row["config"], row["seconds"]) for row in rows] == [
        (SPEC, "a100", config(128), 2e-5),
        (SPEC, "rtx4090", config(32), 1e-6),
        (OTHER, "a100", None, None),
    ]


@pytest.mark.parametrize(("verb", "words"), [("show", "7 outputs"), ("best", "20.0 µs"), ("check", "0 problems")])
def test_text_output(capsys, log, verb, words):
    assert main(["log", verb, str(log)]) == 0
    assert words in capsys.readouterr().out


def test_merge_adds_only_what_is_new_and_changes_no_source(capsys, log, tmp_path):
    before = log.read_bytes()
    (tmp_path / "results").mkdir()
    respelt = record(config(32), 3e-5, workload="dense:k=256,n=256,m=256")
    write(tmp_path / "results" / "records.jsonl", respelt, record(config(32), 3.1e-5), '{"format":1,"wor')
    merged = tmp_path / "all.jsonl"
    counts = run(capsys, "merge", log, tmp_path / "results", "-o", merged)
    assert (counts["added"], counts["duplicates"], counts["bad_lines"]) == (7, 1, 1)
    assert lines(merged) == [*lines(log), record(config(32), 3.1e-5).to_json()]
    assert run(capsys, "merge", log, merged, "-o", merged)["added"] == 0
    assert log.read_bytes() == before


def test_merge_writes_nothing_if_a_source_is_missing_or_the_target_is_no_log(capsys, log, tmp_path):
    run(capsys, "merge", log, tmp_path / "missing", "-o", tmp_path / "all", status=2)
    assert not (tmp_path / "all").exists()
    run(capsys, "merge", log, "-o", write(tmp_path / "notes", "my notes"), status=2)
    assert (tmp_path / "notes").read_text() == "my notes\n"


def test_check_names_each_line_that_cannot_be_used(capsys, tmp_path):
    path = write(
        tmp_path / "log",
        record(),
        record(template_version=0),
        record(config(block_k=24)),
        record(workload=f"{SPEC},dtype=float32"),
        record(workload="pool:n=1"),
        record(arch="sm_61"),
        record(arch="sm_86"),
        record(config(template="future")),
        record().to_line()[:50],
    )
    report = run(capsys, "check", path, status=1)
    words = ["block_k=24", "float32", "unknown operator", "sm_61", "a100 is sm_80", "unknown template", "cut short"]
    assert [problem["line"] for problem in report["problems"]] == list(range(3, 10))
    assert all(word in problem["reason"] for word, problem in zip(words, report["problems"], strict=True))
    assert report["on_older_templates"] == 1


def test_a_torn_line_is_one_plain_warning(capsys, tmp_path):
    path = write(tmp_path / "log", record(), record().to_line()[:50])
    assert main(["log", "best", str(path)]) == 0
    assert capsys.readouterr().err == f"tcsched: warning: {path}: skipped line 2: it is cut short.\n"


def test_the_plot_follows_the_best_measurement_and_ignores_estimates(capsys, log, tmp_path):
    assert best_so_far(series_of(read_log(log))[0]) == ("measured", [3e-5, 3e-5, 2e-5])
    run(capsys, "show", log, "--plot", tmp_path / "plot.svg")
    assert "best measured time" in (tmp_path / "plot.svg").read_text()
    assert ".png" in run(capsys, "show", log, "--plot", log, status=2)["error"]


def test_shipped_logs_are_sound_and_name_the_device_of_any_measurement():
    gpus = {"t4", "a100", "rtx4090", "h100", "b200"}
    assert {log.path.stem for log in shipped_logs()} >= gpus, "run `make tuning-logs`"
    for log in shipped_logs():
        assert problems_of(log)[0] == []
        assert all("device" in one.versions for one in log.records if one.origin == "measured")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_nothing_is_appended_to_a_log_in_a_wide_encoding(capsys, log, tmp_path, encoding):
    wide, before = tmp_path / "wide.jsonl", f"\ufeff{record(workload=OTHER).to_line()}\n".encode(encoding)
    wide.write_bytes(before)
    assert encoding[:6].upper() in run(capsys, "merge", log, "-o", wide, status=2)["error"]
    assert wide.read_bytes() == before


def test_a_long_log_is_shown_whole_in_aligned_columns(capsys, tmp_path):
    records = [record()] * 1500 + [record(status="build", detail="two\nlines")]
    assert main(["log", "show", str(write(tmp_path / "log", *records))]) == 0
    header, _, *rows = capsys.readouterr().out.splitlines()
    assert [int(row.split()[0]) for row in rows] == list(range(1, 1502))
    assert {row.index(SPEC) for row in rows} == {header.index("workload")}
    assert rows[-1].endswith("two lines")
