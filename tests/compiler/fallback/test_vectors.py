"""A dynamic size may cost a scalar tail, but most bytes still move 16 at a time. The emulator counts them."""

import re

import numpy as np
import pytest
import tvm
from tvm import tirx

from tcsched._compiler.fallback.cuda.syntax import PRELUDE
from tcsched._compiler.fallback.ir.from_tir import size_as_tir
from tcsched._compiler.graph.exprs import simplified
from tcsched._compiler.pipeline import lower_model
from tcsched._cuda.nvrtc import compile_cuda
from tcsched.emulator._run import run
from tests.compiler.passes.models import A100, const, model, named, nn, op, reals

LENGTH = 203
WEIGHT = reals(64)


def rotated(x):
    heads = named(op.permute_dims(op.reshape(x, (x.ty.shape[0], 2, 32)), [1, 0, 2]))
    first, second = (op.strided_slice(heads, [2], [start], [start + 16]) for start in (0, 16))
    return heads + op.concat([op.negative(second), first], 2)


CASES = {
    "flat": (nn.gelu, [("n", 3)]),
    "a bias": (lambda x: x + const(WEIGHT), [("n", 64)]),
    "a cache": (lambda x, y: op.concat([x, y], 1), [(2, "n", 64), (2, 1, 64)]),
    "a rotation": (rotated, [("n", 64)]),
    "a norm": (lambda x: nn.layer_norm(x, const(WEIGHT), const(WEIGHT), -1), [("n", 64)]),
    "rows of any length": (nn.softmax, [("n", "n")]),
    "a mean over tokens": (lambda x: op.mean(x, 1), [(4, "n", 64)]),
    "a resize": (lambda x: op.image.resize2d(x, (2 * x.ty.shape[1], 6), layout="NHWC"), [(1, "n", 3, 16)]),
    "a pool": (lambda x: nn.max_pool2d(x, 3, 2, 1, layout="NHWC"), [(1, "n", 9, 16)]),
    "a depthwise convolution": (
        lambda x: nn.conv1d(x, const(reals(16, 1, 3)), groups=16, data_layout="NWC"),
        [(1, "n", 16)],
    ),
    "a transpose": (lambda x: op.permute_dims(x, [0, 2, 1]), [("n", 16, 24)]),
}


def emulated(body, shapes):
    mod = model(body, *((shape, "float16") for shape in shapes))
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 1024})
    target = tvm.target.Target({"kind": "cuda", "arch": A100.arch})
    (kernel,) = lower_model(mod, A100, target, None)[1].fusions.values()

    def count(size):
        return int(simplified(size_as_tir(size, dict.fromkeys(kernel.extents.values(), tirx.IntImm("int64", LENGTH)))))

    args = [np.zeros(count(each.size), each.dtype) for each in (kernel.inputs | kernel.outputs).values()]
    (launch,) = kernel.program.launches_at(dict.fromkeys(kernel.extents, LENGTH), A100.sms)
    args += [np.int32(scalar.value) for scalar in launch.args[len(args) :]]
    ptx = compile_cuda(PRELUDE + kernel.program.source, A100.arch).ptx
    return run(ptx, grid=launch.grid, block=launch.block, args=args)


@pytest.mark.parametrize("case", CASES)
def test_nine_tenths_of_the_bytes_move_in_whole_vectors(case):
    lines = emulated(*CASES[case]).counters.lines
    wide = sum(line.global_bytes for line in lines if re.search(r"\.v4\.\w32|\.v2\.\w64", line.opcode))
    assert wide >= 0.9 * sum(line.global_bytes for line in lines) > 0
