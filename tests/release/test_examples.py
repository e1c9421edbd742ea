"""The examples and tutorials of each release's manual run against today's code."""

import ast
from pathlib import Path

import pytest

from tests.examples import DOWNLOADING, ROOT, pages_of, read, run, script_of, tutorials_of
from tests.release.support import RELEASES, manual_of


def program_of(name, text):
    return text if name.endswith(".py") else script_of(text)


def released_programs():
    """Each once, and none that is also today's, which tests/test_docs.py runs. Comments and blank lines may differ."""
    today = (program_of(file.name, read(file)) for file in (*pages_of(ROOT), *tutorials_of(ROOT)))
    seen = {ast.dump(ast.parse(program)) for program in ("", *today)}
    for release in reversed(RELEASES):
        for name, text in manual_of(release).items():
            program = program_of(name, text)
            if (code := ast.dump(ast.parse(program))) not in seen:
                seen.add(code)
                mark = pytest.mark.full if Path(name).name in DOWNLOADING else pytest.mark.slow
                yield pytest.param(program, id=f"{release.name}/{name}", marks=mark)


@pytest.mark.parametrize("program", list(released_programs()))
def test_a_released_example_runs(program, tmp_path):
    (tmp_path / "example.py").write_text(program, encoding="utf-8")
    child = run(tmp_path / "example.py", tmp_path)
    assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-4000:]
