"""One instruction as written. Decoders take its modifiers one by one, and any left over is an error."""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from tcsched.emulator._ptx.syntax import NAME, Malformed

if TYPE_CHECKING:
    from tcsched.emulator._ptx.builder import Builder

_INSTRUCTION = re.compile(rf"(?:@(!?)\s*({NAME})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*\)|[^,\[\]{}()]+")


class Instruction:
    def __init__(self, text: str) -> None:
        match = _INSTRUCTION.fullmatch(text)
        if not match:
            raise Malformed("not an instruction")
        self.negated, self.guard, self.opcode = bool(match[1]), match[2], match[3]
        words: list[str] = self.opcode.split(".")
        self.name, self.modifiers = words[0], words[1:]
        packed = "".join(match[4].split())
        self.operands: list[str] = _OPERAND.findall(packed)
        if ",".join(self.operands) != packed:
            raise Malformed("cannot read the operands")

    def take(self, *choices: str) -> str:
        """Removes and returns the first modifier that is among the choices, or returns ""."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        left = f", not .{'.'.join(self.modifiers)}" if self.modifiers else ""
        raise Malformed(f"{self.name} is supported with .{' or .'.join(choices)}{left}")

    def need_all(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.need(modifier)

    def ignore(self, hints: Collection[str]) -> None:
        """Drops modifiers that cannot change a result, such as cache hints."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in hints]

    def expect(self, least: int, most: int | None = None) -> list[str]:
        """The operands, padded with "" up to `most`."""
        most = least if most is None else most
        if not least <= len(self.operands) <= most:
            wanted = least if least == most else f"{least} to {most}"
            raise Malformed(f"{self.opcode} takes {wanted} operands, not {len(self.operands)}")
        return self.operands + [""] * (most - len(self.operands))


def elements(operand: str, count: int | None = None) -> list[str]:
    """The members of a vector or a list in parentheses. A scalar is a vector of one."""
    members = operand[1:-1].split(",") if operand.startswith(("{", "(")) else [operand]
    if count is not None and len(members) != count:
        raise Malformed(f"expected a vector of {count}, not of {len(members)}")
    return members


Decoder = Callable[["Builder", Instruction], None]
