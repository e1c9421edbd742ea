// tcgen05.mma and tcgen05.commit. One thread starts a whole MMA, whose accumulator is in tensor memory.
//
// With cta_group::2, each block of the pair holds half the rows of A and D, and half the columns of B.
#include "halves.h"
#include "matrix_descriptor.h"
#include "tensor_memory.h"

namespace tcemu {
namespace {

// The instruction descriptor of kind::f16 and kind::i8.
struct Instruction {
  Instruction(u32 bits, bool integers, u32 blocks, u32 lane) {
    const auto field = [&](u32 first, u32 count) { return bits >> first & ((1u << count) - 1); };
    const auto refuse = [&](const char* why) { fail("bad operand", lane, "instruction descriptor %#x %s", bits, why); };
    if (field(0, 3) || field(6, 1) || field(23, 1) || field(29, 3)) refuse("sets a reserved, sparse or .ws bit");
    const u32 d = field(4, 2), a = field(7, 3), b = field(10, 3);
    if (a > 1 || b > 1 || (integers ? d != 2 : d > 1 || a != b || a > d)) refuse("has types that its kind lacks");
    if (integers ? field(13, 2) : field(3, 1)) refuse("negates integers or saturates floats");
    const auto type = [&](u32 code) {
      return integers ? (code ? Element::S8 : Element::U8) : code ? Element::BF16 : Element::F16;
    };
    a_type = type(a), b_type = type(b);
    accumulation = {d == 0 ? Element::F16 : d == 1 ? Element::F32 : Element::S32, field(3, 1) != 0};
    negates = field(13, 1) != field(14, 1);
    a_transposed = field(15, 1), b_transposed = field(16, 1);
    n = field(17, 6) * 8, m = field(24, 5) * 16;
    if (m != 64 * blocks && m != 128 * blocks)
      refuse(blocks == 1 ? "has an M other than 64 and 128" : "has an M other than 128 and 256");
    const bool by_sixteens = integers && (blocks == 2 || n > 32 || b_transposed);
    if (!n || n > kMaxColumns || n % (blocks * (by_sixteens ? 16 : 8))) refuse("has an N that is not valid");
  }

  u32 m, n;
  Element a_type, b_type;
  Accumulation accumulation;
  bool negates, a_transposed, b_transposed;
};

MatrixDescriptor matrix_descriptor(u64 bits, u32 lane) {
  const u32 mode = bits >> 61;
  if ((bits >> 46 & 7) != 1 || bits >> 53 & 0xFF || (mode % 2 && mode != 1))
    fail("bad operand", lane,
         "a tcgen05 matrix descriptor needs 1 in bits 46 to 48, 0 in 53 to 60, and a swizzle mode");
  if (mode == 1 || bits >> 52 & 1)
    fail("unsupported", lane, "a matrix descriptor with 32-byte atoms or an absolute leading address");
  return {bits, mode ? 256u >> mode / 2 : 0, lane};
}

// A matrix in tensor memory. With 64 rows it takes the first or the last 16 of each warp's 32 lanes. In a pair, it
// takes the first 64 lanes for the first `half` of B, and the last 64 for the second.
struct Matrix {
  Matrix(u32 address, u32 rows, u32 columns, u32 blocks, u32 half, u32 lane)
      : first_lane(address >> 16), rows(rows), is_scattered(rows == 64 && blocks == 1) {
    if (first_lane && (!is_scattered || first_lane != kLaneGroup))
      fail("misaligned", lane, "a matrix of %u rows cannot start at lane %u of tensor memory", rows, first_lane);
    if (rows == 64) first_lane += half * 64;
    const u32 groups = rows == 128 ? 0xFFu : is_scattered ? 0x55u : 0x0Fu;
    region = {groups << first_lane / kLaneGroup, address & 0xFFFF, columns};
  }
  u32 lane_of(u32 row) const {
    return first_lane + (is_scattered ? row / kLaneGroup * kLanes + row % kLaneGroup : row);
  }

