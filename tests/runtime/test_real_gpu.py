"""The emulator and a real GPU, on the same kernels. These skip where there is no GPU."""

import functools

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._cuda.gpus import resolve_gpu
from tcsched._runtime.check import check_kernel
from tcsched._runtime.gpu import open_device
from tcsched._runtime.staged import StagedKernel
from tcsched._workloads.samples import mismatch, sample_inputs
from tests.kernels import support as gemms
from tests.kernels import test_grouped as grouped
from tests.kernels.attention import support as attention
from tests.kernels.attention import test_warp_specialized as specialized
from tests.kernels.packed import support as packed
from tests.runtime.kernels import CASES

pytestmark = pytest.mark.gpu
RANDOM_PAIRS = {
    **{template: functools.partial(gemms.random_pair, template) for template in gemms.GPUS},
    "flash": attention.random_pair,
    **{template: functools.partial(specialized.random_pair, template) for template in specialized.GPUS},
    "grouped": grouped.random_pair,
    "mma_packed": packed.random_pair,
}


@pytest.fixture(autouse=True)
def gpu():
    try:
        local_device()
    except NoGpu as reason:
        pytest.skip(str(reason))
    return resolve_gpu("local")


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_and_the_emulator_agree(name, gpu):
    case = CASES[name]
    if case.config["template"] not in {config["template"] for config in tcsched.space(case.spec, gpu)}:
        pytest.skip(f"{gpu} cannot run {case.config['template']}")
    kernel = tcsched.build(case.spec, gpu, case.config)
    workload = kernel.workload.at(**case.extents)
    whole_numbers = sample_inputs(workload, exact=True)
    np.testing.assert_array_equal(kernel(*whole_numbers), kernel(*whole_numbers, device="emulator"))
    # Tensor cores round their accumulators in their own way, so on reals each is held to the reference's bound.
    reals = sample_inputs(workload, exact=False)
    output = kernel(*reals)
    assert mismatch(workload, reals, output, exact=False) is None
    np.testing.assert_array_equal(output, kernel(*reals))


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.full] * (i >= 4)) for i in range(100)])
@pytest.mark.parametrize("template", RANDOM_PAIRS)
def test_a_random_pair_matches_numpy_on_the_gpu(template, seed, gpu):
    spec, _, config = RANDOM_PAIRS[template](seed)
    try:
        tcsched.estimate(spec, gpu, config)
    except Refused as reason:  # the pair was drawn for another GPU
        pytest.skip(str(reason))
    assert check_kernel(tcsched.build(spec, gpu, config), "gpu", seed=seed).failure is None


@pytest.mark.parametrize(("size", "as_graph"), [(128, True), (8192, False)])
def test_a_time_is_no_faster_than_the_hardware(size, as_graph, gpu):
    if local_device().is_mock:
        pytest.skip("the mock driver gives no times")
    kernel = tcsched.build(f"dense:m={size},n={size},k={size}", gpu)
    with StagedKernel(open_device(), kernel, sample_inputs(kernel.workload, exact=False)) as staged:
        timing = staged.time()
    boost = 1.5  # clocks may run above those of the published peak
    assert timing.seconds > kernel.workload.macs / gpu.peak_macs_per_s("float32") / boost
    assert (timing.calls_per_sample > 1) == as_graph
