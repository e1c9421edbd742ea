"""Every use of TVM's private names, pass lists and binary formats. `tests/tvm_internals` pins each one.

Importing this package does nothing, since `import tvm` itself reaches it, through `tcsched._backend`.
"""
