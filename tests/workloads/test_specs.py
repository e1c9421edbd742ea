"""Reading and writing specs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._base.errors import Refused
from tcsched._workloads.spec import as_workload
from tests.kernels.support import random_pair

CONV = "conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=3x3"


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        (" Dense : K=512 ; n=1000,\tM = 128, dtype=FP16,", "dense:m=128,n=1000,k=512"),
        ("dense:m=1,n=2,k=3,transpose_b=1,out=half,accumulate=float32,epilogue=cast", "dense:m=1,n=2,k=3"),
        ("dense:m=1,n=2,k=3,dtype=i8,out=int32,transpose_b=no", "dense:m=1,n=2,k=3,transpose_b=0,dtype=int8"),
        ("dense:m=1,n=2,k=3,epilogue=Bias + clip(0, 6e+0)", "dense:m=1,n=2,k=3,epilogue=bias+clip(0:6)"),
        ("dense:m=1,n=2,k=3,epilogue=scale(0.10000000149)", "dense:m=1,n=2,k=3,epilogue=scale(0.1)"),
        ("batch_matmul:b=1,m=1,n=2,k=3,dynamic=k+b", "batch_matmul:b=1,m=1,n=2,k=3,dynamic=b+k"),
        ("conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=3,stride=1x1,pad=0,kernel_layout=hwio", CONV),
        (CONV + ",pad=1x2x1x2,stride=2x2", CONV + ",stride=2,pad=1x2"),
        (CONV + ",layout=nchw,kernel_layout=OIHW,pad=0x0x1x1", CONV + ",pad=0x0x1x1,layout=NCHW"),
    ],
)
def test_the_canonical_form_is_the_logs_key_and_never_changes(written, canonical):
    assert str(as_workload(written)) == canonical
    assert as_workload(written) == as_workload(canonical)


@pytest.mark.parametrize("seed", range(40))
def test_the_canonical_form_reads_back(seed):
    workload = as_workload(random_pair("mma", seed)[0])
    assert as_workload(str(workload)) == workload


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("dense", "no colon"),
        ("dence:m=1,n=1,k=1", "Did you mean 'dense'"),
        ("dense:m=1,n=1", "missing: k"),
        ("dense:m=1,n=1,k=1,m=2", "stands twice"),
        ("dense:m=1,n=1,k", "expected key=value"),
        ("dense:m=0,n=1,k=1", "m=0 is out of range"),
        ("dense:m=1.5,n=1,k=1", "whole number"),
        ("dense:m=99999999999,n=1,k=1", "from 1 to 2,147,418,112"),
        ("dense:m=9999999,n=9999999,k=1", "the limit is 274,877,906,944"),
        ("dense:m=1,n=1,k=1,dtype=flaot16", "Did you mean 'float16'"),
        ("dense:m=1,n=1,k=1,epilogue=bias+rleu", "Did you mean 'relu'"),
        ("dense:m=1,n=1,k=1,epilogue=clip(6:0)", "low bound above"),
        ("dense:m=1,n=1,k=1,epilogue=scale(nan)", "finite"),
        ("dense:m=1,n=1,k=1,epilogue=requantize(200)", "-128 to 127"),
        ("dense:m=1,n=1,k=1,dynamic=b", "use batch_matmul"),
        (CONV + ",strides=2", "Did you mean 'stride'"),
        (CONV + ",pad=1x2x3", "needs 4 numbers"),
        (CONV + ",groups=5", "must divide"),
        (CONV + ",groups=0", "groups=0 is out of range"),
        (CONV + ",stride=0", "from 1 to"),
        (CONV + ",layout=CHWN", "NHWC or NCHW"),
        (CONV + ",dilation=40", "leaves no output"),
    ],
)
def test_a_malformed_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(Refused, match=message):
        as_workload(spec)


@settings(max_examples=300)
@given(st.integers(0, 90), st.integers(0, 3), st.text("=,:x+()-0123456789.e nmk", max_size=4))
def test_a_damaged_spec_is_read_or_refused_but_never_crashes(at, cut, inserted):
    whole = CONV + ",pad=1x2,groups=2,epilogue=scale(0.5)+clip(0:6)"
    try:
        workload = as_workload(whole[:at] + inserted + whole[at + cut :])
    except Refused as error:
        assert str(error)
    else:
        assert as_workload(str(workload)) == workload
