// The C interface: checks a launch against the GPU's limits, and spreads its clusters over the cores.
#include <sched.h>

#include <cfenv>
#include <cinttypes>
#include <cstdio>
#include <mutex>
#include <thread>

#include "machine.h"
#include "stream.h"

struct tcemu_program : tcemu::Program {};

namespace tcemu {
namespace {

std::atomic<u64> all_steps{0};

u64 blocks_in(const u32* grid) { return u64{grid[0]} * grid[1] * grid[2]; }

Coordinates cluster_shape(const Program& program, const u32* given) {
  for (const u32* shape : {given, +program.required_cluster})
    if (shape[0] || shape[1] || shape[2]) return {shape[0], shape[1], shape[2]};
  return {1, 1, 1};
}

const char* broken_cluster_rule(const Program& program, const u32* grid, const u32* given) {
  const Coordinates shape = cluster_shape(program, given);
  const u32* required = program.required_cluster;
  if (program.explicit_cluster && !required[0] && !given[0])
    return "the launch must give a cluster, by .explicitcluster";
  if (required[0] && !std::equal(shape.begin(), shape.end(), required))
    return "the cluster differs from .reqnctapercluster";
  const u64 size = *std::max_element(shape.begin(), shape.end()) > kMaxClusterSize ? 0 : blocks_in(shape.data());
  if (!size || size > kMaxClusterSize) return "a cluster has 1 to 16 blocks";
  if (program.max_cluster_size && size > program.max_cluster_size) return "the cluster is larger than .maxclusterrank";
  if (program.cta_group == 2 && size % 2) return "cta_group::2 needs a cluster of an even number of blocks";
  for (u32 axis = 0; axis < 3; ++axis)
    if (grid[axis] % shape[axis]) return "the grid is not a whole number of clusters";
  return nullptr;
}

std::string broken_limit(const Program& program, const tcemu_launch_args& launch) {
  const u32 *grid = launch.grid, *block = launch.block, *required = program.required_block;
  const u64 threads = u64{block[0]} * block[1] * block[2];
  const u64 padding = program.dynamic_shared_start - kSharedStart - program.static_shared_bytes;
  const u64 shared = program.static_shared_bytes + (launch.shared_bytes ? padding + launch.shared_bytes : 0);
  if (!blocks_in(grid) || grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535)
    return format("the grid (%u, %u, %u) is not within (1..2147483647, 1..65535, 1..65535)", grid[0], grid[1], grid[2]);
  if (!threads || threads > 1024 || block[0] > 1024 || block[1] > 1024 || block[2] > 64)
    return format("the block (%u, %u, %u) must have 1 to 1024 threads, and z up to 64", block[0], block[1], block[2]);
  if (program.max_threads && threads > program.max_threads)
    return format("the block has %" PRIu64 " threads, and .maxntid allows %u", threads, program.max_threads);
  if (required[0] && !std::equal(block, block + 3, required))
    return format("the block must be (%u, %u, %u), by .reqntid", required[0], required[1], required[2]);
  if (const char* rule = broken_cluster_rule(program, grid, launch.cluster)) return rule;
  if (program.static_shared_bytes > 48 * 1024)
    return format("%u bytes of static shared memory, and 49152 are allowed", program.static_shared_bytes);
  if (std::max(shared, launch.shared_bytes) > std::min<u64>(launch.max_shared_bytes, 1 << 20))
    return format("%" PRIu64 " bytes of shared memory, and the GPU has %" PRIu64, shared, launch.max_shared_bytes);
  if (launch.param_bytes != program.param_bytes)
    return format("%" PRIu64 " bytes of parameters, and the kernel takes %u", launch.param_bytes, program.param_bytes);
  for (u64 i = 0; launch.blocks && i < launch.block_count; ++i)
    if (launch.blocks[i] >= blocks_in(grid)) return format("block %" PRIu64 " is not in the grid", launch.blocks[i]);
  return "";
}

u32 usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// The clusters that hold the chosen blocks, in order.
std::vector<u64> chosen_clusters(const tcemu_launch_args& launch, Coordinates shape) {
  std::vector<u64> clusters;
  for (u64 i = 0; launch.blocks && i < launch.block_count; ++i) {
    const Coordinates block = coordinates(launch.blocks[i], launch.grid);
    u64 number = 0;
    for (u32 axis = 3; axis-- > 0;) number = number * (launch.grid[axis] / shape[axis]) + block[axis] / shape[axis];
    clusters.push_back(number);
  }
  std::sort(clusters.begin(), clusters.end());
  clusters.erase(std::unique(clusters.begin(), clusters.end()), clusters.end());
  return clusters;
}

class Launch {
 public:
  Launch(const Program& program, const tcemu_launch_args& args)
      : program_(program),
        args_(args),
        module_data_(program.module_data),
        shape_(cluster_shape(program, args.cluster)),
        chosen_(chosen_clusters(args, shape_)),
        count_(args.blocks ? chosen_.size() : blocks_in(args.grid) / blocks_in(shape_.data())) {
    for (u64 i = 0; i < args.allocation_count; ++i) allocations_.emplace_back(args.allocations[i]);
    allocations_.emplace_back(tcemu_allocation{kModuleData, module_data_.size(), module_data_.data(), nullptr, 0});
  }

