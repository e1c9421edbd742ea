"""Add an implementation to an operator's strategy, and pin or bar one.

An implementation is a rule that gives a config of one of the templates. This one is for decoding, where a dense layer
has few rows: it takes the flattest tile, and uses split-K until every SM has a block.
"""

from typing import Any

import numpy as np

import tcsched
from tcsched import strategy

DECODE, PREFILL = "dense:m=4,n=256,k=1024", "dense:m=128,n=256,k=64"
BLOCK_N, BLOCK_K = 64, 64


def has_few_rows(workload: Any, gpu: Any) -> bool:
    return workload.m <= 16 and not workload.dynamic


def flat_and_split(workload: Any, gpu: Any) -> dict[str, Any]:
    """The keys that it leaves out are filled in, and the whole config is checked before it is used."""
    tiles = -(-workload.n // BLOCK_N)
    split = max(1, min(gpu.sms // tiles, workload.k // (4 * BLOCK_K)))
    return {"template": "mma", "block_m": 16, "block_n": BLOCK_N, "block_k": BLOCK_K, "split_k": split}


def built(spec: str) -> Any:
    kernel = tcsched.build(spec, gpu="a100")
    print(f"  {spec}: {kernel.origin} {kernel.config}")
    return kernel


def main() -> None:
    handle = strategy.register("dense", "decode", flat_and_split, condition=has_few_rows)
    print("priorities:", strategy.implementations("dense"))

    print("It is used where its condition holds, and the built-in implementations elsewhere:")
    kernel = built(DECODE)
    assert (kernel.origin, kernel.config["split_k"]) == ("given", 4)
    assert built(PREFILL).origin != "given"

    generator = np.random.default_rng(0)
    x, w = generator.integers(-2, 3, (4, 1024)), generator.integers(-2, 3, (256, 1024))
    np.testing.assert_array_equal(kernel(x.astype(np.float16), w.astype(np.float16), device="emulator"), x @ w.T)
    print("  its result matches NumPy")

    print("A pin wins over priorities and the log, here to the end of the block. A bar works the same way:")
    with strategy.pin("dense", "wmma"):
        assert built(DECODE).config["template"] == "wmma"

    handle.undo()
    print("priorities after undo():", strategy.implementations("dense"))


if __name__ == "__main__":
    main()
