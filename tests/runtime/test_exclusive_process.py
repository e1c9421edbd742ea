"""GPUs in exclusive-process mode, which one process at a time may open, as on many clusters."""

import contextlib
import dataclasses
import gc
import json
from unittest import mock

import pytest

import tcsched
from tcsched._cuda.driver import CudaError
from tcsched._runtime.gpu import open_device
from tcsched._search.pack import vendor
from tcsched._search.pack.run import VENDOR_FILE, run_pack
from tcsched._search.tuner.progress import Progress
from tcsched._search.tuner.runners import LocalRunner, gpu_runner
from tcsched._search.tuner.trial import open_gpu
from tcsched.emulator._driver import MockProcess, mock_driver_environment
from tests.compiler.passes.models import model
from tests.runtime.kernels import kernel_of
from tests.runtime.on_mock import on_mock
from tests.runtime.serve.models import two_layers
from tests.search.tuner.fakes import DENSE, PRETEND_A100
from tests.search.tuner.test_pack import pack_of
from tests.search.tuner.workers import has_torch, timed_trial, vendor_row


@pytest.mark.slow
def test_a_pack_hands_the_gpu_to_pytorch_and_takes_it_back(tmp_path, monkeypatch):
    pack_of(tmp_path / "pack.pyz", [DENSE], candidates=4)
    monkeypatch.setattr(vendor, "why_no_torch", has_torch)
    monkeypatch.setattr(vendor, "_vendor_row", vendor_row)
    runner = LocalRunner(timed_trial, PRETEND_A100, prepare=open_gpu)
    with mock.patch.dict("os.environ", mock_driver_environment("a100", exclusive_locks=tmp_path), clear=True):
        summary = run_pack(tmp_path / "pack.pyz", tmp_path, None, Progress(), lambda: runner)
    assert (summary["notes"], summary["failures"], summary["workloads"][0]["untried"]) == ([], {}, 0)
    assert json.loads((tmp_path / VENDOR_FILE).read_text())["workload"] == DENSE


@pytest.mark.slow
def test_the_tuners_next_worker_opens_the_gpu_after_a_fault(tmp_path):
    kernel = kernel_of("plain")
    trapping = dataclasses.replace(kernel, ptx=kernel.ptx.replace("ret;", "trap;"))
    with (
        mock.patch.dict("os.environ", mock_driver_environment("a100", exclusive_locks=tmp_path), clear=True),
        contextlib.closing(gpu_runner(PRETEND_A100)) as runner,
    ):
        assert [runner.run(each, False).status for each in (trapping, kernel)] == ["fault", "ok"]


def child_compiles(folder):
    tcsched.build("dense:m=48,n=24,k=32", "local")
    tcsched.compile(model(two_layers, *[((8, 64), "float16")] * 2), "local", folder / "model.so")
    gc.collect()


@pytest.mark.slow
def test_compiling_does_not_take_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path / "cache"))
    on_mock(child_compiles, tmp_path, exclusive_locks=tmp_path)
    assert not list(tmp_path.glob("*.lock"))


def test_a_gpu_that_another_process_holds_is_said_to_be_so(tmp_path):
    holder = MockProcess(environment=mock_driver_environment("a100", exclusive_locks=tmp_path))
    holder.call(open_gpu)
    with pytest.raises(CudaError, match="exclusive-process mode, and another process has it"):
        on_mock(open_device, exclusive_locks=tmp_path)
    holder.stop()
