"""What a loaded model asks of the device that it runs on."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tcsched._cuda.tensors.layout import Layout, contiguous
from tcsched._cuda.tensors.view import View
from tcsched._runtime.model.manifest import Manifest

# Gives the tensors that take results of these layouts. A call asks once, before or after it runs.
Place = Callable[[list[Layout]], list[View]]


class Session(Protocol):
    """Not for two threads at once. Every view that it takes or gives is contiguous."""

    gpu: int | None  # the one that callers' tensors may be on

    def call(
        self, inputs: Sequence[View], place: Place, stream: int | None, wait: bool, weights: tuple[int, ...] = ()
    ) -> None:
        """Run on `stream`, or on one of its own, and put the results in the tensors that `place` gives for them.

        `weights` are the addresses of the inputs that follow `inputs`. They are read in place. An input that the
        model changes is written where its view is.
        """

    def reset(self) -> None:
        """Later calls start from the state as it was at loading."""

    def close(self) -> None: ...


def weight_views(manifest: Manifest, addresses: Sequence[int], gpu: int | None) -> list[View]:
    """The weights are a manifest's last inputs, and their shapes are static."""
    pairs = zip(addresses, manifest.inputs[len(manifest.inputs) - len(addresses) :], strict=True)
    return [View(address, contiguous(weight.dtype, weight.shape, gpu)) for address, weight in pairs]
