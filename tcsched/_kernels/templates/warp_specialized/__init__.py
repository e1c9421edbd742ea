"""What warp-specialised templates share: a TMA producer, mbarrier pipelines, a persistent grid and a TMA epilogue."""
