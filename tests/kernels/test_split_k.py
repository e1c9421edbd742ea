"""Split-K in one launch: a tile's last block adds the partial sums."""

from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.rank import describe_kernels
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._runtime.emulated import emulate
from tcsched._search.strategy.choice import choose
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tcsched._workloads.suites import SUITES, _fused_bert_base
from tcsched.emulator import KernelFault
from tests.emulator.mutants import mutants_between_blocks
from tests.emulator.test_mutations import CASES
from tests.kernels.support import assert_right, random_pair

SEEDS = {"mma": 20, "wgmma": 12, "tcgen05": 12}
IN_ONE_LAUNCH = [case for case in CASES if "last block" in case]


def marked(template, seed):
    return pytest.param(template, seed, marks=[] if seed == 0 else [pytest.mark.slow if seed < 4 else pytest.mark.full])


@pytest.mark.parametrize(("template", "seed"), [marked(name, seed) for name in SEEDS for seed in range(SEEDS[name])])
def test_random_pairs_are_right_in_one_launch(template, seed):
    def has_one_launch(spec, config):
        return last_block_reduction(view_of(as_workload(spec)), config)

    kernel = tcsched.build(*random_pair(template, f"last block {seed}", has_one_launch))
    (launch,) = kernel.launches
    assert launch.uses_counters
    assert not kernel.resources.spill_bytes
    assert_right(kernel)


@pytest.mark.parametrize("case", IN_ONE_LAUNCH)
def test_a_relaxed_counter_is_caught(case):
    kernel = tcsched.build(*CASES[case])
    inputs = sample_inputs(kernel.workload, exact=True)
    (relaxed,) = (mutant for mutant in mutants_between_blocks(kernel.ptx) if mutant.kind == "relaxed")
    for ptx in (relaxed.ptx, *(kernel.ptx.replace("atom.acq_rel", f"atom.{half}") for half in ("acquire", "release"))):
        with pytest.raises(KernelFault, match="race between blocks"):
            emulate(replace(kernel, ptx=ptx), inputs, threads=1)


@pytest.mark.slow
def test_the_sum_does_not_depend_on_which_block_is_last():
    config = {"template": "mma", "block_m": 32, "block_n": 32, "block_k": 32, "split_k": 5}
    kernel = tcsched.build("dense:m=32,n=32,k=640,out=float32", "a100", config)
    inputs = sample_inputs(kernel.workload, exact=False)
    # The emulator's one thread runs the blocks in the order of their indices.
    backwards = kernel.ptx.replace("%ctaid.x;", "%ctaid.x; not.b32 REGISTER, REGISTER; add.s32 REGISTER, REGISTER, 5;")
    register = kernel.ptx.partition(", %ctaid.x;")[0].split()[-1]
    assert kernel.ptx.count("%ctaid.x") == 1
    first, second = (
        emulate(replace(kernel, ptx=ptx), inputs, threads=1)
        for ptx in (kernel.ptx, backwards.replace("REGISTER", register))
    )
    np.testing.assert_array_equal(first.output, second.output)
    np.testing.assert_array_equal(first.output, sum(first.workspace.view("float32").reshape(5, 32, 32)))


@pytest.mark.slow
def test_many_partial_sums_take_a_second_launch():
    config = {"template": "mma", "block_m": 128, "block_n": 128, "warps_m": 2, "warps_n": 2, "split_k": 3}
    kernel = tcsched.build("dense:m=130,n=128,k=400", "a100", config)
    assert (len(kernel.launches), kernel.program.counters) == (2, 0)
    assert_right(kernel)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "template", "warps"), [("a100", "mma", (2, 2)), ("h100", "wgmma", (8, 1))])
def test_a_wide_dense_takes_one_launch_however_many_they_are(gpu, template, warps):
    config = {
        "template": template,
        "block_m": 128,
        "block_n": 128,
        "warps_m": warps[0],
        "warps_n": warps[1],
        "split_k": 6,
    }
    kernel = tcsched.build("dense:m=130,n=512,k=768,epilogue=bias+residual", gpu, config)
    assert len(kernel.launches) == 1 and not kernel.resources.spill_bytes
    assert_right(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
def test_bert_and_resnet_at_batch_1_have_no_second_launch(gpu):
    splits = 0
    for spec, _ in (*SUITES["resnet50-ohwi"], *_fused_bert_base(batch=1, tokens=128)):
        workload = as_workload(spec)
        if (config := choose(workload, GPUS[gpu]).config).get("split_k", 1) > 1:
            assert describe_kernels(workload, GPUS[gpu], [config]).reduction_rounds[0], (spec, config)
            splits += 1
    assert splits
