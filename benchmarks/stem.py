"""ResNet-50's stem as a compiled model runs it, beside the same conv with only a fourth channel. No figure is a time.

    python -m benchmarks.stem

The instructions that all warps issue are counted from the SASS: each loop runs its trips, and every branch is taken.
It exits with 1 if a target is missed.
"""

import math
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tcsched
from benchmarks.sass import Instruction, count_cubin
from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.gemm.grid import output_tiles
from tcsched._runtime.kernel import Kernel
from tcsched._tools.cli.common import print_table
from tcsched._workloads.gemm.views import view_of

FOURTH_CHANNEL = "conv2d:n={},h=224,w=224,ci=4,co=64,kernel=7,stride=2,pad=3,kernel_layout=OHWI,epilogue=bias+relu"
MOST_OTHER_PER_MMA = 2  # on an A100
MOST_SHARE_ISSUED = 0.5  # on an H100, of what the conv with a fourth channel issues
_PRODUCER_WARPS = 4


def in_a_model(batch: int, gpu: str) -> Kernel:
    random = np.random.default_rng(0)
    shapes = {"w": (64, 3, 7, 7), "b": (64,)}
    weights = [numpy_helper.from_array(random.standard_normal(shapes[name]).astype("float16"), name) for name in shapes]
    conv = helper.make_node("Conv", ["x", "w", "b"], ["conv"], strides=[2, 2], pads=[3] * 4)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT16, (batch, 3, 224, 224))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT16, (batch, 64, 112, 112))
    graph = helper.make_graph([conv, helper.make_node("Relu", ["conv"], ["y"])], "stem", [x], [y], weights)
    with tempfile.TemporaryDirectory() as folder:
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
        (op,) = tcsched.compile(model, gpu, Path(folder, "stem.so")).report["ops"]
    return tcsched.build(op["workload"], gpu, op["config"])


def issued(kernel: Kernel) -> int:
    listing = [one for one in count_cubin(kernel.cubin).instructions if one.family != "NOP"]
    config, launch = kernel.config, kernel.launches[0]
    blocks, warps = math.prod(launch.grid), math.prod(launch.block) // WARP
    k_tiles = math.ceil(view_of(kernel.workload).shape[-1] / config["block_k"])
    if not kernel.program.launches[0].is_persistent:
        return blocks * warps * (len(listing) + _loop_lengths(listing)[0] * (k_tiles - 1))
    # Each role starts by setting its registers. It has a loop over tiles, and within that one over K.
    consumer, producer = (index for index, one in enumerate(listing) if one.family == "USETMAXREG")
    total, tiles = blocks * warps * consumer, output_tiles(view_of(kernel.workload), config) * config["split_k"]
    for role, all_warps, warps_a_tile in (
        (listing[consumer:producer], warps - _PRODUCER_WARPS, config["warps_m"] * config["warps_n"]),
        (listing[producer:], _PRODUCER_WARPS, _PRODUCER_WARPS),
    ):
        over_k, over_tiles = _loop_lengths(role)
        total += blocks * all_warps * (len(role) - over_tiles)
        total += tiles * warps_a_tile * (over_tiles + over_k * (k_tiles - 1))
    return total


def _loop_lengths(listing: Sequence[Instruction]) -> list[int]:
    """Of the loops that multiply or copy an operand, the shortest first."""
    starts = {
        one: int(to[0], 16)
        for one in listing
        if one.guard and one.family == "BRA" and (to := re.search(r"0x\w+$", one.operands))
    }
    bodies = ([one for one in listing if start <= one.address <= branch.address] for branch, start in starts.items())
    return sorted(len(body) for body in bodies if any(one.is_mma or one.family == "LDGSTS" for one in body))


def meets_target(gpu: str, plain: Kernel, kernel: Kernel) -> bool:
    if gpu == "a100":
        return count_cubin(kernel.cubin).other_per_mma <= MOST_OTHER_PER_MMA
    return issued(kernel) <= MOST_SHARE_ISSUED * issued(plain)


def main() -> None:
    rows = []
    for gpu in ("a100", "h100"):
        for batch in (1, 8, 32):
            plain, kernel = tcsched.build(FOURTH_CHANNEL.format(batch), gpu), in_a_model(batch, gpu)
            per_mma = (f"{count_cubin(each.cubin).other_per_mma:.2f}" for each in (plain, kernel))
            millions = (f"{issued(each) / 1e6:.2f}" for each in (plain, kernel))
            tile = "{template} {block_m}x{block_n}x{block_k}".format(**kernel.config)
            verdict = "met" if meets_target(gpu, plain, kernel) else "missed"
            rows.append((gpu, batch, tile, " -> ".join(per_mma), " -> ".join(millions), verdict))
    print_table(("GPU", "batch", "config", "other instructions per MMA", "millions issued", "target"), rows)
    sys.exit(any(row[-1] == "missed" for row in rows))


if __name__ == "__main__":
    main()
