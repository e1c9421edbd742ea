"""The sizes that the instructions and the memories fix."""

from tcsched._cuda.gpus import WARP

WORD_BYTES = 4
SECTOR_BYTES = 32  # the least that global memory transfers
PREFETCH_BYTES = 64  # L2 fetches a pair of sectors from DRAM
CACHE_LINE_BYTES = 128
BANKS_BYTES = 128  # one word from each bank of shared memory

# One mma.sync. wgmma lays out its accumulator, and steps along K, in the same way.
MMA_M, MMA_N = 16, 8
MMA_K_BYTES = 32  # m16n8k16 for float16, m16n8k32 for int8
QUAD = 4  # lanes that share a row of the accumulator
ROWS_AT_ONCE = WARP // QUAD
STEP_K = 8  # packed weights that a lane widens at a time: 16 bytes of float16, for two MMAs

WARPGROUP_WARPS = 4
WARPGROUP = WARPGROUP_WARPS * WARP
WGMMA_M = 64
TCGEN05_M = 128  # a row for each lane of tensor memory
TENSOR_MEMORY_COLUMNS = 512
MAX_MMA_N = 256  # of wgmma and of tcgen05.mma

LINE_BYTES = 128  # of the widest swizzle
SWIZZLE_ALIGNMENT = 1024  # its pattern repeats every eight lines, and is tied to the address
BARRIER_BYTES = 8

# Where a tile's last block adds the parts of a split reduction.
PARTIAL_SUMS_IN_FLIGHT = 16  # vectors that a thread loads before it needs the first
MOST_REDUCTION_ROUNDS = 4  # of such loads. More would take one SM longer than a second launch takes all of them
