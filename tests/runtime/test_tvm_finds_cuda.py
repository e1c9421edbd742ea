"""TVM loads its CUDA runtime at import, and quietly does without if a library is missing then."""

import subprocess
import sys

from tcsched._cuda.driver import DRIVER_LIBRARY
from tcsched.emulator._driver.environment import FOLDER

# Users lack libcudart at first. A machine with a toolkit has it, so here it is the driver that comes late.
SCRIPT = """
import ctypes, sys, tvm
ctypes.CDLL(sys.argv[1])
import tcsched.topi
print(tvm.runtime.enabled("cuda"))
"""


def test_tvm_gets_its_cuda_runtime_even_if_it_was_imported_first():
    done = subprocess.run([sys.executable, "-c", SCRIPT, FOLDER / DRIVER_LIBRARY], capture_output=True, text=True)
    assert done.stdout.strip() == "True", done.stderr
