"""The code that only a real GPU reaches, run on the mock driver with a made-up clock."""

import dataclasses
import json

import pytest

from tcsched._base.errors import Failed
from tcsched._cuda import driver
from tcsched._kernels.build import build_kernel
from tcsched._runtime import timing
from tcsched._runtime.vendor import VendorTiming
from tcsched._search.pack import vendor
from tcsched._search.tuner.trial import gpu_trial
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver
from tests.search.log.records import config
from tests.search.tuner.fakes import A100, DENSE

MADE_UP_SECONDS = 0.02


def trials_on_a_pretend_gpu(kernel):
    driver.LocalDevice.is_mock = False
    timing._seconds_between = lambda *events: MADE_UP_SECONDS
    unfused = dataclasses.replace(kernel, workload=as_workload(f"{kernel.workload},epilogue=relu"))
    return gpu_trial(kernel, False), gpu_trial(kernel, True), gpu_trial(unfused, False)


def test_a_kernel_is_timed_only_after_it_passes_and_a_finalist_for_longer():
    kernel = build_kernel(as_workload("dense:m=64,n=64,k=64"), A100, config())
    first, final, unfused = call_on_mock_driver("a100", trials_on_a_pretend_gpu, kernel)
    assert (first.status, first.seconds, final.seconds) == ("ok", MADE_UP_SECONDS, MADE_UP_SECONDS)
    assert final.samples == 3 * first.samples > 0
    assert (unfused.status, unfused.seconds) == ("wrong", None)


class InProcess:
    is_running = True

    def call(self, function, *args, timeout):
        return function(*args)

    def replace(self):
        pass

    close = replace


def test_the_vendors_times_are_written_once_and_a_failure_is_noted(tmp_path, monkeypatch):
    def time_vendor(workload):
        if workload.epilogue:
            raise Failed("out of memory")
        return VendorTiming("cuBLAS", "2.11", timing.Timing(2e-5, 0.01, 9, 1), timing.Timing(1e-5, 0.01, 9, 1))

    monkeypatch.setattr(vendor, "Worker", InProcess)
    monkeypatch.setattr(vendor, "open_gpu", lambda: None)
    monkeypatch.setattr(vendor, "why_no_torch", lambda: None)
    monkeypatch.setattr(vendor, "time_vendor", time_vendor)
    workloads = [as_workload(DENSE + keys) for keys in (",epilogue=relu", ",accumulate=float16,out=float32", "")]
    for _ in range(2):
        (note,) = vendor.time_vendors(workloads, "h100", tmp_path / "vendor.jsonl", float("inf"))
        assert "epilogue=relu: out of memory" in note
    row = json.loads((tmp_path / "vendor.jsonl").read_text())
    assert (row["workload"], row["seconds"], row["product_seconds"]) == (
        DENSE,
        pytest.approx(2e-5),
        pytest.approx(1e-5),
    )
