"""The `wgmma` template: warp-specialised wgmma and TMA, for sm_90a."""
