#include "stream.h"

#include "machine.h"

namespace tcemu {
namespace {

bool touches(const Footprint& earlier, const u64* flags, const u8* host, u32 size) {
  const u8 *first = std::max(host, earlier.host), *end = std::min(host + size, earlier.host + earlier.size);
  bool found = false;
  if (flags && first < end)
    each_word(first - earlier.host, end - first, [&](u64 word, u64 mask) { found |= (flags[word] & mask) != 0; });
  return found;
}

Mask wait_for_earlier_launches(Warp& warp, const Op&, Mask) {
  warp.clock.after_grid_wait = warp.block->has_waited = true;
  return 0;
}

// One thread's signal stands for its whole block.
Mask launch_dependents(Warp& warp, const Op&, Mask) {
  warp.block->launches_dependents_early |= !warp.clock.after_grid_wait;
  return 0;
}

}  // namespace

void Stream::begin_launch(Allocations& allocations, bool programmatic) {
  if (!programmatic) unfinished_.clear();
  for (const Footprint& earlier : unfinished_)
    for (Allocation& allocation : allocations) {
      const u8* host = allocation.host_of(allocation.address);
      if (host < earlier.host + earlier.size && earlier.host < host + allocation.size)
        allocation.contested.push_back(&earlier);
    }
}

void Stream::end_launch(const std::string& kernel, const Allocations& allocations, const Waits& waits) {
  if (waits.before_dependents) unfinished_.remove_if([](const Footprint& earlier) { return !earlier.outlasts_wait; });
  for (Footprint& earlier : unfinished_) earlier.outlasts_wait |= !waits.any;
  for (const Allocation& each : allocations)
    if (each.address != kModuleData && (each.written_bytes.words() || each.read_bytes.words()))
      unfinished_.push_back(
          {kernel, each.host_of(each.address), each.size, each.written_bytes.kept(), each.read_bytes.kept()});
}

// ptxas takes ld.global.nc for a read of constant data, and may move it above the wait.
void check_against_earlier_launches(const Allocation& allocation, u64 address, u32 size, const Warp& warp, const Op& op,
                                    u32 lane, bool writes) {
  const bool waited = warp.clock.after_grid_wait;
  for (const Footprint* earlier : allocation.contested) {
    if (waited && !op.semantics.non_coherent && !earlier->outlasts_wait) continue;
    const bool is_written = touches(*earlier, earlier->written.get(), allocation.host_of(address), size);
    if (!is_written && !(writes && touches(*earlier, earlier->read.get(), allocation.host_of(address), size))) continue;
    fail("race between launches", lane,
         "%s offset %" PRIu64 " of an allocation, which the earlier kernel %.200s %s, %s", writes ? "writes" : "reads",
         address - allocation.address, earlier->kernel.c_str(), is_written ? "writes" : "reads",
         !waited                  ? "before griddepcontrol.wait"
         : earlier->outlasts_wait ? "and a launch between the two has no griddepcontrol.wait"
                                  : "by ld.global.nc, which may move above griddepcontrol.wait");
  }
}

void add_grid_dependency_operations(Operations& table) {
  table["griddepcontrol.wait"] = wait_for_earlier_launches;
  table["griddepcontrol.launch_dependents"] = launch_dependents;
}

}  // namespace tcemu

tcemu_stream* tcemu_create_stream(void) { return new tcemu_stream; }

void tcemu_destroy_stream(tcemu_stream* stream) { delete stream; }
