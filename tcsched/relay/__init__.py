"""tcsched's kernels for Relay, in TVM 0.19 and older.

This package needs only the standard library and that TVM. The kernels come from a `tcsched` command in another
environment, since today's TVM cannot share one with a Relay-era TVM.
"""

from tcsched.relay._registration import Registration, register, unregister, workloads

__all__ = ["Registration", "register", "unregister", "workloads"]
