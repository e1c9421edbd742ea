"""Decodes PTX into the flat programs that the core runs. It needs neither NumPy nor the core."""

from tcsched.emulator._ptx.kernel import decode, kernel_names
from tcsched.emulator._ptx.program import Program
