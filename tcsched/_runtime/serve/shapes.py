"""What earlier calls with the same input shapes tell a later one: its results' layouts, and which addresses recur."""

import collections
from collections.abc import Container, Sequence
from typing import TypeAlias

from tcsched._cuda.tensors.view import View
from tcsched._runtime.serve.library import address_in_place

# A smaller tensor's copy costs about a launch, which is too little to be worth a graph for each of its addresses.
_LARGE_BYTES = 256 * 1024
_REMEMBERED_CALLS = 32

# Of each large input, and then of each large output. None stands for one that goes through the model's own buffer.
Addresses: TypeAlias = tuple[int | None, ...]


class ShapeRecord:
    """It holds no memory, so it stays right when the model's buffers are reallocated."""

    def __init__(self, pinned: Container[int] = ()) -> None:
        """`pinned` has the places of inputs that count as large, whatever their size."""
        self.has_run, self._pinned = False, pinned
        self.decisions: list[bool] = []  # the conditions that its first call read
        self.loop_launches = 0
        self._recent: collections.deque[Addresses] = collections.deque(maxlen=_REMEMBERED_CALLS)

    def learn(self, inputs: Sequence[View], results: Sequence[View], storages: Sequence[int | None]) -> None:
        """`storages` has the number of the model's storage that each result fills, if it fills one."""
        self.results = [result.layout for result in results]
        self.large_inputs = [
            at for at, view in enumerate(inputs) if view.layout.nbytes >= _LARGE_BYTES or at in self._pinned
        ]
        # A tensor that is returned twice is written to one of its outputs, and copied to the other.
        self._output_of_storage = {
            storage: at
            for at, storage in enumerate(storages)
            if storage is not None and self.results[at].nbytes >= _LARGE_BYTES
        }
        self.large_outputs = list(self._output_of_storage.values())
        self.may_be_inputs = [at for at, storage in enumerate(storages) if storage is None]
        self.has_run = True

    def addresses_of(self, inputs: Sequence[View], outputs: Sequence[View]) -> Addresses:
        large = [inputs[at] for at in self.large_inputs] + [outputs[at] for at in self.large_outputs]
        return tuple(map(address_in_place, large))

    def without_overlaps(self, addresses: Addresses, inputs: Sequence[View], outputs: Sequence[View]) -> Addresses:
        """An output that reuses an input cannot be written until every kernel has read that."""
        count = len(self.large_inputs)
        pairs = zip(self.large_outputs, addresses[count:], strict=True)
        return addresses[:count] + tuple(None if any(map(outputs[at].overlaps, inputs)) else to for at, to in pairs)

    def recurring(self, addresses: Addresses) -> Addresses:
        """Those that the same tensor had in a recent call. This call then counts as one."""
        found = tuple(
            address if any(earlier[at] == address for earlier in self._recent) else None
            for at, address in enumerate(addresses)
        )
        if addresses not in self._recent:
            self._recent.appendleft(addresses)
        return found

    def inputs_in_place(self, addresses: Addresses) -> set[int]:
        return {at for at, address in zip(self.large_inputs, addresses, strict=False) if address}

    def storages_in_place(self, addresses: Addresses) -> dict[int, int]:
        """The address of the caller's output that takes the place of each of these storages."""
        pairs = zip(self._output_of_storage, addresses[len(self.large_inputs) :], strict=True)
        return {storage: address for storage, address in pairs if address}
