"""After a kernel's fault every free fails, and TVM aborts the process when one does. Ours must end with an error.

Functions named `child_...` are the whole of a process on the mock driver, which then exits as any program does.
"""

import subprocess
import sys

import numpy as np
import pytest

import tcsched
from tcsched._base.worker import program_calling
from tcsched.emulator._driver import mock_driver_environment
from tests.runtime.on_mock import new_stream, plant_fault
from tests.runtime.serve.models import inputs_for, write_without_barriers
from tests.runtime.serve.test_on_a_gpu import uploaded
from tests.tools.operators.support import K, M, N, integers

GLOBALS = []


def fails():
    return pytest.raises((tcsched.TcschedError, RuntimeError), match=r"LAUNCH_FAILED|out of bounds")


def child_never_closes():
    GLOBALS.append(model := tcsched.load(sys.argv[1]))
    GLOBALS.append(model(uploaded(inputs_for(0, 2, 2))))
    plant_fault(0)


def child_closes_before_anything_has_waited():
    with tcsched.load(sys.argv[1]) as model:
        model(inputs_for(0, 2, 2))
        plant_fault(new_stream())


def child_outgrows_its_buffers():
    model = tcsched.load(sys.argv[1])
    model(inputs_for(0, 2, 2))
    plant_fault(new_stream())
    with fails():
        model(inputs_for(0, 64, 8))


def child_drops_tvm_tensors():
    model, inputs = tcsched.load(sys.argv[1]), uploaded(inputs_for(0, 2, 2))
    outputs = model(inputs)
    plant_fault(0)
    with fails():
        model({**inputs, "y": inputs_for(0, 2, 2)["y"]})
    del inputs, outputs


def child_copies_an_operand():
    x, w = uploaded({"x": integers(M * K + 1), "w": integers(N, K)}).values()
    plant_fault(new_stream())
    with fails():
        tcsched.dense(x._create_view((M, K), relative_byte_offset=2), w, copy=True)


def child_outgrows_a_workspace_and_ends_its_thread():
    from concurrent.futures import ThreadPoolExecutor

    from tests.tools.operators.test_on_a_gpu import SPLIT

    x, w, out = uploaded({"x": integers(M, K), "w": integers(N, K), "out": integers(M, N)}).values()
    GLOBALS.extend([x, w, out])
    plant_fault(new_stream())
    with tcsched.strategy.register("dense", "split", SPLIT), ThreadPoolExecutor(1) as thread:
        for rows in (1, M):
            thread.submit(tcsched.dense, x._create_view((rows, K)), w, out=out._create_view((rows, N))).result()


def run_to_its_end(program, *words):
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {program}", *words]
    return subprocess.run(command, env=mock_driver_environment("h100"), capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "child",
    [
        child_never_closes,
        child_closes_before_anything_has_waited,
        child_outgrows_its_buffers,
        child_drops_tvm_tensors,
        child_copies_an_operand,
        child_outgrows_a_workspace_and_ends_its_thread,
    ],
)
def test_the_process_is_not_aborted(child, dynamic):
    done = run_to_its_end(program_calling(__name__, child.__name__), dynamic.path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_run_command_reports_the_fault(static, tmp_path):
    write_without_barriers(static.path, tmp_path / "broken.so")
    np.savez(tmp_path / "in.npz", **inputs_for(0))
    files = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    program = "from tcsched._tools.cli.main import main; sys.exit(main(sys.argv[1:]))"
    done = run_to_its_end(program, "run", tmp_path / "broken.so", *files)
    assert (done.returncode, "CUDA_ERROR_LAUNCH_FAILED" in done.stderr) == (1, True), done.stderr
