"""GPUs by the names that the driver and old logs give them."""

import json
import re
from importlib import metadata

import pytest

import tcsched
from tcsched._cuda.driver import local_device
from tcsched._cuda.gpus import GPUS, describe_device, describe_local, resolve_gpu, stored_gpu
from tcsched._cuda.gpus.table import SM_LIMITS
from tcsched._kernels.cost.physics import clock_of
from tcsched._search.log.record import Record
from tcsched._search.strategy.choice import choose
from tcsched._tools.cli.main import main
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver

SPEC = "dense:m=64,n=64,k=64"
DEVICES = {
    "Tesla T4": "t4",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA A100 80GB PCIe": "a100-pcie",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-PCIE-40GB": "a100-40gb",
    "NVIDIA A30": "a30",
    "NVIDIA A40": "a40",
    "NVIDIA RTX A6000": "rtx-a6000",
    "NVIDIA L40S": "l40s",
    "NVIDIA RTX 6000 Ada Generation": "rtx6000-ada",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA H100 NVL": "h100-nvl",
    "NVIDIA H200 NVL": "h200-nvl",
    "NVIDIA H20": "h20",
    "NVIDIA H20-3e": "h20-3e",
    "NVIDIA GH200 120GB": "gh200",
    "NVIDIA B200": "b200",
    "NVIDIA GH200 480GB": "gh200",
    "NVIDIA GH200 144G HBM3e": "gh200-144g",
    "NVIDIA B300 SXM6 AC": "b300",
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": "rtx-pro6000",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "rtx-pro6000-max-q",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtx-pro6000-server",
    "NVIDIA Thor": "thor",
    "NVIDIA GB10": "gb10",
}


def logged(tmp_path, gpu, arch):
    config = tcsched.space(SPEC, arch)[3]
    record = Record(SPEC, gpu, arch, config, 1, None, "measured", "ok", 5e-6)
    (tmp_path / "log.jsonl").write_text(record.to_line() + "\n")
    return tmp_path / "log.jsonl", config


def test_each_name_of_a_listed_gpu():
    for product, name in DEVICES.items():
        gpu = GPUS[name]
        in_an_old_log = "-".join([*re.findall(r"[a-z0-9]+", product.lower())[1:], f"{gpu.sms}sm"])
        assert resolve_gpu(product) == resolve_gpu(in_an_old_log) == gpu
        assert describe_device(product, gpu.capability, gpu.sms) == gpu
    assert all(resolve_gpu(name.upper()) == gpu for name, gpu in GPUS.items())


def test_the_peaks_imply_a_clock_that_a_gpu_can_have():
    assert {name for name, gpu in GPUS.items() if not 1.2e9 < clock_of(gpu) < 2.7e9} == set()


def test_an_sms_limits_are_those_of_cccl():
    (header,) = (file for file in metadata.files("nvidia-cuda-cccl") if file.match("__device/arch_traits.h"))
    traits = {}
    for arch, body in re.findall(
        r"arch_traits<arch_id::sm_(\d+)>\(\) noexcept\s*\{(.*?)\n\}", header.read_text(), re.S
    ):
        base = re.search(r"::cuda::arch_traits<arch_id::sm_(\d+)>", body)
        own = re.findall(r"max_(shared_memory|threads|blocks)_per_multiprocessor\s*= (\d+)( \* 1024)?;", body)
        traits[int(arch)] = {
            **traits.get(int(base[1]) if base else 0, {}),
            **{k: int(n) * (1024 if kib else 1) for k, n, kib in own},
        }
    known = set(SM_LIMITS) & set(traits)
    assert len(known) >= 10
    for capability in known:
        assert SM_LIMITS[capability] == tuple(traits[capability][key] for key in ("shared_memory", "threads", "blocks"))


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 3090 Ti", "NVIDIA A10G", "a10g-80sm"])
def test_a_near_name_is_not_taken_for_a_listed_gpu(name):
    with pytest.raises(tcsched.TcschedError, match="give its arch"):
        resolve_gpu(name)