  // Returns the fault of the earliest cluster that had one, or nothing.
  std::string run() {
    if (args_.blocks_run) *args_.blocks_run = count_ * blocks_in(shape_.data());
    if (args_.stream) args_.stream->begin_launch(allocations_, args_.programmatic);
    std::vector<std::thread> helpers;
    const u64 wanted = std::min<u64>(count_, args_.threads ? args_.threads : usable_cores());
    try {
      while (helpers.size() + 1 < wanted) helpers.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      // The system allows no more threads, so those that started do all the work.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
    if (args_.touched_bytes) {
      *args_.touched_bytes = 0;
      for (const Allocation& allocation : allocations_) *args_.touched_bytes += allocation.touched_bytes();
    }
    if (args_.stream) args_.stream->end_launch(program_.name, allocations_, waits_);
    return fault_.empty() ? find_early_read() : fault_;
  }

 private:
  void work() {
    // Some libraries make the process flush subnormal numbers to zero.
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
    u64 position = 0;
    try {
      Cluster cluster(program_, args_, shape_, allocations_, ordering_);
      while ((position = next_++) < count_) {
        cluster.run(args_.blocks ? chosen_[position] : position);
        for (const Block& block : cluster.blocks) {
          all_steps += block.steps;
          if (block.has_waited) waits_.any = true;
          if (block.has_waited && !block.launches_dependents_early) waits_.before_dependents = true;
        }
      }
      collect(cluster);
    } catch (const std::string& fault) {
      stop(position, fault);
    } catch (const std::bad_alloc&) {
      stop(position, "out of memory: the host cannot hold the state of one block of kernel " + program_.name);
    }
    std::fesetenv(&callers);
  }

  void stop(u64 position, const std::string& fault) {
    const std::lock_guard lock(mutex_);
    next_ = count_;
    if (position < fault_position_) fault_position_ = position, fault_ = fault;
  }

  // A read that ran before another block's write shows only once every block has run.
  std::string find_early_read() const {
    for (const std::deque<EarlyRead>& reads : early_reads_)
      for (const EarlyRead& read : reads)
        if (const u64 written = read.written())
          return "race between blocks: " + format(kReadsWhatAnotherWrites, read.word * 64 + __builtin_ctzll(written)) +
                 describe_where(program_, coordinates(read.block, args_.grid), coordinates(read.thread, args_.block),
                                read.line);
    return "";
  }

  void collect(Cluster& cluster) {
    const std::lock_guard lock(mutex_);
    early_reads_.push_back(cluster.global.take_early_reads());
    for (const Block& block : cluster.blocks)
      for (size_t pc = 0; pc < block.counts.size(); ++pc)
        for (auto field : {&tcemu_counts::executed, &tcemu_counts::macs, &tcemu_counts::shared_wavefronts,
                           &tcemu_counts::bank_conflicts, &tcemu_counts::global_sectors, &tcemu_counts::global_bytes})
          args_.counts[pc].*field += block.counts[pc].*field;
  }

  const Program& program_;
  const tcemu_launch_args& args_;
  std::string module_data_;
  Allocations allocations_;
  Ordering ordering_;
  Waits waits_;
  const Coordinates shape_;
  const std::vector<u64> chosen_;
  const u64 count_;  // of clusters
  std::atomic<u64> next_{0};
  std::mutex mutex_;
  u64 fault_position_ = ~u64{0};
  std::string fault_;
  std::deque<std::deque<EarlyRead>> early_reads_;  // by worker
};

}  // namespace
}  // namespace tcemu

tcemu_program* tcemu_load(const void* blob, size_t size, char* message, size_t message_size) {
  try {
    return new tcemu_program{tcemu::read_program(blob, size)};
  } catch (const std::exception& error) {
    std::snprintf(message, message_size, "%s", error.what());
    return nullptr;
  }
}

void tcemu_unload(tcemu_program* program) { delete program; }

uint64_t tcemu_static_shared_bytes(const tcemu_program* program) { return program->static_shared_bytes; }

uint64_t tcemu_param_bytes(const tcemu_program* program) { return program->param_bytes; }

int tcemu_param(const tcemu_program* program, uint64_t index, uint64_t* offset, uint64_t* size) {
  if (index >= program->params.size()) return 0;
  *offset = program->params[index].offset;
  *size = program->params[index].size;
  return 1;
}

const tcemu_directives* tcemu_directives_of(const tcemu_program* program) { return program; }

const char* tcemu_broken_cluster_rule(const tcemu_program* program, const uint32_t* grid, const uint32_t* cluster) {
  return tcemu::broken_cluster_rule(*program, grid, cluster);
}

int tcemu_launch(const tcemu_program* program, const tcemu_launch_args* args, char* message, size_t message_size) {
  const std::string limit = tcemu::broken_limit(*program, *args);
  if (!limit.empty()) {
    std::snprintf(message, message_size, "launch limits: %s\n  in kernel %s", limit.c_str(), program->name.c_str());
    return TCEMU_BAD_LAUNCH;
  }
  const std::string fault = tcemu::Launch(*program, *args).run();
  std::snprintf(message, message_size, "%s", fault.c_str());
  return fault.empty() ? TCEMU_OK : TCEMU_FAULT;
}

uint64_t tcemu_steps(void) { return tcemu::all_steps; }
