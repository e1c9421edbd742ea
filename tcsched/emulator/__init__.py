"""Runs PTX on the CPU, and reports what a GPU would get wrong only now and then. It gives no times."""

from tcsched.emulator._fault import KernelFault
from tcsched.emulator._run import launch

__all__ = ["KernelFault", "launch"]
