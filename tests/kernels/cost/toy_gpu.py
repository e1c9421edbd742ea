"""Times for a float16 dense from a toy GPU that shares no code and no formula with the cost model.

The cost model combines averages in closed form. This plays one SM's blocks event by event: each K tile queues for the
SM's share of the memory, and then for its tensor cores.
"""

import heapq
import math

# What the toy achieves, all far from the model's defaults
LAUNCH_SECONDS, TENSOR_SHARE, DRAM_SHARE = 6e-6, 0.55, 0.6
L2_BYTES_PER_SECOND, LATENCY_SECONDS = 20e9, 0.4e-6  # of one SM


def dense_seconds(gpu, m, n, k, config):
    rows, columns, depth, stages = (config[key] for key in ("block_m", "block_n", "block_k", "stages"))
    blocks, tile_bytes = math.ceil(m / rows) * math.ceil(n / columns), 2 * (rows + columns) * depth
    steps, busy_sms = math.ceil(k / depth), min(blocks, gpu.sms)
    first_reads = 2 * (m + n) * k / (blocks * steps)  # the bytes of a K tile that no block has brought into L2
    dram_rate = gpu.dram_gb_per_s * 1e9 * DRAM_SHARE / busy_sms
    load = max(tile_bytes / L2_BYTES_PER_SECOND, first_reads / dram_rate)
    store = 2 * rows * columns / min(L2_BYTES_PER_SECOND, dram_rate)
    multiply = 2 * rows * columns * depth * gpu.sms / (gpu.float16_tflops * 1e12 * TENSOR_SHARE)

    waiting = math.ceil(blocks / gpu.sms)
    warps = config["warps_m"] * config["warps_n"]
    resident = min(waiting, max(1, min(gpu.shared_bytes_per_sm // (stages * tile_bytes), 16 // warps)))
    memory_is_free = cores_are_free = 0.0
    # A block's next request: when it is made, and when each of the block's earlier K tiles was multiplied.
    requests, waiting = [(0.0, [])] * resident, waiting - resident
    while requests:
        now, done = heapq.heappop(requests)
        if len(done) == steps:
            memory_is_free = max(now, memory_is_free) + store
            if waiting:
                waiting -= 1
                heapq.heappush(requests, (memory_is_free, []))
            continue
        memory_is_free = max(now, memory_is_free) + load
        cores_are_free = max(memory_is_free + LATENCY_SECONDS, cores_are_free) + multiply
        done = [*done, cores_are_free]
        stage_is_free = done[-stages] if len(done) >= stages else now
        heapq.heappush(requests, (done[-1] if len(done) == steps else stage_is_free, done))
    return LAUNCH_SECONDS + memory_is_free
