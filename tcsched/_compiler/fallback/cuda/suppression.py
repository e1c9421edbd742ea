"""The kernel of non-maximum suppression, in which a block takes one class of one image at a time.

It lists the boxes whose scores pass the threshold, sorts the list, and goes through it with a thread for each box. A
box is compared only with those that were kept and with its own warp's, so there is no matrix of all pairs.
"""

import string

from tcsched._base.sizes import minimum, symbol
from tcsched._kernels.toolchain.dependent_launch import WAIT
from tcsched._runtime.program import Launch, Pointer, Program, Scalar

NAME = "non_max_suppression"
MOST_BLOCKS = 256  # Each has a list of its own in the workspace, so that does not grow with a large batch.
_THREADS = 512
_MOST_BOXES = 2**29  # The sort doubles an int until it covers them.

_SOURCE = r"""
namespace suppression {
typedef unsigned long long Key;
constexpr int THREADS = $THREADS, WARPS = THREADS / 32, TILE = 2048;
constexpr unsigned ALL_LANES = ~0u;

// Keys ascend as scores descend, and then as the boxes' numbers ascend. NaN is the highest score, and -0 equals 0.
INLINE Key key_of(float score, int box) {
  const unsigned bits = score != score ? 0x7fffffffu : score == 0 ? 0u : __float_as_uint(score);
  return (Key)(bits >> 31 ? bits : bits ^ 0x7fffffffu) << 32 | (unsigned)box;
}

// Writes a key for each box whose score passes, in no order, and gives their number.
INLINE int list_candidates(const float* scores, int boxes, bool has_threshold, float threshold, Key* keys) {
  __shared__ int warp_counts[WARPS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int own = 0;
  for (int box = threadIdx.x; box < boxes; box += THREADS) own += !has_threshold || scores[box] > threshold;
  int so_far = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, so_far, distance);
    if (lane >= distance) so_far += earlier;
  }
  if (lane == 31) warp_counts[warp] = so_far;
  __syncthreads();
  int count = 0, place = so_far - own;
  for (int other = 0; other < WARPS; ++other) {
    place += other < warp ? warp_counts[other] : 0;
    count += warp_counts[other];
  }
  for (int box = threadIdx.x, end = place + own; place < end; box += THREADS) {
    if (!has_threshold || scores[box] > threshold) keys[place++] = key_of(scores[box], box);
  }
  __syncthreads();
  return count;
}

// A step of a bitonic merge of runs of `run` keys. The first step mirrors the upper half, so that every exchange puts
// the lesser key first. Keys beyond `count` would then never move, and need not exist.
INLINE void exchange(Key* keys, int count, int run, int stride) {
  for (int pair = threadIdx.x;; pair += THREADS) {
    const int low = pair + (pair & -stride), high = low ^ (2 * stride == run ? run - 1 : stride);
    if (low >= count) break;
    if (high >= count) continue;
    const Key first = keys[low], second = keys[high];
    if (first > second) keys[low] = second, keys[high] = first;
  }
  __syncthreads();
}

// Steps whose stride is below a tile are made in shared memory.
INLINE void sort(Key* keys, int count) {
  __shared__ Key tile[TILE];
  for (int run = TILE; run == TILE || run / 2 < count; run *= 2) {
    for (int stride = run / 2; stride >= TILE; stride /= 2) exchange(keys, count, run, stride);
    for (int first = 0; first < count; first += TILE) {
      const int length = min(count - first, TILE);
      for (int at = threadIdx.x; at < length; at += THREADS) tile[at] = keys[first + at];
      __syncthreads();
      for (int size = run == TILE ? 2 : run; size <= run && size / 2 < (run == TILE ? length : count); size *= 2) {
        for (int stride = min(size, TILE) / 2; stride; stride /= 2) exchange(tile, length, size, stride);
      }
      for (int at = threadIdx.x; at < length; at += THREADS) keys[first + at] = tile[at];
    }
    __syncthreads();
  }
}

INLINE float area_of(float4 box) { return __fmul_rn(box.z - box.x, box.w - box.y); }

// Each step is rounded as in onnxruntime, since a fused multiply-add could decide a close case the other way.
// A box with a NaN has an area of NaN, and so overlaps no other.
INLINE bool overlap(float4 a, float4 b, float threshold) {
  const float width = fminf(a.z, b.z) - fmaxf(a.x, b.x), height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
  if (!(width > 0 && height > 0)) return false;
  const float intersection = __fmul_rn(width, height);
  return intersection / (area_of(a) + area_of(b) - intersection) > threshold;
}

// Those of a warp's boxes that `lanes` names and that overlap `own`, as a mask.
INLINE unsigned overlapping(const float4* of_warp, unsigned lanes, float4 own, float threshold) {
  unsigned found = 0;
  for (; lanes; lanes &= lanes - 1) found |= overlap(of_warp[__ffs(lanes) - 1], own, threshold) ? lanes & -lanes : 0;
  return found;
}

// The lanes that keep their boxes, at most `room` of them. A lane's `rivals` are the earlier ones that overlap it.
INLINE unsigned choose_in_warp(bool is_alive, unsigned rivals, int room) {
  unsigned chosen = 0;
  for (unsigned alive = __ballot_sync(ALL_LANES, is_alive); alive && room; --room) {
    const unsigned best = alive & -alive;
    chosen |= best;
    alive &= ~(best | __ballot_sync(ALL_LANES, rivals & best));
  }
  return chosen;
}

// Goes through the sorted keys, writes the numbers of up to `limit` boxes that it keeps, and gives how many.
INLINE int select(const float4* boxes, const Key* keys, int count, int limit, float threshold, int* selected) {
  __shared__ float4 staged[THREADS];
  __shared__ unsigned chosen_by[WARPS];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const unsigned earlier_lanes = (1u << lane) - 1;
  int kept = 0;
  for (int first = 0; first < count && kept < limit; first += THREADS) {
    bool is_alive = first + thread < count;
    const int box = is_alive ? (int)keys[first + thread] : 0;
    const float4 own = boxes[box];
    for (int start = 0; start < kept; start += THREADS) {
      const int length = min(kept - start, THREADS);
      if (thread < length) staged[thread] = boxes[selected[start + thread]];
      __syncthreads();
      for (int at = 0; at < length && is_alive; ++at) is_alive = !overlap(staged[at], own, threshold);
      __syncthreads();
    }
    staged[thread] = own;
    __syncthreads();
    const unsigned alive_before = __ballot_sync(ALL_LANES, is_alive) & earlier_lanes;
    const unsigned rivals = overlapping(staged + 32 * warp, is_alive ? alive_before : 0, own, threshold);
    // The warps decide in turn, and after each the later ones drop what its choice suppresses. Nothing reads
    // `staged` after the last warp's barrier, so the next boxes need no other.
    for (int turn = 0; turn < WARPS && first + 32 * turn < count && kept < limit; ++turn) {
      if (warp == turn) {
        const unsigned chosen = choose_in_warp(is_alive, rivals, limit - kept);
        if (chosen >> lane & 1) selected[kept + __popc(chosen & earlier_lanes)] = box;
        if (lane == 0) chosen_by[turn] = chosen;
      }
      __syncthreads();
      kept += __popc(chosen_by[turn]);
      if (warp > turn && is_alive) is_alive = !overlapping(staged + 32 * turn, chosen_by[turn], own, threshold);
    }
  }
  return kept;
}
}  // namespace suppression

extern "C" __global__ void __launch_bounds__($THREADS) $NAME(
    const float4* corners, const float* scores, const long long* limit, const float* iou_threshold,
    const float* score_threshold, int* selected, long long* counts, suppression::Key* lists,
    long long images, long long classes, int boxes, int capacity, int has_score_threshold) {
  using namespace suppression;
  $WAIT();
  Key* keys = lists + (long long)blockIdx.x * boxes;
  const int most = *limit < 0 ? 0 : *limit < capacity ? (int)*limit : capacity;
  for (long long row = blockIdx.x; row < images * classes; row += gridDim.x) {
    const int count = list_candidates(scores + row * boxes, boxes, has_score_threshold, *score_threshold, keys);
    sort(keys, count);
    const float4* of_image = corners + row / classes * boxes;
    const int kept = select(of_image, keys, count, most, *iou_threshold, selected + row * capacity);
    if (threadIdx.x == 0) counts[row] = kept;
  }
}
"""

INPUTS = ("corners", "scores", "limit", "iou_threshold", "score_threshold")
OUTPUTS = ("selected", "counts", "lists")
_SCALARS = {
    "images": "int64",
    "classes": "int64",
    "boxes": "int32",
    "capacity": "int32",
    "has_score_threshold": "int32",
}
SCALARS = tuple(_SCALARS)


def suppression_program() -> Program:
    source = string.Template(_SOURCE).substitute(THREADS=_THREADS, NAME=NAME, WAIT=WAIT)
    pointers = [Pointer(name, 16 if name == "corners" else 4) for name in (*INPUTS, *OUTPUTS)]
    scalars = [Scalar(symbol(name), dtype) for name, dtype in _SCALARS.items()]
    blocks = minimum(symbol("images") * symbol("classes"), MOST_BLOCKS)
    limits = ((symbol("boxes"), _MOST_BOXES),)
    return Program(source, (Launch(NAME, (blocks, 1, 1), (_THREADS, 1, 1), 0, (*pointers, *scalars), limits),))
