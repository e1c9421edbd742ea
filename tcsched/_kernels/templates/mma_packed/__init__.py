"""The `mma_packed` template: `mma`'s block, whose warps widen packed weights in registers."""
