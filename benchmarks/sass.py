"""Instruction counts of the tensor-core main loop in a cubin: static counts for one trip of one warp, not speed.

python -m benchmarks.sass dense:m=4096,n=4096,k=4096 --gpu a100 --config '{"template": "wmma"}' [--dump]
"""

import importlib.metadata
import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

import tcsched

MMA_FAMILIES = ("HMMA", "IMMA", "HGMMA", "IGMMA", "UTCHMMA", "UTCIMMA")

_LINE = re.compile(r"\s+/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);")
_CONTROL_WORD = re.compile(r"^\s+/\* (0x[0-9a-f]{16}) \*/$", re.MULTILINE)  # an instruction's upper half
_STALL_SHIFT = 41
_USAGE = re.compile(r"Function (?P<name>\S+):\s+REG:(?P<registers>\d+) STACK:(?P<stack>\d+)")


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    opcode: str
    operands: str

    @property
    def family(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_mma(self) -> bool:
        return self.family in MMA_FAMILIES

    def __str__(self) -> str:
        return f"{self.address:05x} {self.guard:>6} {self.opcode} {self.operands}"


@dataclass(frozen=True)
class KernelCounts:
    name: str
    registers: int
    stack_bytes: int
    instructions: tuple[Instruction, ...]
    loop: tuple[Instruction, ...]  # empty if no loop holds an MMA, as when the compiler unrolled a short one

    @property
    def families(self) -> Counter[str]:
        return Counter(instruction.family for instruction in self.loop)

    @property
    def mmas(self) -> int:
        return _count_mmas(self.loop)

    @property
    def others(self) -> int:
        return len(self.loop) - self.mmas

    @property
    def other_per_mma(self) -> float:
        return self.others / self.mmas if self.loop else float("nan")

    @property
    def barriers(self) -> int:
        return self.families["BAR"]

    @property
    def local_accesses(self) -> int:
        """Loads and stores of local memory anywhere in the kernel, which is where spills go."""
        return sum(instruction.family in ("LDL", "STL") for instruction in self.instructions)

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.other_per_mma:.3f} other instructions per MMA ({self.others} to {self.mmas}), "
            f"{self.barriers} barriers, {self.registers} registers, {self.stack_bytes} stack bytes, "
            f"{self.local_accesses} local accesses, {len(self.instructions)} instructions in all\n  "
            + ", ".join(f"{family} {count}" for family, count in self.families.most_common())
        )


def count_cubin(cubin: bytes, wanted: str | None = None) -> KernelCounts:
    """The counts of the cubin's kernel of that name, or else of the one that has the most MMA instructions."""
    listing = _cuobjdump(cubin)
    usage = {match["name"]: match for match in _USAGE.finditer(listing)}
    kernels = []
    for section in listing.split("Function : ")[1:]:
        name = section.split(maxsplit=1)[0]
        instructions = parse_instructions(section)
        registers, stack = int(usage[name]["registers"]), int(usage[name]["stack"])
        kernels.append(KernelCounts(name, registers, stack, instructions, main_loop(instructions)))
    return max(kernels, key=lambda kernel: (kernel.name == wanted, _count_mmas(kernel.instructions)))


def stall_cycles(cubin: bytes) -> int:
    """The cycles that ptxas makes a warp wait after its instructions, summed. Waits for memory are not among them."""
    return sum(int(word, 16) >> _STALL_SHIFT & 0xF for word in _CONTROL_WORD.findall(_cuobjdump(cubin)))


def parse_instructions(listing: str) -> tuple[Instruction, ...]:
    matches = filter(None, map(_LINE.match, listing.splitlines()))
    return tuple(
        Instruction(int(line["address"], 16), (line["guard"] or "").strip(), line["opcode"], line["operands"].strip())
        for line in matches
    )


def main_loop(instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Of the innermost loops that hold an MMA, the one that holds most."""
    return max(innermost_loops(instructions, _count_mmas), key=_count_mmas, default=())


def innermost_loops(
    instructions: Sequence[Instruction], is_wanted: Callable[[Sequence[Instruction]], object]
) -> list[tuple[Instruction, ...]]:
    """The wanted loops that hold no other wanted one. A loop is the span of a backward branch."""
    loop_ends = {}
    for position, branch in enumerate(instructions):
        target = re.search(r"0x[0-9a-f]+$", branch.operands)
        start = int(target[0], 16) if branch.family == "BRA" and target else branch.address
        if start < branch.address and not _returns_from_wait(instructions, position):
            loop_ends[start] = branch.address
    bodies = [tuple(i for i in instructions if start <= i.address <= end) for start, end in loop_ends.items()]
    bodies = [body for body in bodies if is_wanted(body)]
    return [body for body in bodies if not any(set(other) < set(body) for other in bodies)]


def _returns_from_wait(instructions: Sequence[Instruction], position: int) -> bool:
    """ptxas moves an mbarrier's retry loop out of line. The jump back from it follows the retry's own branch."""
    before = instructions[max(position - 4, 0) : position]
    is_after_retry = bool(before) and before[-1].family == "BRA" and any("TRYWAIT" in i.opcode for i in before)
    return is_after_retry and not instructions[position].guard


def _count_mmas(instructions: Sequence[Instruction]) -> int:
    return sum(instruction.is_mma for instruction in instructions)


def _cuobjdump(cubin: bytes) -> str:
    # cuobjdump looks for nvdisasm on the PATH.
    environment = {**os.environ, "PATH": str(_wheel_tool("nvdisasm").parent)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(_wheel_tool("cuobjdump")), "--dump-resource-usage", "--dump-sass", file.name]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def _wheel_tool(name: str) -> Path:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or ()
    return next(Path(str(file.locate())) for file in files if file.name == name)


@click.command(help=__doc__)
@click.argument("spec")
@click.option("--gpu", default="a100", show_default=True)
@click.option("--config", default="{}", help="A whole or partial config, as JSON.")
@click.option("--dump", is_flag=True, help="Print the main loop too.")
def main(spec: str, gpu: str, config: str, dump: bool) -> None:
    try:
        kernel = tcsched.build(spec, gpu=gpu, config=json.loads(config))
    except (tcsched.TcschedError, json.JSONDecodeError) as error:
        raise click.UsageError(str(error)) from None
    counts = count_cubin(kernel.cubin)
    if dump:
        click.echo("\n".join(map(str, counts.loop)))
    click.echo(f"{kernel.config}\n{counts}")


if __name__ == "__main__":
    main()
