"""The shape of one mma.sync. wgmma lays out its accumulator, and steps along K, in the same way."""

MMA_M, MMA_N = 16, 8
MMA_K_BYTES = 32  # m16n8k16 for float16, m16n8k32 for int8
QUAD = 4  # lanes that share a row of the accumulator
