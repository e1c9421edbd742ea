"""The mock driver: a libcuda.so.1 and a libcudart.so.13 that run kernels in the emulator.

It takes over a process's CUDA, so it only ever runs in a child. It says so on standard error, and gives no times.
"""

from tcsched.emulator._driver.child import MockProcess, call_on_mock_driver
from tcsched.emulator._driver.environment import (
    driver_counts,
    launch_counts,
    mock_driver_environment,
    run_on_mock_driver,
    warp_instructions,
)
