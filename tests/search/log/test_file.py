import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcsched._base.errors import Refused, TcschedWarning
from tcsched._search.log.append import append_records, create_log
from tcsched._search.log.read import open_log, read_log
from tcsched._search.log.record import BadRecord, record_from_json
from tcsched._workloads.spec import as_workload
from tests.search.log.records import SPEC, config, record, write

SAMPLE = Path(__file__).parent / "data" / "format-1.jsonl"
ROOT = Path(__file__).parents[3]


def contents(log):
    return [one._replace(line=0) for one in log.records]


def test_a_record_reads_back_as_it_was_written(tmp_path):
    written = [
        record(spread=0.02, samples=9, date="2026-01-01T00:00:00Z", versions={"tvm": "1"}),
        record(status="wrong"),
    ]
    append_records(tmp_path / "log", written)
    assert contents(read_log(tmp_path / "log")) == written


def test_the_first_format_stays_readable():
    log = read_log(SAMPLE)
    assert [(one.gpu, one.status, one.seconds) for one in log.records] == [
        ("a100", "ok", 4.58e-06),
        ("a100", "spill", None),
        ("t4", "ok", 1.9e-05),
    ]
    assert log.records[2].config["fragment_m"] == 16


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: b"\0\0\xfe\xff" + text.encode("utf-32-be"),
        lambda text: bytes(400) + b"\n" + text.encode(),  # a power cut during the first write
        lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
        lambda text: text.rstrip().encode(),
        lambda text: ("\n# tuned on Monday\n  \n// again\n" + text.replace("\n", "  # kept\n\n")).encode(),
        lambda text: text.replace("{", "\t{ ").replace('":', '" : ').replace('"a100"', '" a100 "').encode(),
        lambda text: text.replace('"status":"ok"', '"Status":"OK"').replace('"mma"', '"MMA"').encode(),
        lambda text: text.replace('"block_m"', '" BLOCK_M"').replace('"a100"', '"A100"').encode(),
        lambda text: text.replace('"stages":3', '"stages":"3"').replace('"format":1', '"format":1.0').encode(),
        lambda text: text.replace('"format":1', '"note":"mine","format":1').encode(),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "log").write_bytes(saved(SAMPLE.read_text()))
    log = read_log(tmp_path / "log")
    assert (contents(log), log.bad_lines) == (contents(read_log(SAMPLE)), [])


def test_a_workload_is_found_however_its_spec_is_spelt(tmp_path):
    spellings = [SPEC, "DENSE: K = 256, m=256 ,n=0256, dtype=float16, transpose_b=1"]
    others = [
        f"{SPEC},transpose_b=0",
        f"{SPEC},epilogue=bias",
        "dense:m=256,n=256,k=128",
        "future_op:m=256,n=256,k=256",
    ]
    log = read_log(write(tmp_path / "log", *(record(workload=spec) for spec in spellings + others)))
    assert [one.line for one in log.records_of(as_workload(SPEC))] == [1, 2]


def test_a_torn_line_is_named_and_the_next_record_starts_a_new_line(tmp_path):
    path = write(tmp_path / "log", record(config(32)), record(config(64)))
    path.write_text(path.read_text()[:-90])
    append_records(path, [record(config(128))])
    with pytest.warns(TcschedWarning, match="line 2: it is cut short"):
        log = open_log(path)
    assert [(one.line, one.config["block_m"]) for one in log.records] == [(1, 32), (3, 128)]


def test_a_log_cut_anywhere_keeps_its_whole_records(tmp_path):
    data, path = write(tmp_path / "whole", record(config(32)), record(config(64))).read_bytes(), tmp_path / "cut"
    for size in range(len(data)):
        path.write_bytes(data[:size])
        assert len(read_log(path).records) == data[: size + 1].count(b"\n")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


@given(
    st.sampled_from(sorted(set(record(spread=0.1, samples=3, detail="x", date="x").to_json()) - {"format"})),
    JSON_VALUES,
)
def test_any_value_in_any_field_gives_a_sound_record_or_a_reason(key, value):
    try:
        read = record_from_json({**record().to_json(), key: value})
    except BadRecord as error:
        assert str(error).startswith("it")
    else:
        assert read.seconds is None or read.seconds > 0
        assert record_from_json(json.loads(read.to_line())) == read


def test_a_newer_format_is_refused_with_the_way_out(tmp_path):
    path = write(tmp_path / "log", record(), json.dumps({"format": 2, "shape": "new"}))
    with pytest.raises(Refused, match=r"line 2: it has format 2, .* reads format 1\. Upgrade"):
        open_log(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "there is no log"), ("dense:m=1,n=2,k=3", "not a tuning log"), ('{"input":[],"result":[]}', "AutoTVM")],
)
def test_what_is_no_log_is_refused(tmp_path, content, words):
    if content:
        write(tmp_path / "log", content)
    with pytest.raises(Refused, match=words):
        open_log(tmp_path / "log")


def test_an_empty_log_is_a_log_and_a_changed_one_is_read_again(tmp_path):
    create_log(path := tmp_path / "new" / "log")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert open_log(path).records == []
        append_records(path, [record()])
        assert len(open_log(path).records) == 1


def test_nothing_is_appended_to_a_utf16_log(tmp_path):
    (tmp_path / "log").write_text(SAMPLE.read_text(), encoding="utf-16")
    with pytest.raises(Refused, match="UTF-16"):
        create_log(tmp_path / "log")


WRITER = """
import resource, signal, sys
from pathlib import Path
from tcsched._search.log.append import append_records
from tcsched._search.log.record import Record
path, name, count, limit = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
if limit:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
for index in range(count):
    record = Record("w", name, "sm_80", {"template": "mma"}, index, None, "measured", "wrong", None, detail="x" * 5000)
    append_records(path, [record])
    print(index, flush=True)
"""


def writer(path, name, count, limit=0):
    command = [sys.executable, "-c", WRITER, path, name, str(count), str(limit)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)


def test_writers_that_share_a_log_lose_nothing(tmp_path):
    for process in [writer(tmp_path / "log", name, 60) for name in "abc"]:
        process.communicate()
    log = read_log(tmp_path / "log")
    assert log.bad_lines == []
    assert sorted((one.gpu, one.template_version) for one in log.records) == [(n, i) for n in "abc" for i in range(60)]


def test_a_killed_writer_loses_no_finished_record_and_leaves_no_lock(tmp_path):
    process = writer(tmp_path / "log", "a", 10**6)
    finished = [process.stdout.readline() for _ in range(20)]
    process.send_signal(signal.SIGKILL)
    finished += process.stdout.readlines()
    process.communicate()
    append_records(tmp_path / "log", [record()])
    records = read_log(tmp_path / "log").records
    assert [one.template_version for one in records[: len(finished)]] == list(map(int, finished))
    assert records[-1].workload == SPEC


def test_a_full_disk_leaves_the_log_whole_and_prints_the_record_that_did_not_fit(tmp_path):
    finished, errors = writer(tmp_path / "log", "a", 10, limit=12_000).communicate()
    log = read_log(tmp_path / "log")
    assert (finished.split(), len(log.records), log.bad_lines) == (["0", "1"], 2, [])
    assert "Its earlier records are safe" in errors
    assert record_from_json(json.loads(errors.splitlines()[-1])).template_version == 2
