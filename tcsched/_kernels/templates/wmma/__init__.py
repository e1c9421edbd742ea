"""The `wmma` template: schedule primitives over our own tensor intrinsics. It serves every GPU from sm_75."""
