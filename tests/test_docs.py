"""The examples of the README and the docs run as they stand, the tutorials run, and the references are complete."""

import re

import click
import pytest

import tcsched
from tcsched._tools.cli.main import cli
from tests.examples import BLOCK, DOWNLOADING, ROOT, pages_of, read, run, run_page, script_of, tutorials_of

PAGES = pages_of(ROOT)
TUTORIALS = [path for path in tutorials_of(ROOT) if path.name not in DOWNLOADING]


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(read(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    child = run_page(read(page), tmp_path)
    assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.name)
def test_tutorial_runs(tutorial, tmp_path):
    child = run(tutorial, tmp_path)
    assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-4000:]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("```python\na = 1\n```\n\n```sh\nfalse\n```\n```python\nassert a == 2\n```\n", 9),
        ("```console\n$ tcsched \\\n  --version\n$ tcsched nonsense\n```\n", 4),
        ("```console\n$ tcsched nonsense\ntcsched: no\n$ tcsched --version\ntcsched: no\n```\n", 4),
    ],
)
def test_a_wrong_example_fails_at_its_line(text, line, tmp_path):
    assert f'page.py", line {line},' in run_page(text, tmp_path).stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", read(page)))
        for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_every_command_and_option_is_documented():
    shared, *sections = re.split(r"^## `tcsched ", read(ROOT / "docs" / "command-line.md"), flags=re.MULTILINE)
    documented = {section.partition("`")[0]: shared + section for section in sections}
    context, missing = click.Context(cli), []
    for name in cli.list_commands(context):
        command = cli.get_command(context, name)
        parts = getattr(command, "commands", {})
        options = [option for one in (command, *parts.values()) for option in one.params]
        words = [*parts, *(word for option in options if isinstance(option, click.Option) for word in option.opts)]
        missing += [f"{name} {word}" for word in words if not re.search(rf"[` ]{word}\b", documented.get(name, ""))]
    assert not missing


def test_every_public_name_is_documented():
    page, names = read(ROOT / "docs" / "python-api.md"), []
    for name in tcsched.__all__:
        names += [f"{name}.{member}" for member in getattr(getattr(tcsched, name), "__all__", ())] or [name]
    assert not [name for name in names if not re.search(rf"`(tcsched\.)?{re.escape(name)}\b", page)]
