"""Running a manual's examples.

A page's ```python blocks share one namespace. Each `$ tcsched ...` line of a ```console block runs in a shell between
them, and must succeed, unless the line below it shows an error (`tcsched: ...`). All run in a scratch folder, no GPU.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
DOWNLOADING = ("demo.py", "generate_text.py")  # `make demo` and the full tests run these tutorials

BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ (tcsched(?:.*\\\n)*.*)\n(tcsched: )?", re.MULTILINE)


def pages_of(checkout):
    pages = [checkout / "README.md", checkout / "tuning_logs" / "README.md", *sorted((checkout / "docs").glob("*.md"))]
    return [page for page in pages if page.exists()]


def tutorials_of(checkout):
    return sorted((checkout / "tutorials").glob("*.py"))


def script_of(page):
    """The page's examples as one program, each on the line that it has in the page."""
    lines = []

    def put(text, at):
        lines.extend([""] * (at - len(lines)) + text.splitlines())

    for block in BLOCK.finditer(page):
        start, body = page.count("\n", 0, block.start(3)), textwrap.dedent(block[3])
        if block[2] == "python":
            put(body, start)
        for command in _COMMAND.finditer(body) if block[2] == "console" else ():
            status = f"__import__('subprocess').run({command[1]!r}, shell=True).returncode"
            put(f"assert {status} in {(1, 2) if command[2] else (0,)}", start + body.count("\n", 0, command.start()))
    return "\n".join(lines)


def run(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    if "torch" not in read(script):
        # PyTorch is optional, so such an example must work without it. TVM also loads in a fraction of the time.
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )


def run_page(text, folder):
    (folder / "page.py").write_text(script_of(text), encoding="utf-8")
    return run(folder / "page.py", folder)


def read(path):
    return path.read_text(encoding="utf-8")
