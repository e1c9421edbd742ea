"""How much work a model may ask of an importer beyond reading it. docs/importing.md states each limit."""

from tcsched._tvm.aliases import Dim

MOST_NESTED_LOOPS = 12  # each may walk the ones within it a few times
MOST_STEPS = 1024  # of one loop that must be unrolled
MOST_NESTED_STEPS = 4096  # of such a loop, times those of the unrolled loops around it
MOST_PARTS = 4096  # into which one node takes a tensor apart
MOST_INLINED_NODES = 1_000_000
MOST_DFT_LENGTH = 2**20


def require_few_parts(count: Dim) -> None:
    if isinstance(count, int) and count > MOST_PARTS:
        raise ValueError(f"it takes a tensor apart into {count:,} values, and the limit is {MOST_PARTS:,}")
