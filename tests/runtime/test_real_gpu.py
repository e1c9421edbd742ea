"""The emulator and a real GPU, on the same kernels. These skip where there is no GPU."""

import numpy as np
import pytest

import tcsched
from tcsched._cuda import NoGpu, local_device
from tcsched._gpus import resolve_gpu
from tcsched._runtime.gpu import open_device
from tcsched._runtime.staged import StagedKernel
from tcsched._workloads.samples import mismatch, sample_inputs
from tests.runtime.kernels import CASES

pytestmark = pytest.mark.gpu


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
