"""Kernels and a model, among the CUDA packages that other people's machines have."""

import json
import subprocess
from pathlib import Path

import pytest

from tcsched._cuda.driver import DRIVER_LIBRARY
from tcsched.emulator._driver import mock_driver_environment
from tcsched.emulator._driver.environment import FOLDER
from tests.install.support import CUDA_LIBRARY, cuda_floors, new_environment, run, without_toolkit

pytestmark = pytest.mark.install

JOB = Path(__file__).with_name("job.py")
# What builds of PyTorch pin: 2.10 its bindings, and later ones NVRTC and the runtime through cuda-toolkit.
CUDA_12_PYTORCH = ("cuda-bindings==12.9.4", "cuda-toolkit[cudart,nvrtc]==12.8.1")
CUDA_13_PYTORCH = ("cuda-bindings>=13.0.3,<14", "cuda-toolkit[cudart,nvrtc]==13.0.3")

# As PyTorch's global dependencies do, this puts CUDA 12 into the global scope. It then uses NVRTC by its bare name.
BESIDE_CUDA_12 = """
import ctypes, runpy, sys, sysconfig
def load():
    for name in ("cuda_runtime/lib/libcudart.so.12", "cuda_nvrtc/lib/libnvrtc.so.12"):
        ctypes.CDLL(f"{sysconfig.get_path('purelib')}/nvidia/{name}", ctypes.RTLD_GLOBAL)
_, when, *sys.argv = sys.argv
if when == "first":
    load()
runpy.run_path(sys.argv[0], run_name="__main__")
load()
everyone, version, program = ctypes.CDLL(None), (ctypes.c_int * 1)(), ctypes.c_void_p()
assert (everyone.cudaRuntimeGetVersion(version), version[0]) == (0, 12080)
assert (everyone.nvrtcVersion(version, (ctypes.c_int * 1)()), version[0]) == (0, 12)
assert not everyone.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void f() {}", b"theirs.cu", 0, None, None)
assert not everyone.nvrtcCompileProgram(program, 0, None)
"""
ON_THE_GPU = """
import numpy as np, tcsched
kernel = tcsched.build("dense:m=40,n=24,k=64", "local")
print(kernel.cuda, *np.unique(kernel(np.ones((40, 64), np.float16), np.ones((24, 64), np.float16))))
"""
ENTRANCES = (
    "import tvm",
    "import tvm, tcsched.topi",
    "import tcsched.topi",
    "from tcsched import compile",
    "from tcsched import load; import tvm",
    "from tcsched import dense; import tvm",
    "import tcsched; tcsched.build('dense:m=16,n=16,k=48')",
    "from tvm import rpc",
    # A checkout that is only on the path has no hook at `import tvm`.
    "sys.modules['tcsched._tools.tvm_backend'] = None; import numpy, tvm, tcsched; "
    "x = tvm.runtime.tensor(numpy.ones((16, 16), 'float16')); tcsched.dense(x, x, device='emulator')",
)


def tvm_has_cuda(python, entrance, folder):
    """The mock driver's libcuda stands in for the driver, but its libcudart is not on the path."""
    driver = f"import ctypes, sys; ctypes.CDLL({str(FOLDER / DRIVER_LIBRARY)!r})"
    script = f"{driver}; {entrance}; print(sys.modules['tvm'].runtime.enabled('cuda'))"
    return {"True\n": True, "False\n": False}[run(*python, "-c", script, cwd=folder)]


def test_beside_the_packages_of_a_cuda_12_or_a_cuda_13_pytorch(wheel, tmp_path):
    programs = new_environment(tmp_path, f"tcsched[onnx] @ {wheel}", *CUDA_12_PYTORCH)
    for when in ("first", "last"):
        command = programs / "python", "-c", BESIDE_CUDA_12, when, JOB, 13
        report = json.loads(run(*command, cwd=tmp_path, TCSCHED_CACHE_DIR=tmp_path / when))
        assert (report["13"]["nvrtc"][:3], report["13"]["unchecked"]) == ("13.", [])

    # NVRTC is now older than the headers beside it, in both versions of CUDA.
    run(programs / "pip", "install", "--quiet", f"tcsched[cuda12] @ {wheel}", *CUDA_13_PYTORCH, cwd=tmp_path)
    assert json.loads(run(programs / "python", JOB, 13, 12, cwd=tmp_path)) == {
        "13": {"nvrtc": "13.0.88", "unchecked": []},
        "12": {"nvrtc": "12.8.93", "unchecked": []},
    }


def test_with_the_oldest_cuda_packages_that_are_allowed(wheel, tmp_path):
    floors, blackwell = cuda_floors(), ["flash_tcgen05", "tcgen05"]  # it came with CUDA 12.8
    pins = [f"{package}=={version}" for package, version in floors.items()]
    programs = new_environment(tmp_path, f"tcsched[cuda12,onnx] @ {wheel}", *pins)
    assert json.loads(run(programs / "python", JOB, 13, 12, cwd=tmp_path)) == {
        "13": {"nvrtc": floors["nvidia-cuda-nvrtc"], "unchecked": []},
        "12": {"nvrtc": floors["nvidia-cuda-nvrtc-cu12"], "unchecked": blackwell},
    }
    run(programs / "tcsched", "pack", "dense:m=64,n=64,k=64", "--gpu=a100", "--trials=1", "--cuda=12", cwd=tmp_path)
    for driver_version, printed in ((12020, "12 64.0"), (13000, "13 64.0")):
        environment = mock_driver_environment("a100", driver_version=driver_version)
        assert run(programs / "python", "-c", ON_THE_GPU, cwd=tmp_path, **environment).strip() == printed
        run(programs / "python", "pack.pyz", "--out", driver_version, cwd=tmp_path, **environment)
    assert tvm_has_cuda([programs / "python"], "import tcsched.topi", tmp_path)  # this order takes the wheel's runtime
    run(programs / "tcsched", "doctor", cwd=tmp_path)


def test_with_no_toolkit(wheel, tmp_path):
    hidden, programs = without_toolkit(), new_environment(tmp_path, f"tcsched[cuda12,onnx] @ {wheel}")
    # The loader notes each library that it starts, in a file for each process.
    python = *hidden, "LD_DEBUG=files", f"LD_DEBUG_OUTPUT={tmp_path / 'loaded'}", programs / "python"
    assert subprocess.run([*hidden, "nvcc", "--version"], capture_output=True).returncode
    report = json.loads(run(*python, JOB, 13, 12, cwd=tmp_path))
    assert report["13"]["unchecked"] == report["12"]["unchecked"] == []

    assert not tvm_has_cuda(python, "sys.modules['tcsched'] = None; import tvm", tmp_path)
    assert [entrance for entrance in ENTRANCES if not tvm_has_cuda(python, entrance, tmp_path)] == []

    started = [line for file in tmp_path.glob("loaded.*") for line in file.read_text().splitlines() if "init: " in line]
    libraries = set(map(Path, CUDA_LIBRARY.findall("\n".join(started))))
    assert {"libcudart.so.13", "libnvrtc.so.13", "libnvfatbin.so.13"} <= {library.name for library in libraries}
    assert [library for library in libraries if not library.resolve().is_relative_to(programs.parent.resolve())] == []
