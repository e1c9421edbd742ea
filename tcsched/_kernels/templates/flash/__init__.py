"""The `flash` template: attention in one kernel, by FlashAttention's online softmax and mma.sync, from sm_80."""
