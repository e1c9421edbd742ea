"""Where Q, K, V and the output lie in their tensors."""

from dataclasses import dataclass

import numpy as np

from tcsched._base.errors import Refused, unknown
from tcsched._base.sizes import Size, product

HEADS_FIRST, HEADS_LAST = LAYOUTS = ("BHSD", "BSHD")


@dataclass(frozen=True)
class Operand:
    """[batch, heads, length, width], in the order of its layout.

    With a pitch, the last two axes of that order are columns of a wider tensor, from `offset` on.
    """

    name: str
    batch: Size
    heads: int
    length: Size
    width: int
    layout: str
    pitch: int = 0
    offset: int = 0

    @property
    def _axes(self) -> tuple[Size, Size]:
        return (self.heads, self.length) if self.layout == HEADS_FIRST else (self.length, self.heads)

    @property
    def shape(self) -> tuple[Size, ...]:
        outer, inner = self._axes
        return (self.batch, outer, self.pitch) if self.pitch else (self.batch, outer, inner, self.width)

    @property
    def strides(self) -> tuple[Size, Size, int]:
        """Of the batch, the heads and the length, in elements. A batch of one is broadcast."""
        batch = 0 if self.batch == 1 else product(self.shape[1:])
        if self.layout == HEADS_FIRST:
            return batch, product(self.shape[2:]), self.width
        return batch, self.width, self.pitch or self.heads * self.width

    @property
    def elements(self) -> Size:
        return product((self.batch, self.heads, self.length, self.width))

    @property
    def length_limit(self) -> tuple[Size, int] | None:
        """A run-time length that lies within the pitch, and the greatest that fits there."""
        if self.pitch and not isinstance(self._axes[1], int):
            return self.length, (self.pitch - self.offset) // self.width
        return None

    def check(self) -> None:
        if self.layout not in LAYOUTS:
            raise Refused(unknown("attention layout", self.layout, LAYOUTS))
        if not (self.pitch or self.offset):
            return
        columns = self._axes[1] * self.width
        least_columns = columns if isinstance(columns, int) else self.width  # with a run-time length
        if not 0 <= self.offset <= self.pitch - least_columns:
            raise Refused(
                f"the {columns} columns of {self.name} do not fit at offset={self.offset} in pitch={self.pitch}."
            )

    def view(self, tensor: np.ndarray) -> np.ndarray:
        """The operand of a static workload as [batch, heads, length, width], with no copy."""
        if self.pitch:
            inner = self._axes[1]
            assert isinstance(inner, int)
            columns = tensor[..., self.offset : self.offset + inner * self.width]
            tensor = columns.reshape(*tensor.shape[:2], inner, self.width)
        return tensor if self.layout == HEADS_FIRST else tensor.swapaxes(1, 2)
