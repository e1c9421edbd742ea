"""The parts of the public surface, and how today's facts are compared with the releases'."""

import functools
import re

from tests.release import command_surface, python_surface
from tests.release.support import RELEASES, manual_of

PARTS = {
    part.__name__: part
    for part in (
        python_surface.names,
        python_surface.kernels,
        python_surface.callbacks,
        python_surface.emulator,
        command_surface.options,
        command_surface.kernel_reports,
        command_surface.bench_reports,
        command_surface.model_reports,
        command_surface.exported_c,
    )
}
# Facts that were given up on purpose. The changelog has the upgrade step of each.
_CHANGED = {"kernel, mma: has 2 launches"}
_REQUIRES = ": requires "
_JSON_KEY = re.compile(r": (?:has )?(\.\S+)")
_CODE = re.compile(r"```.*?```|`[^`]*`", re.DOTALL)


def breaks(released, today):
    """Today may offer more than the release did, and require less, but not the other way round."""
    released, today = set(released), set(today)
    subjects = {fact.partition(": ")[0] for fact in released}
    lost = [f"no longer true: {fact}" for fact in released - today if _REQUIRES not in fact]
    required = [f"new: {fact}" for fact in today - released if fact.partition(_REQUIRES)[0] in subjects]
    return sorted(lost + required)


def breaks_of(part, today):
    today = list(today)
    files = [file for release in RELEASES if (file := release / "surface" / f"{part}.txt").exists()]
    assert files, part
    released = (filter(is_promised, file.read_text(encoding="utf-8").splitlines()) for file in files)
    return [each for facts in released for each in breaks(facts, today)]


def is_promised(fact):
    """A report's key is promised only if a manual names it. All of a benchmark's are, since users store that file."""
    if fact in _CHANGED:
        return False
    key = _JSON_KEY.search(fact)
    return not key or fact.startswith("bench: ") or set(re.findall(r"\w+", key[1])) <= _names_in_manuals()


@functools.cache
def _names_in_manuals():
    files = (file for release in RELEASES for file in manual_of(release).items())
    code = (text if name.endswith(".py") else " ".join(_CODE.findall(text)) for name, text in files)
    return set(re.findall(r"\w+", " ".join(code)))
