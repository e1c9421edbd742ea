"""The host functions that launch kernels, and the device code that is linked into a model."""
