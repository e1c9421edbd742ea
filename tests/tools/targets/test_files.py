"""Files of workloads read the same however they were saved, and what is unclear names its line."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._base.errors import Refused
from tcsched._workloads.files import MAX_FILE_BYTES, read_workload_file

DENSE = "dense:m=1280,n=1000,k=512,epilogue=bias+relu"
BATCHED = "batch_matmul:b=12,m=128,n=128,k=64,dtype=int8"
SPECS = f"{DENSE}\n{BATCHED}\n"
TABLE = "op,b,m,n,k,dtype,epilogue\ndense,,1280,1000,512,float16,bias+relu\nbatch_matmul,12,128,128,64,int8,\n"

SAME = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1 comment": lambda text: ("# café\n" + text).encode("latin-1"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n,,,\n"),
    "comments": lambda text: "# first\n" + text.replace("relu\n", "relu  # why, and more\n// dense:m=1,n=1,k=1\n"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Layers of our model, 2024,,\nExported on Monday\n" + text,
    "upper case": str.upper,
    "spaces": lambda text: text.replace(",", " , ").replace("=", " = ").replace("\n", " \n  "),
    "dtype aliases": lambda text: text.replace("float16", "half").replace("int8", "i8"),
    "no last line end": str.rstrip,
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "layers.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(str(workload), count) for workload, count in read_workload_file(path)]

    return read


@pytest.mark.parametrize("text", [SPECS, TABLE], ids=["specs", "table"])
@pytest.mark.parametrize("change", SAME)
def test_every_way_of_saving_reads_the_same(read, text, change):
    assert read(SAME[change](text)) == [(DENSE, 1), (BATCHED, 1)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'"{DENSE}",,\n', [(DENSE, 1)]),
        (f"Spec\n{DENSE}\n", [(DENSE, 1)]),
        (f'name,workload,count\nfc #1,"{DENSE}",3\n', [(DENSE, 3)]),
        ("K;M;N\n1.024;16.0;2 048\n", [("dense:m=16,n=2048,k=1024", 1)]),
        ('m,n,k,Transpose B\n"65,552",8,8,FALSE\n', [("dense:m=65552,n=8,k=8,transpose_b=0", 1)]),
        (
            "b,m,n,k\n2,8,8,8\nn,h,w,ci,co,kernel\n1,9,9,4,8,3\n",
            [("batch_matmul:b=2,m=8,n=8,k=8", 1), ("conv2d:n=1,h=9,w=9,ci=4,co=8,kernel=3x3", 1)],
        ),
    ],
)
def test_spreadsheet_forms(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m;n;k\n\n8;1.000;8\n", "line 3: n=1.000 may mean 1 or 1000"),
        ("m,n,k\n1,024,8,8\n", "line 2: it has 4 cells under 3 columns"),
        ("m,n,k\n8,8.5,8\n", "line 2: n needs a whole number"),
        ("m,n,k\n8,8,8\n#DIV/0!,8,8\n", "line 3: m needs a whole number"),
        ("m,n,k\n#####,8,8\n8,8,8\n", "line 2: m needs a whole number"),
        ("m,n,k,dtpye\n8,8,8,int8\n", "line 1: unknown column 'dtpye'. Did you mean 'dtype'"),
        ("m,n,k,M\n8,8,8,9\n", "line 1: the column 'm' stands twice"),
        ("8,8,8\nm,n,k\n8,8,8\n", "line 1: a row of numbers needs a header"),
        (f"dnese:m=8,n=8,k=8\n{DENSE}\n", "line 1: unknown operator 'dnese'. Did you mean 'dense'"),
        (f"dense m=8,n=8,k=8\n{DENSE}\n", "line 1: .* no colon"),
        (f"{DENSE}\nsome words\n", "line 2"),
        ("m,n,k,count\n8,8,8,0\n", "line 2: count needs a whole number"),
        (f'workload,dtype\n"{DENSE}",int8\n', "line 2: it gives both a whole spec and dtype"),
        ("dense:m=99999999999,n=8,k=8\n", "line 1: .* from 1 to 2,147"),
        ("m,n,k\n", "holds no workload"),
        (b"PK\x03\x04\0\0", "is not text"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(read, text, message):
    with pytest.raises(Refused, match=message):
        read(text)


def test_a_huge_file_is_refused_against_the_limit(read):
    with pytest.raises(Refused, match=f"the limit is {MAX_FILE_BYTES:,} bytes"):
        read(b"\n" * (MAX_FILE_BYTES + 1))


@settings(max_examples=150)
@given(st.sampled_from([SPECS, TABLE]), st.integers(0, 100), st.integers(0, 9), st.text('",;\n#=:x0 .é²', max_size=4))
def test_damage_gives_workloads_or_a_refusal(tmp_path, text, start, length, junk):
    path = tmp_path / "damaged.txt"
    path.write_text(text[:start] + junk + text[start + length :], encoding="utf-8")
    try:
        assert read_workload_file(path)
    except Refused as error:
        assert str(path) in str(error)
