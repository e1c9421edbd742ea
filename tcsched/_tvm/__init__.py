"""Every use of TVM's private names, pass lists and binary formats. `tests/tvm_internals` pins each one.

The hooks into Relay-era TVM are in `tcsched.relay`, since they run and are tested only under that other release.

Importing this package does nothing, since `import tvm` itself reaches it, through `tcsched._tools.tvm_backend`.
"""
