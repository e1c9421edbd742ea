"""The `flash_wgmma` template: attention by wgmma and TMA, as FlashAttention-3 does it, for sm_90a."""
