"""Finds a kernel's barriers, waits, fences and bounds predicates, and removes one at a time."""

import re
from dataclasses import dataclass

_GUARD = r"(?:@!?%?\w+\s+)?"
_SYNCHRONIZATION = re.compile(
    rf"{_GUARD}(?<![\w.])(bar\.[\w.]+|barrier\.[\w.]+|fence\.[\w.:]+|wgmma\.fence[\w.]*|[\w.]+\.(?:wait|commit)_(?:group|all)[\w.]*"
    r"|tcgen05\.(?:commit|wait|fence|dealloc)[\w.:]*"
    r"|mbarrier\.(?:arrive|expect_tx)[\w.:]*|cp\.async\.mbarrier\.arrive[\w.:]*)[^;]*;"
)
_MBARRIER_WAIT = re.compile(r"(mbarrier\.(?:try|test)_wait)[\w.:]*\s+(%?\w+),[^;]*;")
_GROUP_WAIT = re.compile(r"([\w.]+\.wait_group[\w.]*)\s+(\d+);")
_GLOBAL_ACCESS = r"(?:(?:ld|st)\.global|cp\.async\.c[ag]|wmma\.(?:load|store)[\w.]*\.global)"
_GUARDED_ACCESS = re.compile(rf"@!?%?\w+\s+({_GLOBAL_ACCESS}[^;]*;)")
_LIMITED_COPY = re.compile(r"(cp\.async\.c[ag][\w.:]*\s+\[[^;\]]*\],\s*\[[^;\]]*\],\s*\d+),\s*[^;]+;")
_BRANCH = re.compile(r"@!?%\w+\s+bra(?:\.uni)?\s+([$\w]+);")
_END_OF_STRAIGHT_CODE = re.compile(r"\bbra\b|\bret;")
_SHARED_MEMORY_USE = r"[a-z][\w.]*\.shared[\w.:]*|wgmma\.mma_async"


@dataclass(frozen=True)
class Mutant:
    kind: str  # the opcode removed, "short " and the opcode for a wait that leaves one more group, or "bounds"
    start: int
    end: int
    replacement: str
    original: str

    @property
    def ptx(self):
        lines_lost = self.original.count("\n", self.start, self.end) - self.replacement.count("\n")
        return self.original[: self.start] + self.replacement + "\n" * lines_lost + self.original[self.end :]

    @property
    def line(self):
        return self.original.count("\n", 0, self.start) + 1

    def __str__(self):
        return f"{self.kind} at line {self.line}: {' '.join(self.original[self.start : self.end].split())}"


def _skips_a_global_access(ptx, branch):
    """Whether this jumps forward over straight code that touches global memory."""
    label = ptx.find(f"{branch[1]}:", branch.end())
    stop = _END_OF_STRAIGHT_CODE.search(ptx, branch.end())
    return label >= 0 and re.search(_GLOBAL_ACCESS, ptx[branch.end() : min(label, stop.start() if stop else label)])


def mutants(ptx):
    def replace(match, kind, replacement):
        return Mutant(kind, *match.span(), replacement, ptx)

    found = [replace(match, match[1], "") for match in _SYNCHRONIZATION.finditer(ptx)]
    found += [replace(match, match[1], f"mov.pred {match[2]}, 1;") for match in _MBARRIER_WAIT.finditer(ptx)]
    found += [replace(m, f"short {m[1]}", f"{m[1]} {int(m[2]) + 1};") for m in _GROUP_WAIT.finditer(ptx)]
    found += [replace(match, "bounds", match[1]) for match in _GUARDED_ACCESS.finditer(ptx)]
    found += [replace(match, "bounds", match[1] + ";") for match in _LIMITED_COPY.finditer(ptx)]
    found += [replace(match, "bounds", "") for match in _BRANCH.finditer(ptx) if _skips_a_global_access(ptx, match)]
    return sorted(found, key=lambda mutant: mutant.start)


def next_uses_of_shared_memory(mutant):
    """The opcodes with which the mutant's thread can next touch shared memory."""
    return next_opcodes(mutant, _SHARED_MEMORY_USE)


def next_opcodes(mutant, pattern):
    """Those that match and that the mutant's thread can reach first, on any path."""
    steps = re.compile(rf"(@!?%?\w+\s+)?\b(?:bra(?:\.uni)?\s+([$\w]+);|ret;|({pattern}))")
    ptx, found, starts, seen = mutant.original, set(), [mutant.end], set()
    while starts:
        start = starts.pop()
        seen.add(start)
        for step in steps.finditer(ptx, start):
            guard, label, use = step.groups()
            if label and (target := ptx.find(f"{label}:")) not in seen:
                starts.append(target)
            if use:
                found.add(use)
            if not guard:
                break
    return found
