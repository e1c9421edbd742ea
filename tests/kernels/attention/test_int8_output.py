"""An attention kernel that quantizes its output."""

import numpy as np
import pytest

import tcsched
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.attention.support import attend_as, config, random_pair

# 56 columns are stored as runs of four, two and one tiles.
GROUPED = "attention:b=2,heads=4,kv_heads=2,seq_q=19,seq_kv=70,head_dim=32,value_dim=56,out=int8"
SLOW = {"marks": pytest.mark.slow}


def assert_quantized_rightly(kernel, **extents):
    workload = kernel.workload.at(**extents)
    for exact in (False, True):
        *inputs, factors, (zero_point, low, high) = every = sample_inputs(workload, exact=exact, seed=1)
        factors[:, ::5] *= -1
        output = emulate(kernel, every).output
        assert output.dtype == np.int8 and mismatch(workload, every, output, exact=exact) is None
        if workload.mask != "float16":
            factors = factors if workload.layout[3] == "BSHD" else factors[:, None]
            real, magnitude = (np.nan_to_num(each * factors) for each in attend_as(workload, inputs))
            assert (abs(output - np.clip(real + zero_point, low, high)) <= 0.5 + 2**-10 * abs(magnitude)).all()


@pytest.mark.parametrize(
    ("keys", "gpu", "knobs", "launches"),
    [
        (",layout=BSHD,mask=bool,empty_rows=nan", "a100", config(32, 32, 2, 2, 1), 1),
        pytest.param(",dynamic=seq_q", "a100", config(16, 16, 1, 2, 2), 1, **SLOW),
        pytest.param(",layout=BSHD", "a100", config(64, 16, 1, 2, 5), 2, **SLOW),
        pytest.param(",layout=BSHD", "h100", {"template": "flash_wgmma", "split_k": 1}, 1, **SLOW),
        pytest.param("", "b200", {"template": "flash_tcgen05", "split_k": 1}, 1, **SLOW),
    ],
)
def test_each_way_to_store_a_row_quantizes_it(keys, gpu, knobs, launches):
    kernel = tcsched.build(GROUPED + keys, gpu, knobs)
    assert len(kernel.launches) == launches
    assert_quantized_rightly(kernel, **dict.fromkeys(kernel.workload.dynamic, 7))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(24))
def test_random_pairs(seed):
    spec, gpu, knobs = random_pair(seed)
    assert_quantized_rightly(
        tcsched.build(spec.replace("out=float16", "out=int8").replace("out=float32", "out=int8"), gpu, knobs)
    )


def test_the_check_notices_a_wrong_step():
    workload = as_workload(GROUPED)
    inputs = sample_inputs(workload, exact=False, seed=0)
    *operands, factors, (zero_point, low, high) = inputs
    right = np.clip(np.rint(attend_as(workload, operands)[0] * factors[:, None]) + zero_point, low, high).astype("int8")
    assert mismatch(workload, inputs, right, exact=False) is None
    assert mismatch(workload, inputs, right ^ np.int8(1), exact=False)


def test_the_operator_refuses_int8():
    q = np.ones((1, 1, 4, 8), "float16")
    with pytest.raises(tcsched.IllegalWorkload, match="takes no scales"):
        tcsched.attention(q, q, q, out_dtype="int8", device="emulator")
