"""Attention's spec, legality, tiles and error bound."""

import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._runtime.torch_calls import torch_call, why_no_vendor
from tcsched._workloads.files import read_workload_file
from tcsched._workloads.samples import mismatch, reference_of, sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.attention.support import assert_close, attend_as, band, random_spec

SPEC = "attention:b=2,heads=4,seq_q=40,seq_kv=300,head_dim=64"


def workloads(count):
    return [as_workload(random_spec(random.Random(1000 + seed))) for seed in range(count)]


def test_a_spec_is_written_as_it_is_read():
    assert all(as_workload(str(workload)) == workload for workload in workloads(200))
    defaults = ",kv_heads=4,value_dim=64,scale=0.125,causal=no,empty_rows=zero,layout=bhsd,pitch=0x0x0,out=half"
    assert str(as_workload(SPEC + defaults)) == SPEC
    assert (
        str(as_workload(SPEC + ",mask_axes=kb,mask=f32,causal=1"))
        == SPEC + ",causal=top_left,mask=float32,mask_axes=bk"
    )


def test_a_table_keeps_the_fraction_of_a_scale(tmp_path):
    (tmp_path / "table.csv").write_text("b,heads,seq_q,seq_kv,head_dim,scale\n2,4,40,300,64,1.125\n")
    assert read_workload_file(tmp_path / "table.csv") == [(as_workload(SPEC + ",scale=1.125"), 1)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("kv_heads=3", "multiple of kv_heads"),
        ("kv_heads=0", "out of range"),
        ("scale=nan", "finite"),
        ("scale=big", "needs a number"),
        ("window=0", "out of range"),
        ("soft_cap=-1", "must be from"),
        ("soft_cap=nan", "must be from"),
        ("soft_cap=0.001,scale=1e38", "too large"),
        ("causal=left", "top_left"),
        ("mask_axes=bk", "needs a mask"),
        ("mask=bool,mask_axes=bs", "letters of bhqk"),
        ("empty_rows=one", "zero or nan"),
        ("layout=BSHD+BHSD", "one for each of q, k, v, out"),
        ("layout=SBHD", "unknown attention layout"),
        ("layout=BSHD,pitch=512,offset=0x256x512", "columns of v do not fit"),
        ("layout=BSHD,offset=8", "do not fit"),
        ("broadcast=q+k+v", "one or two"),
        ("dynamic=heads", "cannot read 'heads'"),
    ],
)
def test_a_bad_spec_is_refused(keys, message):
    with pytest.raises(Refused, match=message):
        as_workload(f"{SPEC},{keys}")


def test_a_run_time_length_must_fit_in_its_pitch():
    spec = "attention:b=1,heads=2,seq_q=1,seq_kv=4,head_dim=16,pitch=0x128x0,dynamic=seq_kv"
    kernel, q, k = tcsched.build(spec, "a100"), np.ones((1, 2, 1, 16), "float16"), np.ones((1, 2, 128), "float16")
    assert (kernel(q, k, np.full((1, 2, 8, 16), 3, "float16"), device="emulator") == 3).all()
    with pytest.raises(Refused, match="do not fit"):
        kernel(q, k, np.ones((1, 2, 9, 16), "float16"), device="emulator")
    # A C caller gives only the extents, so the host's limit is all that stops it.
    assert all((9, 8) in launch.limits for launch in kernel.program.launches_at({"seq_kv": 9}, kernel.gpu.sms))


@pytest.mark.parametrize(
    ("keys", "gpu", "message"),
    [
        ("dtype=float32", "a100", "never narrows"),
        ("dtype=int8,accumulate=int32", "a100", "takes float16"),
        ("accumulate=float16", "a100", "accumulates in float32"),
        ("value_dim=20", "a100", "multiple of 8"),
        ("value_dim=264", "a100", "up to 256"),
        ("mask=int32", "a100", "a mask is bool"),
        ("layout=BSHD,pitch=260", "a100", "16 bytes"),
        ("causal=1", "t4", "from sm_80"),
    ],
)
def test_what_is_declined_has_a_reason(keys, gpu, message):
    with pytest.raises(tcsched.IllegalWorkload, match=message):
        tcsched.build(f"{SPEC},{keys}", gpu)


