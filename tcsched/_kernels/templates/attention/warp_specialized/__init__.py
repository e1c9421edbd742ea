"""What attention by wgmma and by tcgen05 share: a producer warpgroup, its pipelines, and the rules and costs."""