def test_an_unlisted_gpu_is_described_from_its_attributes():
    slice_ = describe_device("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 80, 14, {"l2_bytes": 5 << 20, "dram_gb_per_s": 194.4})
    assert (slice_.name, slice_.l2_bytes, slice_.dram_gb_per_s) == ("a100-sxm4-40gb-mig-1g-5gb-14sm", 5 << 20, 194.4)
    assert not slice_.has_published_peaks
    assert (resolve_gpu(slice_.name).name, resolve_gpu(slice_.name).sms) == (slice_.name, 14)


def test_a_listed_gpu_has_the_l2_that_its_driver_reports():
    assert describe_device("NVIDIA H200", 90, 132, {"l2_bytes": 60 << 20}) == GPUS["h200"]
    smaller = describe_device("NVIDIA H200", 90, 132, {"l2_bytes": 50 << 20})
    assert (smaller.name, smaller.l2_bytes, smaller.has_published_peaks) == ("h200", 50 << 20, True)


def test_a_slice_is_named_with_its_sms():
    name = "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    with pytest.raises(tcsched.TcschedError, match="does not give its SMs"):
        resolve_gpu(name)
    assert resolve_gpu(f"{name} 16sm") == describe_device(name, 90, 16)


def test_a_variant_with_other_memory_is_not_taken_for_the_listed_gpu():
    assert describe_device("NVIDIA A40-48Q", 86, 84, {"dram_gb_per_s": 696.1}) == GPUS["a40"]
    variant = describe_device("GRID A100-40C", 80, 108, {"dram_gb_per_s": 1555.2})
    assert (variant.name, variant.dram_gb_per_s) == ("grid-a100-40c-108sm", 1555.2)
    for named_again in (variant, resolve_gpu(variant.name), stored_gpu(variant.name, "sm_80")):
        assert (named_again.name, named_again.has_published_peaks) == (variant.name, False)


def test_a_models_or_a_records_gpu_has_peaks_only_if_it_is_listed():
    assert stored_gpu("h100-pcie-114sm", "sm_90a") == GPUS["h100-pcie"]
    assert stored_gpu("sm_86", "sm_86") == resolve_gpu("sm_86")
    assert (stored_gpu("a10g-80sm", "sm_86").sms, stored_gpu("a10g-80sm", "sm_86").has_published_peaks) == (80, False)
    assert not stored_gpu("of-a-later-release", "sm_86").has_published_peaks


def local_by_its_names():
    gpu = describe_local(local_device())
    return gpu, resolve_gpu(gpu.name), resolve_gpu(local_device().name)


def test_this_machines_unlisted_gpu_goes_by_its_own_names():
    a10g = describe_device("NVIDIA A10G", 86, 80, {"l2_bytes": 3 << 20})
    found = call_on_mock_driver(a10g, local_by_its_names)
    assert set(found) == {a10g}


def test_an_old_logs_name_is_the_listed_gpus(tmp_path):
    log, config = logged(tmp_path, "h100-pcie-114sm", "sm_90a")
    choice = choose(as_workload(SPEC), resolve_gpu("NVIDIA H100 PCIe"), log)
    assert (choice.config, choice.origin, choice.seconds) == (config, "measured", 5e-6)
    assert choose(as_workload(SPEC), GPUS["h100"], log).seconds is None


@pytest.mark.parametrize("name", ["a10g-80sm", "NVIDIA A10G"])
def test_a_logs_unlisted_gpu_can_be_named_and_has_no_roofline(name, tmp_path, capsys):
    log, config = logged(tmp_path, "a10g-80sm", "sm_86")
    page = tmp_path / "page.html"
    assert main(["bench", SPEC, "--gpu", name, "--log", str(log), "--json", "-o", str(page)]) == 0
    (row,) = json.loads(capsys.readouterr().out)["ops"]
    assert (row["config"], row["origin"], row["roofline_share"], row["peak_tflops"]) == (config, "measured", None, None)
    assert "Roofline" not in page.read_text()
    assert main(["log", "show", str(log), "--gpu", name]) == 0
    assert SPEC in capsys.readouterr().out
