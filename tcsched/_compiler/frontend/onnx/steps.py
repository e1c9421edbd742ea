"""The nodes that a walk of a graph has yet to convert."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from tcsched._compiler.frontend.onnx.definitions import all_nodes
from tcsched._compiler.frontend.onnx.extents import Value


@dataclass(frozen=True)
class EndOfBranch:
    """It follows the nodes of a branch, and gives their results the names of the If's outputs."""

    input: list[str]
    output: list[str]
    shadowed: dict[str, Value]  # the outer values whose names the branch has used again


Step: TypeAlias = onnx.NodeProto | EndOfBranch


class Steps:
    """A stack, with the next step on top."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> None:
        self._stack: list[Step] = []
        self._outputs = set(outputs)
        self._last_reader: ChainMap[str, int | None] = ChainMap()  # its place in the stack, by a value's name
        self.copies = 1  # how many branches repeat these steps
        self.floor = 0  # how many of them come after the branch that is being walked
        self.push(nodes)

    def __len__(self) -> int:
        return len(self._stack)

    @property
    def next(self) -> Step:
        return self._stack[-1]

    def push(self, steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            for name in names_read(step):
                if not self.is_read(name):
                    self._last_reader[name] = len(self._stack)
            self._stack.append(step)

    def pop(self) -> Step:
        step = self._stack.pop()
        for name in names_read(step):
            if self._last_reader.get(name) == len(self._stack):
                self._last_reader[name] = None
        return step

    def is_read(self, name: str) -> bool:
        """By a step that is left."""
        return self._last_reader.get(name) is not None

    def is_needed(self, name: str) -> bool:
        return bool(name) and (name in self._outputs or self.is_read(name))

    def for_branch(self) -> "Steps":
        other = copy.copy(self)
        other._stack, other._last_reader, other.floor = list(self._stack), self._last_reader.new_child(), len(self)
        return other


def names_read(step: Step) -> Iterable[str]:
    """Those that its subgraphs read are among them."""
    if isinstance(step, EndOfBranch):
        yield from step.input
        return
    for node in all_nodes([step]):
        yield from node.input
        yield from (info.name for attribute in node.attribute for info in attribute.g.output)
