"""A static shape's configs, for the workload that reads some of that shape's extents at run time."""

import random
from dataclasses import replace

import pytest

import tcsched
from benchmarks.sass import count_cubin
from tcsched._base.errors import Refused
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.build import build_kernel
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.check import check_kernel
from tcsched._runtime.host import Host
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.spec import as_workload
from tests.kernels import test_grouped
from tests.kernels.support import assert_exact_at_three_sizes, on_few_sms, random_pair, sampled, with_run_time_extents

# How many pairs the quick tests run, the slow ones too, and all.
PAIRS = {"wmma": (1, 4, 60), "mma": (1, 5, 80), "grouped": (1, 2, 30), "wgmma": (1, 5, 70), "tcgen05": (1, 4, 60)}
SPLIT = {"template": "mma", "block_m": 32, "block_n": 32, "split_k": 2}


def keeps_its_layout(workload):
    """Whether the tensors are as plain and as aligned at all extents as at the typical ones."""
    if not isinstance(workload, Conv):
        return 1 not in workload.extents.values()
    is_plain = workload.channels_last and not workload.transposed and workload.ci % 16 == 0
    return is_plain and 1 not in (*workload.image, *workload.output_image, workload.n)


def dynamic_pair(template, seed):
    rng = random.Random(f"dynamic {template} {seed}")
    while True:
        name = rng.random()
        spec, gpu, config = test_grouped.random_pair(name) if template == "grouped" else random_pair(template, name)
        static, gpu = as_workload(spec), on_few_sms(gpu)
        workload = with_run_time_extents(static, rng)
        has_run_time_image = bool({*workload.dynamic} & {*"dhw"})
        if reason := TEMPLATES[template].check_config(workload, gpu, config):
            needs_fixed_image = config.get("window_copy") == 2  # TMA's boxes of pixels
            assert not keeps_its_layout(workload) or (has_run_time_image and needs_fixed_image), reason
            continue
        if keeps_its_layout(workload) and not has_run_time_image:
            assert estimate_seconds(workload, gpu, config) == pytest.approx(estimate_seconds(static, gpu, config))
        return workload, gpu, config, rng


@pytest.mark.parametrize(("template", "seed"), [case for name in PAIRS for case in sampled(*PAIRS[name], name)])
def test_a_random_pair_is_exact_at_the_least_a_ragged_and_a_large_size(template, seed):
    workload, gpu, config, rng = dynamic_pair(template, seed)
    assert_exact_at_three_sizes(build_kernel(workload, gpu, config), rng)


def test_one_kernel_runs_at_each_size_and_the_workspace_is_bounded():
    kernel = tcsched.build("batch_matmul:b=1,m=8,n=64,k=512,dynamic=b+m+n+k", "a100", SPLIT)
    rng, taken = random.Random(0), set()
    for _ in range(300):
        extents = {key: rng.choice((1, 8)) * rng.randint(1, rng.choice((4, 99))) for key in "bmnk"}
        running = kernel.running_at(extents)
        taken.add(names := tuple(each.name.removeprefix(kernel.launches[0].name) for each in running.program.launches))
        assert (running.config["split_k"] > 1) == (names == ("",))
        partial_sums = 2 * 4 * extents["b"] * extents["m"] * extents["n"] * (names == ("",))
        assert partial_sums <= kernel.workspace.nbytes_at(extents) <= kernel.most_workspace_bytes
    assert taken == {("",), ("_unsplit",), ("_unaligned",)}
    assert kernel.most_workspace_bytes == (2 * 4 * 32 * 32 + 4) * GPUS["a100"].sms // 2  # with a counter each


@pytest.mark.parametrize("suffix", ["_unsplit", "_unaligned"])
def test_a_check_runs_the_kernels_for_other_extents(suffix):
    kernel = tcsched.build("batch_matmul:b=1,m=8,n=64,k=512,dynamic=b+m+n+k", "a100", SPLIT)
    (launch,) = (each for each in kernel.program.launches if each.name.endswith(suffix))
    without = tuple(replace(each, grid=(1, 1, 1)) if each == launch else each for each in kernel.program.launches)
    broken = replace(kernel, program=replace(kernel.program, launches=without))
    assert "with small integers and b=" in check_kernel(broken).failure


@pytest.mark.parametrize(("gpu", "template"), [("h100", "wgmma"), ("b200", "tcgen05")])
@pytest.mark.slow
def test_rows_beyond_32_bits_are_refused(gpu, template):
    class Idle(Host):
        def _prepare(self, launch):
            return lambda *_: None

        def _clear_counters(self, address, stream):
            pass

    conv = "conv2d:n=1,h=8,w=8,ci=8,co=16,kernel=1,dynamic=n+h+w"
    host = Idle(tcsched.build(conv, gpu, {"template": template}), GPUS[gpu].sms)
    host.launch([16, 32, 48], extents=(2**10, 2**10, 2**10))
    with pytest.raises(Refused, match="counts to 2,147,483,648"):
        host.launch([16, 32, 48], extents=(2**11, 2**10, 2**10))


@pytest.mark.parametrize(("gpu", "template"), [("t4", "wmma"), ("a100", "mma"), ("h100", "wgmma"), ("b200", "tcgen05")])
@pytest.mark.slow
def test_offsets_beyond_32_bits_are_right(gpu, template):
    kernel = tcsched.build("dense:m=128,n=64,k=256,dynamic=m", gpu, {"template": template, "split_k": 2})
    check = check_kernel(replace(kernel, workload=kernel.workload.resized(m=2**25)), macs=2**22)
    assert check.sampled
    assert check.failure is None


@pytest.mark.parametrize(("gpu", "template"), [("t4", "wmma"), ("a100", "mma"), ("h100", "wgmma"), ("b200", "tcgen05")])
@pytest.mark.slow
def test_run_time_rows_cost_the_main_loop_little(gpu, template):
    static = tcsched.build("dense:m=4096,n=768,k=768,epilogue=bias", gpu, {"template": template})
    dynamic = tcsched.build(f"{static.workload},dynamic=m", gpu, static.config)
    assert len(count_cubin(dynamic.cubin).loop) <= 1.05 * len(count_cubin(static.cubin).loop)
