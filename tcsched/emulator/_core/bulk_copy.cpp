// TMA: cp.async.bulk and cp.async.bulk.tensor, to and from shared memory.
//
// The bytes move at once. A load stays marked as in flight until its mbarrier's phase ends, and a store counts as
// reading its source until a wait_group covers it.
#include "memory.h"
#include "tensor_map.h"

namespace tcemu {
namespace {

// A run of shared memory, of which the bytes from `first` to `end` stand for global memory from `address` on.
struct Line {
  u64 address;
  u32 bytes, first, end;
};

struct Transfer {
  std::vector<Line> lines;
  u32 bytes = 0, alignment = 16, swizzle_bytes = 0;
  Piece fill{};
};

// The addresses are shared memory, then global memory or the tensor map, then the mbarrier. The last input is the
// mask of a multicast. Before it: the size.
Transfer plain_transfer(Warp& warp, const Op& op, u32 lane) {
  const u32 bytes = warp.row(op.rows[0])[lane];
  const u64 address = address_of(warp, op.addresses[1], lane);
  if (bytes % 16) fail("misaligned", lane, "a bulk copy of %u bytes is not a multiple of 16", bytes);
  check_alignment(address, 16, lane);
  return {{{address, bytes, 0, bytes}}, bytes};
}

TensorMap tensor_map_at(Warp& warp, const Op& op, const Address& operand, u32 lane) {
  const Location location = resolve(operand.space, address_of(warp, operand, lane));
  if (location.space != Space::Param && location.space != Space::Global)
    fail("bad operand", lane, "a tensor map must lie in parameter, constant or global memory");
  check_alignment(location.address, 64, lane);
  TensorMap map;
  std::memcpy(&map,
              location.space == Space::Param
                  ? read_param(*warp.block, location.address, TCEMU_TENSOR_MAP_BYTES, lane)
                  : warp.block->global.read(location.address, TCEMU_TENSOR_MAP_BYTES, warp, op, lane),
              sizeof map);
  if (const char* rule = broken_rule(map)) fail("bad operand", lane, "not a valid tensor map: %s", rule);
  return map;
}

// Inputs: the box's coordinates, innermost first, and the mask.
template <bool stores> Transfer tensor_transfer(Warp& warp, const Op& op, u32 lane) {
  const TensorMap map = tensor_map_at(warp, op, op.addresses[1], lane);
  const size_t given = op.rows.size() - 1;
  if (map.rank != given) fail("bad operand", lane, "%zu coordinates for rank %u", given, map.rank);
  const s64 element = s64(map.strides[0]);
  const u32 line_bytes = u32(map.box[0] * element);
  if (map.swizzle_bytes && line_bytes != map.swizzle_bytes)
    fail("unsupported", lane, "a box of %u-byte rows under a %u-byte swizzle", line_bytes, map.swizzle_bytes);
  s64 corner[5];
  u64 counts[5], lines = 1;
  for (u32 axis = 0; axis < map.rank; ++axis) {
    corner[axis] = s32(warp.row(op.rows[axis])[lane]);
    if (stores && corner[axis] < 0)
      fail("out of bounds", lane, "a tensor store may not start at a negative coordinate");
    counts[axis] = (map.box[axis] + map.element_strides[axis] - 1) / map.element_strides[axis];
    if (axis) lines *= counts[axis];
  }
  check_alignment(map.address + corner[0] * element, 16, lane);

  Transfer transfer;
  transfer.bytes = u32(std::min<u64>(lines * line_bytes, ~0u));
  transfer.alignment = 128;
  transfer.swizzle_bytes = map.swizzle_bytes;
  if (map.nan_fill) std::memset(&transfer.fill, 0xFF, sizeof transfer.fill);
  const u32 first = u32(std::clamp<s64>(-corner[0], 0, map.box[0]) * element);
  const u32 end = u32(std::clamp<s64>(s64(map.dims[0]) - corner[0], 0, map.box[0]) * element);
  for (u64 number = 0; number < lines; ++number) {
    Line line{map.address + corner[0] * element, line_bytes, first, end};
    u64 rest = number;
    for (u32 axis = 1; axis < map.rank; rest /= counts[axis++]) {
      const u64 coordinate = corner[axis] + rest % counts[axis] * map.element_strides[axis];
      if (coordinate >= map.dims[axis]) line.first = line.end = 0;
      line.address += coordinate * map.strides[axis];
    }
    transfer.lines.push_back(line);
  }
  return transfer;
}

// Calls move(shared address, global address, bytes inside the tensor) for each 16 bytes.
template <class Move> void each_chunk(Block& block, const Op& op, const Transfer& transfer, u32 offset, Move move) {
  tcemu_counts* counts = block.counts_for(op);
  for (const Line& line : transfer.lines) {
    if (counts && line.first < line.end) count_global_range(*counts, line.address + line.first, line.end - line.first);
    for (u32 at = 0; at < line.bytes; at += 16, offset += 16) {
      const u32 inside = at < line.first || at >= line.end ? 0 : std::min(16u, line.end - at);
      move(swizzled(offset, transfer.swizzle_bytes), line.address + at, inside);
    }
  }
}

// The PTX ISA has the copy reach its mbarrier through the generic proxy, and Triton sets up and arms a barrier in one
// thread with no fence. A barrier that is handed to another thread must have one, as in NVIDIA's own kernels.
void check_set_up(const Warp& warp, const MBarrier& barrier, u32 lane) {
  if (barrier.ready_for_tma || barrier.init_thread == warp.thread(lane)) return;
  if (warp.clock.fenced[barrier.init_thread / kLanes] < barrier.init_epoch)
    fail("missing fence", lane,
         "no fence.mbarrier_init or fence.proxy.async followed another thread's mbarrier.init at line %u",
         barrier.init_line);
}

// With cta_group::2, a copy signals whichever block of its target's pair is as odd or even as the mbarrier's address.
Block& signalled_block(Block& target, const Block& addressed, bool multicasts, bool in_pairs, u32 lane) {
  if (in_pairs && target.cluster.size % 2) fail("bad operand", lane, "cta_group::2 needs a cluster of pairs of blocks");
  Block& signalled = in_pairs ? target.cluster.blocks[(target.rank & ~1u) | (addressed.rank & 1)] : target;
  if (!multicasts && &signalled != &addressed)
    fail("bad operand", lane, "a copy to the block of rank %u cannot signal an mbarrier in that of rank %u",
         target.rank, addressed.rank);
  return signalled;
}

// A multicast reads global memory once. Options: multicasts, cta_group::2.
template <auto describe_transfer> Mask start_load(Warp& warp, const Op& op, Mask active) {
  Block& block = *warp.block;
  for (u32 lane : each(active)) {
    const Transfer transfer = describe_transfer(warp, op, lane);
    const SharedPlace place = shared_place(warp, op.addresses[0], lane, transfer.bytes, transfer.alignment);
    const SharedPlace signal = shared_place(warp, op.addresses[2], lane, 8, 8);
    const bool multicasts = op.options[0];
    const Mask ranks =
        multicasts ? multicast_ranks(warp, warp.row(op.rows.back())[lane], lane) : 1u << place.block.rank;
    Block* targets[kMaxClusterSize];
    u32 count = 0;
    for (u32 rank : each(ranks)) {
      Block& target = *(targets[count++] = &block.cluster.blocks[rank]);
      check_has_started(target, warp, lane);
      Block& signalled = signalled_block(target, signal.block, multicasts, op.options[1], lane);
      MBarrier& barrier = mbarrier_for_copy(warp, op, {signalled, signal.offset}, lane);
      if (block.races) check_set_up(warp, barrier, lane);
      signal_on_landing(warp, op, lane, barrier, {target, place.offset}, transfer.bytes);
    }
    const Accessor who{&warp.clock, warp.agent, warp.agent, kInFlight, lane, op.line, true};
    Block& first_target = *targets[0];
    each_chunk(block, op, transfer, place.offset, [&](u32 offset, u64 address, u32 inside) {
      Piece piece = transfer.fill;
      if (inside) copy_piece(piece.bytes, block.global.read(address, inside, warp, op, lane), inside);
      write_shared(first_target, offset, piece.bytes, 16, who);
      for (u32 i = 1; i < count; ++i) write_shared(*targets[i], offset, piece.bytes, 16, who);
    });
  }
  return 0;
}

u32 store_agent(const Warp& warp) { return warp.block->agents.first_bulk_store + warp.agent; }

template <auto describe_transfer> Mask start_store(Warp& warp, const Op& op, Mask active) {
  Block& block = *warp.block;
  for (u32 lane : each(active)) {
    warp.last_bulk_store[lane] = ++warp.bulk_stores;
    warp.bulk_store_line = op.line;
    const Accessor who{&warp.clock, warp.agent, store_agent(warp), warp.bulk_stores, lane, op.line, true};
    const Transfer transfer = describe_transfer(warp, op, lane);
    const u32 source = shared_offset(warp, op.addresses[0], lane, transfer.bytes, transfer.alignment);
    each_chunk(block, op, transfer, source, [&](u32 offset, u64 address, u32 inside) {
      if (inside) block.global.write(address, read_shared(block, offset, 16, who), inside, warp, op, lane);
    });
  }
  return 0;
}

Mask commit_group(Warp& warp, const Op&, Mask active) {
  for (u32 lane : each(active)) {
    check_backlog(warp.bulk_groups[lane].size(), lane);
    warp.bulk_groups[lane].push_back(warp.last_bulk_store[lane]);
  }
  return 0;
}

// Options: how many of the latest groups may stay in flight, whether the others need only have read their sources.
Mask wait_group(Warp& warp, const Op& op, Mask active) {
  constexpr size_t kKeptGroups = 64;  // for a later wait without .read
  Mask waiting = warp.clock.awaited.lanes;
  for (u32 lane : each(active)) {
    std::vector<u32>& groups = warp.bulk_groups[lane];
    if (groups.size() <= op.options[0]) continue;
    const u32 last_store = groups[groups.size() - 1 - op.options[0]];
    warp.bulk_stores_waited = std::max(warp.bulk_stores_waited, last_store);
    waiting |= Mask{last_store != 0} << lane;
    if (!op.options[1] && last_store && warp.block->global.follows_ordering()) {
      u32& written = warp.clock.seen[warp.block->agents.first_bulk_write + warp.agent];
      written = std::max(written, last_store);
    }
    const size_t kept = op.options[0] + (op.options[1] ? kKeptGroups : 0);
    groups.erase(groups.begin(), groups.end() - std::min(kept, groups.size()));
  }
  if (warp.bulk_stores) warp.clock.awaited = {store_agent(warp), warp.bulk_stores_waited, waiting};
  return 0;
}

Mask prefetch_tensor_map(Warp& warp, const Op& op, Mask active) {
  for (u32 lane : each(active)) tensor_map_at(warp, op, op.addresses[0], lane);
  return 0;
}

}  // namespace

void add_bulk_copies(Operations& table) {
  table["bulk.load"] = start_load<plain_transfer>;
  table["bulk.store"] = start_store<plain_transfer>;
  table["tensor.load"] = start_load<tensor_transfer<false>>;
  table["tensor.store"] = start_store<tensor_transfer<true>>;
  table["bulk.commit_group"] = commit_group;
  table["bulk.wait_group"] = wait_group;
  table["prefetch.tensormap"] = prefetch_tensor_map;
}

}  // namespace tcemu
