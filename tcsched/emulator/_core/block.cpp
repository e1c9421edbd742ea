// Sets a block up, and makes the checks that come after its end.
#include "tensor_memory.h"

namespace tcemu {
namespace {

u32 special_value(const Block& block, const std::string& name, u32 thread) {
  const Cluster& cluster = block.cluster;
  const u32* size = block.launch.block;
  const u32 lane = thread % kLanes, axis = name.back() - 'x';
  const auto starts = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
  if (starts("%tid.")) return coordinates(thread, size)[axis];
  if (starts("%ntid.")) return size[axis];
  if (starts("%nctaid.")) return block.launch.grid[axis];
  if (starts("%nclusterid.")) return cluster.grid[axis];
  if (starts("%cluster_nctaid.")) return cluster.shape[axis];
  if (starts("%cluster_ctaid.")) return coordinates(block.rank, cluster.shape.data())[axis];
  if (name == "%cluster_nctarank") return cluster.size;
  if (name == "%cluster_ctarank") return block.rank;
  if (name == "%is_explicit_cluster") return block.launch.cluster[0] || block.program.required_cluster[0] ? ~0u : 0;
  if (name == "shared memory") return block.rank << kRankShift;
  if (name == "dynamic shared memory") return (block.rank << kRankShift) + block.program.dynamic_shared_start;
  if (name == "%laneid") return lane;
  if (name == "%warpid") return thread / kLanes;
  if (name == "%lanemask_eq") return 1u << lane;
  if (name == "%lanemask_lt") return (1u << lane) - 1;
  if (name == "%lanemask_le") return (2u << lane) - 1;
  if (name == "%lanemask_gt") return ~((2u << lane) - 1);
  if (name == "%lanemask_ge") return ~((1u << lane) - 1);
  if (name == "%dynamic_smem_size") return u32(block.launch.shared_bytes);
  return 0;  // %ctaid and %clusterid, which each block sets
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
  warp.clock.clear(block.agents.count);
  warp.live = kAllLanes >> (kLanes - std::min(kLanes, block.threads - warp.index * kLanes));
  warp.paths.push_back({0, warp.live, false});
  warp.register_budget = registers_at_launch(block);
  if (block.program.has_wgmma) warp.wgmma_uses.resize(block.program.rows);
  for (const SpecialRegister& special : block.program.specials) {
    if (special.name[1] != 'c') continue;
    const u32 axis = special.name.back() - 'x';
    if (special.name.rfind("%ctaid.", 0) == 0) broadcast(warp, special.row, false, block.index[axis]);
    else if (special.name.rfind("%clusterid.", 0) == 0)
      broadcast(warp, special.row, false, block.index[axis] / block.cluster.shape[axis]);
  }
}

[[noreturn]] void fail_at_end(const Block& block, u32 thread, u32 line, const std::string& detail) {
  throw describe(block.cluster.warp(thread / kLanes), {"race", thread % kLanes, detail}, line);
}

// The next block gets this shared memory as soon as the last warp exits.
void check_nothing_is_in_flight(const Block& block) {
  for (const Warp& warp : block.warps)
    if (warp.bulk_stores_waited < warp.bulk_stores) {
      const u32 lane =
          u32(std::max_element(warp.last_bulk_store, warp.last_bulk_store + kLanes) - warp.last_bulk_store);
      fail_at_end(block, warp.thread(lane), warp.bulk_store_line,
                  "the block ends before this bulk store is known to have read its source");
    }
  for (const auto& [offset, barrier] : block.mbarriers)
    for (const Delivery& delivery : barrier.in_flight)
      if (delivery.bytes)
        fail_at_end(block, delivery.thread, delivery.line, "the block ends, and nobody has waited for this copy");
}

// A block lasts as long as any of its warps.
void check_peers_are_done(const Block& block) {
  for (const auto& entry : block.remote_accesses) {
    const RemoteAccess& access = entry.second;
    const auto knows = [&](const Warp& warp) {
      return access.epoch <= warp.clock.seen[access.agent] ||
             (access.cluster_phase && access.cluster_phase <= warp.clock.cluster_phases);
    };
    if (access.signalled && access.signalled_epoch <= access.signalled->awaited_epoch) continue;
    if (std::none_of(block.warps.begin(), block.warps.end(), knows))
      fail_at_end(block, access.thread, access.line,
                  format("touches the shared memory of the block of rank %u, which may have exited", block.rank));
  }
}

}  // namespace

Block::Block(const Program& program, Cluster& cluster, u32 rank)
    : program(program),
      launch(cluster.launch),
      cluster(cluster),
      agents(cluster.agents),
      global(cluster.global),
      rank(rank),
      threads(launch.block[0] * launch.block[1] * launch.block[2]),
      shared_end(launch.shared_bytes ? program.dynamic_shared_start + u32(launch.shared_bytes)
                                     : kSharedStart + program.static_shared_bytes),
      warps(agents.warps_per_block),
      shared(shared_end > kSharedStart ? shared_end : 0),
      counts(launch.counts ? program.ops.size() : 0),
      registers(warps.size() * program.rows),
      local(warps.size() * kLanes * program.local_bytes) {
  if (launch.checks && !shared.empty()) races.emplace(shared_end, agents);
  for (u32 number = 0; number < warps.size(); ++number) {
    Warp& warp = warps[number];
    warp.block = this;
    warp.index = number;
    warp.agent = rank * agents.warps_per_block + number;
    warp.rows = registers.data() + size_t{number} * program.rows;
    warp.local = local.data() + size_t{number} * kLanes * program.local_bytes;
    fill_fixed_rows(warp);
  }
}

Block::~Block() = default;

void Block::start(u8 fill) {
  index = cluster.block_index(cluster.number, rank);
  std::fill(shared.begin(), shared.end(), fill);
  if (races) races->reset();
  for (auto& [number, barrier] : barriers) barrier.clear(agents.count);
  mbarriers.clear();
  remote_accesses.clear();
  live_warps = u32(warps.size());
  steps = spare_registers = 0;
  has_waited = launches_dependents_early = false;
  for (Warp& warp : warps) start_warp(warp);
  if (program.has_tcgen05) tensor_memory = std::make_unique<TensorMemory>(*this);
}

void Block::check_end() const {
  if (tensor_memory) tensor_memory->check_all_is_freed();
  if (!races) return;
  check_nothing_is_in_flight(*this);
  check_peers_are_done(*this);
}

}  // namespace tcemu