  u32 first_lane, rows;
  bool is_scattered;
  TensorRegion region;
};

void read_rows(float* values, TensorMemory& memory, const Matrix& a, Element type) {
  u32 words[kTensorLanes * kDepthBytes / 4];
  for (u32 row = 0; row < a.rows; ++row)
    for (u32 column = 0; column < a.region.columns; ++column)
      words[row * a.region.columns + column] = memory.column(a.region.column + column)[a.lane_of(row)];
  widen(values, words, a.rows * kDepthBytes / bytes_of(type), type);
}

// A float16 takes a word's low half. The PTX ISA does not say what the other half holds.
void add_column(u32* column, const Matrix& d, const float* product, bool adds, Accumulation how) {
  if (!adds)
    for (u32 row = 0; row < d.rows; ++row) column[d.lane_of(row)] = 0;
  if (how.type == Element::F16) {
    for (u32 row = 0; row < d.rows; ++row) {
      u32& word = column[d.lane_of(row)];
      word = 0xFFFF0000 | float_to_f16(f16_to_float(u16(word)) + product[row]);
    }
    return;
  }
  for (u32 row = 0; row < d.rows; row += kLanes) {
    if (d.rows == kTensorLanes) {
      accumulate(column + row, column + row, product + row, how);
      continue;
    }
    Row sums;
    for (u32 i = 0; i < kLanes; ++i) sums.lane[i] = column[d.lane_of(row + i)];
    accumulate(&sums, &sums, product + row, how);
    for (u32 i = 0; i < kLanes; ++i) column[d.lane_of(row + i)] = sums.lane[i];
  }
}

// The matmul is computed transposed, as tensor memory is kept by columns.
void add_product(TensorMemory& memory, const Matrix& d, const float* a_by_k, Tile b, u32 depth, bool adds,
                 Accumulation how) {
  for (u32 first = 0; first < d.region.columns; first += 8) {
    alignas(32) float product[8 * kTensorLanes];
    multiply(product, {b.values + first * b.row_stride, b.row_stride, b.column_stride}, a_by_k, 8, d.rows, depth);
    for (u32 i = 0; i < 8; ++i)
      add_column(memory.column(d.region.column + first + i), d, product + i * d.rows, adds, how);
  }
}

// Inputs: D's address, A's descriptor or address, B's descriptor, the instruction descriptor, whether to add to D, and
// perhaps the mask of disabled lanes. Options: integers, A is in tensor memory.
void multiply_async(Warp& warp, const Op& op, u32 lane) {
  Block& own = *warp.block;
  const auto input = [&](size_t index) { return warp.row(op.rows[index])[lane]; };
  const auto descriptor = [&](size_t index) { return matrix_descriptor(warp.wide_row(op.rows[index])[lane], lane); };
  for (size_t index = 5; index < op.rows.size(); ++index)
    if (input(index)) fail("unsupported", lane, "an MMA with disabled output lanes");
  const u32 blocks = own.program.cta_group;
  const auto block_of = [&](u32 half) -> Block& { return own.cluster.blocks[own.rank / blocks * blocks + half]; };
  const Instruction mma(input(3), op.options[0], blocks, lane);
  const u32 rows = mma.m / blocks, columns = mma.n / blocks, depth = kDepthBytes / bytes_of(mma.a_type);
  const bool adds = has_lane(warp.predicate(op.rows[4]), lane), a_is_in_tensor_memory = op.options[1];
  TensorMemory::Queue& queue = own.tensor_memory->queue_of(warp, lane);
  const Accessor who{&warp.clock, warp.agent, queue.agent, ++queue.issued, lane, op.line, true};

  alignas(32) float a[kTensorLanes * kDepthBytes], a_by_k[kTensorLanes * kDepthBytes], b[kMaxColumns * kDepthBytes];
  Tile b_tiles[2];
  for (u32 half = 0; half < blocks; ++half) {
    Block& block = block_of(half);
    check_has_started(block, warp, lane);
    if (&block != &own) block.note({warp.thread(lane), op.line, queue.agent, queue.issued});
    b_tiles[half] =
        read_operand(b + half * columns * depth, block, who, descriptor(2), mma.b_transposed, 0, columns, mma.b_type);
  }
  for (u32 part = 0; part < blocks * blocks; ++part) {
    Block& block = block_of(part / blocks);
    TensorMemory& memory = *block.tensor_memory;
    const u32 half = part % blocks;
    const Matrix d(input(0) + (rows == 128 ? half * columns : 0), rows, columns, blocks, half, lane);
    if (a_is_in_tensor_memory) {
      const Matrix in_memory(input(1), rows, kDepthBytes / 4, blocks, half, lane);
      if (mma.a_transposed || in_memory.first_lane != d.first_lane)
        fail("bad operand", lane, "in tensor memory, A cannot be transposed, and must start at the same lane as D");
      memory.check_written(in_memory.region, lane);
      memory.touch(in_memory.region, {warp, lane, op.line, false, queue.agent, queue.issued});
      read_rows(a, memory, in_memory, mma.a_type);
    } else {
      read_operand(mma.a_transposed ? a_by_k : a, block, who, descriptor(1), mma.a_transposed, 0, rows, mma.a_type);
    }
    if (!mma.a_transposed) transpose(a_by_k, a, rows, depth);
    if (mma.negates)
      for (u32 i = 0; i < rows * depth; ++i) a_by_k[i] = -a_by_k[i];

    if (adds) memory.check_written(d.region, lane);
    const u32 pipeline = (d.region.column * 2 * kMaxColumns + mma.n) << 8 | d.region.groups;
    memory.touch(d.region, {warp, lane, op.line, true, queue.agent, queue.issued, pipeline});
    add_product(memory, d, a_by_k, b_tiles[half], depth, adds, mma.accumulation);
  }
  own.count_macs(op, mma.m * mma.n * depth);
}

// Whoever waits for this phase learns that the thread's MMAs so far are complete. Input: perhaps a multicast's mask.
void commit(Warp& warp, const Op& op, u32 lane) {
  const TensorMemory::Queue& queue = warp.block->tensor_memory->queue_of(warp, lane);
  const SharedPlace place = shared_place(warp, op.addresses[0], lane, 8, 8);
  const Mask ranks = op.rows.empty() ? 1u << place.block.rank : multicast_ranks(warp, warp.row(op.rows[0])[lane], lane);
  // Every mbarrier is touched before any is signalled, so that each signal's release covers them all.
  MBarrier* barriers[kMaxClusterSize];
  for (u32 rank : each(ranks))
    barriers[rank] = &mbarrier_at(warp, op, {warp.block->cluster.blocks[rank], place.offset}, lane);
  for (u32 rank : each(ranks)) arrive_on_completion(warp, *barriers[rank], lane, queue.agent, queue.issued);
}

template <auto run> Mask by_each_thread(Warp& warp, const Op& op, Mask active) {
  for (u32 lane : each(active)) run(warp, op, lane);
  return 0;
}

}  // namespace

void add_tcgen05_mma_operations(Operations& table) {
  table["tcgen05.mma"] = by_each_thread<multiply_async>;
  table["tcgen05.commit"] = by_each_thread<commit>;
}

}  // namespace tcemu
