"""The cost model: how long a kernel would take, from its config and the hardware table. No TVM, compiler or GPU."""
