"""Every barrier and bounds predicate of every schedule is needed, or is harmless for a stated reason.

Each case is one launch whose last tile is nearly empty. `pytest -s` prints the verdicts.
"""

import re
from collections import Counter

import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional

from tcsched._compiler.fallback.cuda.suppression import suppression_program
from tcsched._compiler.fallback.cuda.syntax import PRELUDE
from tcsched._compiler.pipeline import lower_model
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._kernels.toolchain.dependent_launch import with_programmatic_launches
from tcsched._runtime.arguments import POISON
from tcsched._runtime.emulated import Emulation
from tcsched.emulator._run import run
from tests.compiler.fallback.support import SCHEDULES
from tests.compiler.fallback.test_suppression import scene
from tests.compiler.frontend.support import Net, run_onnxruntime
from tests.compiler.passes.models import A100, model, nn, op, reals
from tests.emulator.mutants import Mutant, mutants
from tests.emulator.test_mutations import verdict

# The schedule, the inputs' shapes, the model, and the same in PyTorch.
CASES = {
    "a vector with a tail": ("elementwise", [(515,)], nn.relu, torch.relu),
    "a concat": ("elementwise", [(9, 5), (9, 6)], lambda *each: op.concat(each, 1), lambda *each: torch.cat(each, 1)),
    "a transpose": ("transpose", [(36, 21)], op.permute_dims, torch.t),
    "to three channels": ("transpose", [(3, 516)], op.permute_dims, torch.t),
    "from three channels": ("transpose", [(516, 3)], op.permute_dims, torch.t),
    "rows within a warp": ("row reduction", [(5, 37)], nn.softmax, lambda x: x.softmax(1)),
    "a row across warps": ("row reduction", [(3, 1028)], nn.softmax, lambda x: x.softmax(1)),
    "columns across warps": ("column reduction", [(67, 36)], lambda x: nn.softmax(x, 0), lambda x: x.softmax(0)),
    "a padded pool": (
        "window",
        [(1, 5, 7, 8)],
        lambda x: nn.max_pool2d(x, 3, padding=1, layout="NHWC"),
        lambda x: functional.max_pool2d(x.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1),
    ),
    "a matmul": ("gemm", [(33, 36), (36, 40)], op.matmul, torch.matmul),
}


def build(body, arrays):
    target = tvm.target.Target({"kind": "cuda", "arch": A100.arch})
    (kernel,) = lower_model(model(body, *arrays), A100, target, None)[1].fusions.values()
    return kernel, compile_cuda(PRELUDE + kernel.program.source, A100.arch).ptx


def emulate(kernel, ptx, arrays):
    by_shape = {each.shape: each for each in arrays}
    output = np.full(4 * kernel.outputs["out0"].size.constant, POISON, np.uint8).view(np.float32)
    args = [*(by_shape[tuple(extent.constant for extent in each.shape)] for each in kernel.inputs.values()), output]
    (launch,) = kernel.program.launches
    return Emulation(output, np.empty(0), (run(ptx, grid=launch.grid, block=launch.block, args=args, threads=1),))


def all_mutants(ptx):
    """A thread beyond the last tile leaves at once, which the templates' threads never do."""
    found = {each.start: each for each in mutants(ptx)}
    for branch in re.finditer(r"@!?%\w+\s+bra\s+([$\w]+);", ptx):
        if re.search(rf"{re.escape(branch[1])}:\s+ret;", ptx):
            found[branch.start()] = Mutant("bounds", *branch.span(), "", ptx)
    return found.values()


@pytest.mark.parametrize("case", CASES)
def test_each_mutant_is_caught_or_harmless(case):
    schedule, shapes, body, reference = CASES[case]
    arrays = [reals(*shape, dtype="float32") for shape in shapes]
    kernel, ptx = build(body, arrays)
    assert kernel.schedule == schedule
    original = emulate(kernel, ptx, arrays)
    wanted = reference(*(torch.from_numpy(each).double() for each in arrays))
    np.testing.assert_allclose(original.output, wanted.ravel(), rtol=1e-5, atol=1e-5)

    verdicts = {
        mutant: verdict(lambda text: emulate(kernel, text, arrays), mutant, original) for mutant in all_mutants(ptx)
    }
    print(f"\n{case}: {dict(Counter(verdicts.values()))}")
    assert [str(mutant) for mutant, found in verdicts.items() if not found] == []
    caught = Counter(mutant.kind for mutant, found in verdicts.items() if found.startswith("caught"))
    assert caught["bar.sync"] == kernel.program.source.count("__syncthreads")
    assert caught["bounds"]


@pytest.mark.slow
def test_each_mutant_of_the_suppression_is_caught_or_harmless():
    """One block takes two classes. The second fills three tiles of the sort, and its list is compared too."""
    count, limit, threshold = 6700, 150, 0.3
    boxes, scores = scene(1, 2, count, side=20).values()
    corners = np.concatenate([boxes[..., :2], np.maximum(boxes[..., :2], boxes[..., 2:]) + 3], 2)
    scores[0, 0, 70:] = -9
    settings = [np.array([limit]), np.float32([threshold]), np.float32([-3])]
    program = with_programmatic_launches(suppression_program(), A100)
    ptx, (launch,) = compile_cuda(PRELUDE + program.source, A100.arch).ptx, program.launches

    def suppressed(text):
        outputs = [np.full(2 * limit, -1, np.int32), np.zeros(2, np.int64), np.zeros(count, np.int64)]
        args = [corners, scores, *settings, *outputs, 1, 2, count, limit, 1]
        ran = run(text, grid=1, block=launch.block, args=args, threads=1, max_steps=10**7)
        return Emulation(np.concatenate(outputs), np.empty(0), (ran,))

    original, net = suppressed(ptx), Net()
    rows = net.op("NonMaxSuppression", net.input("boxes", corners), net.input("scores", scores), *settings)
    (wanted,), selected = run_onnxruntime(net.model(rows), net.feeds), original.output[: 2 * limit]
    np.testing.assert_array_equal(selected[selected >= 0], wanted[:, 2])

    def own_verdict(mutant):
        if found := verdict(suppressed, mutant, original):
            return found
        # The emulator looks for no races in global memory within a block, where the lists are.
        if not np.array_equal(suppressed(mutant.ptx).output, original.output):
            return "caught: wrong result"
        return "harmless: every thread stores the same count" if mutant == last else None

    *_, last = tried = sorted(all_mutants(ptx), key=lambda mutant: mutant.start)
    verdicts = {mutant: own_verdict(mutant) for mutant in tried}
    print(f"\nsuppression: {dict(Counter(verdicts.values()))}")
    assert [str(mutant) for mutant, found in verdicts.items() if not found] == []
    barriers = [found for mutant, found in verdicts.items() if mutant.kind == "bar.sync"]
    assert len(barriers) >= program.source.count("__syncthreads") and all("caught" in each for each in barriers)


def test_every_schedule_of_ours_has_a_case():
    assert {schedule for schedule, *_ in CASES.values()} == set(SCHEDULES) - {"plain"}
