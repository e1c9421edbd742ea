"""What is particular to Blackwell's template. Functions named `child_...` run in a process on the mock driver."""

import sys

import pytest

import tcsched
from benchmarks.sass import count_cubin
from tcsched._base.errors import IllegalConfig, Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.templates.gemm.grid import output_tiles
from tcsched._runtime.gpu import open_device
from tcsched._runtime.program import TensorMap
from tcsched._search.strategy.choice import choose
from tcsched._tools.cli.main import main
from tcsched._tools.export.write import write_kernels
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver, run_on_mock_driver
from tests.kernels.support import assert_right, build
from tests.runtime.kernels import inputs_of, kernel_of
from tests.search.log.records import lines
from tests.tools.export.test_functions import PlainCall, compile_library

WRONG_GPU = -5
# At batch 32, with 128 tokens.
BERT_BASE = ["n=2304,k=768,epilogue=bias", "n=768,k=768,epilogue=bias+residual", "n=3072,k=768,epilogue=bias+gelu"]
BERT_BASE += ["n=768,k=3072,epilogue=bias+residual"]


def chosen(spec, gpu):
    return choose(as_workload(spec), resolve_gpu(gpu))


@pytest.mark.parametrize(("dtype", "opcode"), [("float16", "UTCHMMA"), ("int8", "UTCIMMA")])
@pytest.mark.parametrize("size", [4096, 8192])
def test_large_squares_get_it_and_are_clean(size, dtype, opcode):
    kernel = tcsched.build(f"dense:m={size},n={size},k={size},dtype={dtype}", "b200")
    counts = count_cubin(kernel.cubin)
    assert {opcode, "UTMALDG", "UTMASTG", "LDTM"} <= {instruction.family for instruction in counts.instructions}
    assert (kernel.arch, kernel.resources.defect, counts.local_accesses) == ("sm_100a", None, 0)
    assert counts.barriers == 0 < counts.mmas


@pytest.mark.parametrize("keys", BERT_BASE)
@pytest.mark.parametrize("transpose_b", [0, 1])
def test_it_is_the_default_for_bert_base(keys, transpose_b):
    assert chosen(f"dense:m=4096,transpose_b={transpose_b},{keys}", "b200").config["template"] == "tcgen05"


def test_its_estimates_are_near_published_times():
    """At 4096³, gau-nernst/learn-cuda reached about 400 TFLOP/s with mma.sync, and 1,054 with tcgen05 on single SMs."""
    spec = "dense:m=4096,n=4096,k=4096"
    for template, tflops in (("mma", 400), ("tcgen05", 1054)):
        seconds = tcsched.estimate(spec, "b200", {"template": template})
        assert 2 * 4096**3 / seconds / 1e12 == pytest.approx(tflops, rel=0.15)


def test_a_few_rows_go_to_mma_by_the_estimate():
    choice = chosen("dense:m=1,n=4096,k=4096", "b200")
    assert choice.config["template"] == "mma"
    assert "is estimated at" in dict(choice.passed_over)["tcgen05"]


@pytest.mark.parametrize("gpu", ["b200", "sm_100", "sm_100a", "sm_103", "sm_110"])
def test_every_part_with_the_instruction_gets_it(gpu):
    assert chosen("dense:m=4096,n=4096,k=4096", gpu).config["template"] == "tcgen05"


@pytest.mark.parametrize(
    ("spec", "gpu", "why"),
    [
        ("dense:m=512,n=512,k=512", "rtx5090", "rtx5090 is sm_120"),
        ("dense:m=512,n=512,k=512,dtype=int8", "sm_103", "int8 on sm_100 and sm_110"),
        ("dense:m=512,n=512,k=516", "b200", "pitch of x"),
        ("conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=3,layout=NCHW", "b200", "plain matrices"),
    ],
)
def test_where_it_is_ruled_out_mma_serves_and_says_why(spec, gpu, why):
    choice = chosen(spec, gpu)
    assert choice.config["template"] == "mma"
    assert why in dict(choice.passed_over)["tcgen05"]


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"block_m": 256, "block_n": 256, "stages": 2}, "1024 columns of tensor memory"),
        ({"block_m": 64}, "128 or 256"),
        ({"block_n": 24}, "multiple of 16"),
        ({"warps_m": 8}, "warps_m must be 4"),
    ],
)
def test_a_config_that_the_hardware_lacks_is_refused(config, why):
    with pytest.raises(IllegalConfig, match=why):
        build("dense:m=512,n=512,k=512", "tcgen05", **config)


@pytest.mark.parametrize(
    ("spec", "config"),
    [
        ("dense:m=400,n=400,k=136,epilogue=bias+residual,out=float32", {"block_m": 128, "block_n": 160}),
        ("dense:m=528,n=272,k=272,dtype=int8,transpose_a=1,transpose_b=0", {"block_m": 256, "block_n": 128}),
        ("conv2d:n=2,h=18,w=18,ci=16,co=80,kernel=3,pad=1,accumulate=float16", {"block_n": 64, "warps_n": 2}),
        ("batch_matmul:b=2,m=16,n=32,k=200", {"split_k": 7}),  # some parts have nothing to sum
    ],
)
def test_a_grid_of_any_size_is_right(spec, config):
    """Blocks take an odd or an even number of tiles, or none, so the two accumulators end in every state."""
    kernel = build(spec, "tcgen05", stages=2, **config)
    tiles = output_tiles(view_of(kernel.workload), kernel.config) * kernel.config["split_k"]
    for blocks in (1, 4, tiles + 1):
        assert_right(kernel.with_first_launch(grid=(blocks, 1, 1)))


@pytest.mark.parametrize(("rows", "gpu", "bits"), [(1023, "b200", 1 << 21), (1024, "b200", 0), (1023, "h100", 0)])
def test_only_blackwells_maps_of_tensors_under_128_kib_are_mended(rows, gpu, bits):
    assert TensorMap("x", "float16", (64, rows), (128,), (64, 8), 128).bits_to_clear(resolve_gpu(gpu)) == bits


@pytest.mark.full
def test_it_runs_from_a_pack(tmp_path):
    spec = "dense:m=136,n=72,k=256,epilogue=bias+residual"
    assert main(["pack", spec, "--gpu", "b200", "--trials", "4", "-o", str(tmp_path / "pack.pyz")]) == 0
    command = [sys.executable, "pack.pyz", "--out", "results"]
    done = run_on_mock_driver(command, "b200", cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    records = lines(tmp_path / "results" / "records.jsonl")
    assert {(one["config"]["template"], one["status"]) for one in records} == {("tcgen05", "ok"), ("mma", "ok")}


def child_tries_both(library, jobs):
    def from_python(kernel, inputs):
        try:
            kernel(*inputs)
        except Refused as error:
            return str(error)
        return "ran"

    calls = [PlainCall(library, kernel, inputs, {}) for kernel, inputs in jobs]
    with open_device().current():
        statuses = [call() for call in calls]
    return statuses, [from_python(*job) for job in jobs]


def test_a_later_gpu_refuses_it_and_still_runs_mma(tmp_path):
    jobs = [(kernel_of(name), inputs_of(name)) for name in ("tensor_memory", "beside_tensor_memory")]
    write_kernels([kernel for kernel, _ in jobs], tmp_path, "net")
    statuses, outcomes = call_on_mock_driver("sm_103", child_tries_both, compile_library(tmp_path), jobs)
    assert statuses == [WRONG_GPU, 0]
    assert "is for sm_100a" in outcomes[0] and outcomes[1] == "ran"
