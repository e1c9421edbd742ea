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
_CLUSTER_BARRIER = re.compile(r"barrier\.cluster\.arrive[\w.]*;((?s:.*?))barrier\.cluster\.wait[\w.]*;")
_ORDERED_ACCESS = re.compile(r"(\b(?:atom|red|ld|st)\.(?:\w+\.)*?)(?:acq_rel|acquire|release)\b")
_GPU_FENCE = re.compile(r"\b(?:fence\.(?:\w+\.)?gpu|membar\.gl);")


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

    @property
    def function(self):
        return re.findall(r"\.entry (\w+)", self.original[: self.start])[-1]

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


def mutants_between_blocks(ptx):
    """Each drops both halves of a cluster barrier, a fence or an mbarrier's wait, or makes an access relaxed."""
    changes = [
        ("cluster barrier", _CLUSTER_BARRIER, r"\1"),
        ("relaxed", _ORDERED_ACCESS, r"\1relaxed"),
        ("fence", _GPU_FENCE, ""),
        ("wait", _MBARRIER_WAIT, r"mov.pred \2, 1;"),
    ]
    return [
        Mutant(kind, *match.span(), match.expand(replacement), ptx)
        for kind, pattern, replacement in changes
        for match in pattern.finditer(ptx)
    ]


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
            if label:  # inline assembly repeats its labels, and jumps back to the nearest
                target = max(ptx.rfind(f"{label}:", 0, step.start()), ptx.find(f"{label}:"))
                starts += {target} - seen
            if use:
                found.add(use)
            if not guard:
                break
    return found
