"""The `tcgen05` template: warp-specialised tcgen05.mma, tensor memory and TMA, for data-centre Blackwell."""
