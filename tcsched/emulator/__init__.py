"""Runs PTX on the CPU, and reports what a GPU would get wrong only now and then. It gives no times."""

from tcsched.emulator._driver.environment import mock_driver_environment
from tcsched.emulator._run import KernelFault, launch
from tcsched.emulator._stream import Stream

__all__ = ["KernelFault", "Stream", "launch", "mock_driver_environment"]
