"""The peer benchmark's kernels compute the workload that they are listed under, when launched as it launches them."""

import pytest

from tcsched._cuda.gpus import GPUS
from tcsched._runtime.check import check_kernel
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver

pytestmark = pytest.mark.peers

CONV = "conv2d:n=2,h=14,w=12,ci=64,co=128,kernel=3,pad=1,stride=2,kernel_layout=OHWI"


def faults(kernels):
    return {name: check_kernel(kernel, "gpu").failure for name, kernel in kernels.items()}


@pytest.mark.parametrize(
    ("spec", "gpu", "peers"),
    [
        ("dense:m=256,n=384,k=192", "a100", {"CUTLASS, fixed shape", "Triton", "dlight, own tile"}),
        (CONV, "a100", {"CUTLASS, fixed shape"}),
        ("dense:m=256,n=384,k=192", "h100", {"Triton", "Triton, TMA"}),
        ("dense:m=256,n=384,k=192", "b200", {"Triton", "Triton, TMA"}),
    ],
)
def test_every_entrant_matches_numpy(spec, gpu, peers):
    from benchmarks.peers.entrants import Tile, entrants

    warps = {"h100": (8, 1), "b200": (4, 1)}.get(gpu)
    tile = Tile((128, 128, 64), warps, 3) if warps else Tile((128, 128, 32), (2, 2), 4)
    found = entrants(as_workload(spec), GPUS[gpu], tile, warp_specialized=gpu != "a100", timed=True)
    kernels = {entrant.name: entrant.kernel for entrant in found if entrant.kernel}
    assert peers < set(kernels)
    assert call_on_mock_driver(gpu, faults, kernels) == dict.fromkeys(kernels)


@pytest.mark.parametrize("keys", ["", ",causal=1", ",mask=bool,mask_axes=bk"])
def test_every_attention_entrant_matches_numpy(keys):
    from benchmarks.peers.entrants import Tile, attention_entrants

    workload = as_workload(f"attention:b=4,heads=2,seq_q=150,seq_kv=150,head_dim=32{keys}")
    found = attention_entrants(workload, GPUS["a100"], Tile((64, 32, 32), (4, 1), 3))
    assert {one.name: check_kernel(one.kernel).failure for one in found} == {"tcsched flash": None, "Triton": None}


@pytest.mark.parametrize("label", ["attention 2048²×64", "attention 2048²×128 causal"])
def test_attention_is_no_busier_than_tritons(label):
    from benchmarks.peer_kernels import attention_cases, rows_of

    (case,) = (case for case in attention_cases() if case.label == label)
    ours, tritons = rows_of(case, GPUS["a100"], timed=False)
    assert (ours["stack bytes"], ours["bank conflicts"], ours["MMA"]) == (0, 0, tritons["MMA"])
    assert ours["other"] <= tritons["other"]
