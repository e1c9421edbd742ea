"""The `tcsched` command of another environment."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, Refused
from tcsched._base.version import VERSION
from tcsched.relay._settings import logger

# These would lead the other environment to this one's Python packages or TVM.
_OURS_ONLY = ("PYTHONPATH", "PYTHONHOME", "TVM_HOME", "TVM_LIBRARY_PATH")
_EXIT_REFUSED = 2


class Command:
    def __init__(
        self, command: str | os.PathLike[str] | Sequence[str] | None, log: Path | None, cuda: int | None = None
    ) -> None:
        command = command or _on_path()
        program, *rest = [os.fspath(command)] if isinstance(command, str | os.PathLike) else map(str, command)
        self._words = [str(Path(shutil.which(program) or program).absolute()), *rest]
        self._options = [f"--{key}={value}" for key, value in {"log": log, "cuda": cuda}.items() if value is not None]
        answer = self._run("--version")
        if answer.stdout.split()[-1:] != [VERSION]:
            said = (answer.stdout + answer.stderr).strip()[-300:]
            raise Refused(f"{self._words[0]} must be tcsched {VERSION}, as in this environment, but it said: {said}")

    def export(self, specs: Sequence[str], gpu: str, name: str) -> tuple[str, list[dict[str, Any]]]:
        """One C file that needs no header, and the report's entry for each spec."""
        with tempfile.TemporaryDirectory(prefix="tcsched-") as folder:
            options = [f"--gpu={gpu}", *self._options, f"--name={name}", f"--output={folder}", "--json"]
            answer = self._run("export", *specs, *options)
            if answer.returncode:
                kind = Refused if answer.returncode == _EXIT_REFUSED else Failed
                raise kind(f"{self._words[0]} export gave no kernels. {answer.stderr.strip()[-2000:]}")
            for warning in re.findall(r"^tcsched: warning: (.*)", answer.stderr, re.MULTILINE):
                logger.warning("%s", warning)
            report = json.loads(answer.stdout)
            header, source = (Path(report[part]).read_text(encoding="utf-8") for part in ("header", "source"))
        return source.replace(f'#include "{name}.h"', header), report["kernels"]

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run([*self._words, *arguments], env=_environment(), capture_output=True, text=True)
        except OSError as error:
            raise Refused(f"cannot run the command {self._words[0]}: {error.strerror}.") from None


def _on_path() -> str:
    """This environment has a `tcsched` script too, which cannot build anything."""
    own = Path(sysconfig.get_path("scripts")).resolve()
    others = [folder for folder in os.get_exec_path() if Path(folder).resolve() != own]
    if found := shutil.which("tcsched", path=os.pathsep.join(others)):
        return found
    raise Refused(
        "no other environment's tcsched is on PATH. Install tcsched with its dependencies in an environment of its "
        "own, and pass command='THAT_ENVIRONMENT/bin/tcsched'."
    )


def _environment() -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if key not in _OURS_ONLY}
    if folders := environment.get("LD_LIBRARY_PATH"):
        without_tvm = (folder for folder in folders.split(os.pathsep) if not any(Path(folder).glob("libtvm*.so")))
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(without_tvm)
    return environment
