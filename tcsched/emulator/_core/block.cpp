// Sets a block up, runs it, and makes the checks that come after its end.
#include "tensor_memory.h"

namespace tcemu {
namespace {

// What unwritten shared memory holds: NaN at first, then a huge number and zero if the block has to be replayed.
constexpr u8 kFirstFill = 0xFF;
constexpr u8 kReplayFills[] = {0x7B, 0x00};

u32 count_warps(u32 threads) { return (threads + kLanes - 1) / kLanes; }

Agents number_agents(const Program& program, u32 warps) {
  const u32 first_bulk_store = warps + (program.has_wgmma ? (warps + 3) / 4 : program.has_tcgen05 ? kMaxMmaThreads : 0);
  const u32 first_mbarrier = first_bulk_store + (program.has_bulk_stores ? warps : 0);
  return {warps, first_bulk_store, first_mbarrier, first_mbarrier, program.has_wgmma ? "wgmma" : "tcgen05.mma"};
}

u32 special_value(const Block& block, const std::string& name, u32 thread) {
  const u32* size = block.launch.block;
  const u32 lane = thread % kLanes, axis = name.back() - 'x';
  const auto starts = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
  if (starts("%tid.")) return coordinates(thread, size)[axis];
  if (starts("%ntid.")) return size[axis];
  if (starts("%nctaid.")) return block.launch.grid[axis];
  if (name == "%laneid") return lane;
  if (name == "%warpid") return thread / kLanes;
  if (name == "%lanemask_eq") return 1u << lane;
  if (name == "%lanemask_lt") return (1u << lane) - 1;
  if (name == "%lanemask_le") return (2u << lane) - 1;
  if (name == "%lanemask_gt") return ~((2u << lane) - 1);
  if (name == "%lanemask_ge") return ~((1u << lane) - 1);
  if (name == "%dynamic_smem_size") return u32(block.launch.shared_bytes);
  return 0;  // %ctaid, which each block sets
}

void broadcast(Warp& warp, u32 row, bool wide, u64 value) {
  if (wide) std::fill_n(warp.wide_row(row), kLanes, value);
  else std::fill_n(warp.row(row), kLanes, u32(value));
}

// No instruction writes these rows, so they last for the whole launch.
void fill_fixed_rows(Warp& warp) {
  const Block& block = *warp.block;
  for (const Constant& constant : block.program.constants) broadcast(warp, constant.row, constant.wide, constant.value);
  for (const ParamRegister& param : block.program.param_registers) {
    u64 value = 0;
    std::memcpy(&value, static_cast<const u8*>(block.launch.params) + param.offset, param.size);
    broadcast(warp, param.row, param.size == 8, value);
  }
  for (const SpecialRegister& special : block.program.specials)
    for (u32 lane = 0; lane < kLanes; ++lane)
      warp.row(special.row)[lane] = special_value(block, special.name, warp.index * kLanes + lane);
}

// The most that ptxas can have given each thread.
u32 registers_at_launch(const Block& block) {
  const u32 fitting = std::min<u32>(256, 65536 / kLanes / u32(block.warps.size()) / 8 * 8);
  return block.program.max_registers ? std::min(block.program.max_registers, fitting) : fitting;
}

void start_warp(Warp& warp) {
  const Block& block = *warp.block;
  static_cast<WarpState&>(warp) = WarpState{};
  warp.live = kAllLanes >> (kLanes - std::min(kLanes, block.threads - warp.index * kLanes));
  warp.paths.push_back({0, warp.live, false});
  warp.register_budget = registers_at_launch(block);
  if (block.program.has_wgmma) warp.wgmma_uses.resize(block.program.rows);
  for (const SpecialRegister& special : block.program.specials)
    if (special.name[1] == 'c') broadcast(warp, special.row, false, block.index[special.name.back() - 'x']);
}

// The next block gets this shared memory as soon as the last warp exits.
void check_nothing_is_in_flight(const Block& block) {
  for (const Warp& warp : block.warps)
    if (warp.bulk_stores_waited < warp.bulk_stores) {
      const u32 lane =
          u32(std::max_element(warp.last_bulk_store, warp.last_bulk_store + kLanes) - warp.last_bulk_store);
      throw describe(block, {"race", lane, "the block ends before this bulk store is known to have read its source"},
                     warp.index, warp.bulk_store_line);
    }
  for (const auto& [offset, barrier] : block.mbarriers)
    for (const Delivery& delivery : barrier.in_flight)
      if (delivery.bytes)
        throw describe(block, {"race", delivery.thread % kLanes, "the block ends, and nobody has waited for this copy"},
                       delivery.thread / kLanes, delivery.line);
}

void run_once(Block& block, u8 fill) {
  std::fill(block.shared.begin(), block.shared.end(), fill);
  if (block.races) block.races->reset();
  block.agents.count = block.agents.first_mbarrier;
  block.barriers.clear();
  block.mbarriers.clear();
  block.live_warps = u32(block.warps.size());
  block.steps = block.spare_registers = 0;
  for (Warp& warp : block.warps) start_warp(warp);
  if (block.program.has_tcgen05) block.tensor_memory = std::make_unique<TensorMemory>(block);
  run_warps(block);
  if (block.tensor_memory) block.tensor_memory->check_all_is_freed();
  if (block.races) check_nothing_is_in_flight(block);
}

// Reading unwritten memory is fine while the value is thrown away, as with the padding of an edge tile. To tell, run
// the block again on other garbage: every store to global memory must come out the same.
void check_garbage_is_unused(Block& block) {
  const auto blame_the_read = [&](const char* detail) {
    const u32 thread = block.unwritten_read_thread;
    return describe(block, {"unwritten shared memory", thread % kLanes, detail}, thread / kLanes,
                    block.unwritten_read_line);
  };
  if (!block.global.can_replay())
    throw blame_the_read("the value cannot be followed in a block with atomics, or with millions of stores");
  block.counting = false;
  for (u8 fill : kReplayFills) {
    block.global.start_replay();
    run_once(block, fill);
    if (!block.global.replay_is_complete()) throw blame_the_read("which stores run depends on it");
  }
}

}  // namespace

Block::Block(const Program& program, const tcemu_launch_args& launch, Allocations& allocations)
    : program(program),
      launch(launch),
      threads(launch.block[0] * launch.block[1] * launch.block[2]),
      shared_end(launch.shared_bytes ? program.dynamic_shared_start + u32(launch.shared_bytes)
                                     : kSharedStart + program.static_shared_bytes),
      warps(count_warps(threads)),
      shared(shared_end > kSharedStart ? shared_end : 0),
      global(allocations, launch.checks),
      agents(number_agents(program, count_warps(threads))),
      counts(launch.counts ? program.ops.size() : 0),
      registers(warps.size() * program.rows),
      local(warps.size() * kLanes * program.local_bytes) {
  if (launch.checks && !shared.empty()) races.emplace(shared_end, agents);
  for (u32 number = 0; number < warps.size(); ++number) {
    Warp& warp = warps[number];
    warp.block = this;
    warp.index = number;
    warp.rows = registers.data() + size_t{number} * program.rows;
    warp.local = local.data() + size_t{number} * kLanes * program.local_bytes;
    fill_fixed_rows(warp);
  }
}

Block::~Block() = default;

void Block::run(u64 linear_index) {
  index = coordinates(linear_index, launch.grid);
  counting = launch.counts != nullptr;
  unwritten_read_line = 0;
  global.start_block(linear_index, races.has_value());
  run_once(*this, kFirstFill);
  if (unwritten_read_line) check_garbage_is_unused(*this);
  global.end_block();
}

}  // namespace tcemu
