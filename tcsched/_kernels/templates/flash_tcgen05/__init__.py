"""The `flash_tcgen05` template: attention in tensor memory, as FlashAttention-4 does it, for data-centre Blackwell."""