@pytest.mark.parametrize(
    ("keys", "given", "message"),
    [
        ("", {"block_m": 32, "warps": 4}, "multiple of 16 rows"),
        ("", {"block_n": 48}, "power of two"),
        ("", {"block_n": 256, "stages": 8}, "shared memory"),
        ("", {"block_m": 256, "warps": 1}, "registers"),
        ("", {"template": "mma"}, "not a template for attention"),
    ],
)
def test_a_bad_config_is_refused(keys, given, message):
    with pytest.raises(Refused, match=message):
        tcsched.build(SPEC + keys, "a100", given)


def test_the_reference_agrees_with_another_and_with_its_own_samples():
    for workload in (workload.at() for workload in workloads(25)):
        inputs = sample_inputs(workload, exact=False)
        assert_close(reference_of(workload).output(inputs), *attend_as(workload, inputs))
        points = reference_of(workload).sample_points(6, seed=1)
        sampled = reference_of(workload).allowed_range_at(inputs, points, exact=False)
        for part, whole in zip(sampled, reference_of(workload).allowed_range(inputs, exact=False), strict=True):
            np.testing.assert_allclose(part, whole.ravel()[points], rtol=2**-10)


def test_pytorch_is_given_the_same_work():
    pytest.importorskip("torch")
    for workload in (workload.at() for workload in workloads(25)):
        if why_no_vendor(workload) is None and workload.empty_rows == "zero":
            inputs = sample_inputs(workload, exact=False)
            output = torch_call(workload, inputs, "cpu")().numpy()
            np.testing.assert_allclose(output, reference_of(workload).output(inputs), atol=1e-2)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("slip", ["last key dropped", "scale off by 1%", "diagonal moved", "mask ignored"])
def test_the_bound_catches_a_slip(slip, exact):
    spec = SPEC + ",mask=bool,causal=bottom_right"
    workload = as_workload(spec)
    *operands, mask = inputs = sample_inputs(workload, exact=exact)
    wrong, wrong_mask = {
        "last key dropped": (spec, mask & (np.arange(300) < 299)),
        "scale off by 1%": (spec + ",scale=0.126", mask),
        "diagonal moved": (spec, mask & np.tri(40, 300, 259, bool)),
        "mask ignored": (spec, np.ones_like(mask)),
    }[slip]
    output = reference_of(as_workload(wrong)).output([*operands, wrong_mask])
    assert "outputs are wrong" in mismatch(workload, inputs, output, exact=exact)


def test_tiles_cover_each_output_once_and_work_is_counted():
    for workload in (workload.at() for workload in workloads(40)):
        tiles = reference_of(workload).tiles({"block_m": 16, "block_n": 16, "split_k": 1})
        np.testing.assert_array_equal(
            tiles.outputs_of(np.arange(tiles.count)), np.arange(np.prod(workload.output_shape))
        )
        middle = np.array([tiles.count // 2])
        assert tiles.holding_outputs(tiles.outputs_of(middle)) == middle
        scores = band(workload.seq_q, workload.seq_kv, workload.causal, workload.window).sum()
        assert workload.macs == workload.b * workload.heads * scores * (workload.head_dim + workload.value_dim)


def test_the_cost_model_splits_decoding_and_counts_skipped_tiles():
    decoding = "attention:b=1,heads=32,kv_heads=8,seq_q=1,seq_kv=8192,head_dim=128,dynamic=seq_kv"
    best = min(tcsched.space(decoding), key=lambda config: tcsched.estimate(decoding, "a100", config))
    assert best["split_k"] >= 8
    assert tcsched.estimate(decoding, "a100", best) > as_workload(decoding).least_bytes / 2.1e12
    prefill = "attention:b=4,heads=32,seq_q=4096,seq_kv=4096,head_dim=64"
    assert 0.45 < tcsched.estimate(prefill + ",causal=1", "a100") / tcsched.estimate(prefill, "a100") < 0.6
