// The interpreter's loop. Warps take turns, each running until it has to wait.
//
// Lanes that part at a branch become separate paths. The path with the lowest address runs first, which brings them
// together again where the branches meet.
#include <cinttypes>

#include "machine.h"

namespace tcemu {
namespace {

constexpr u64 kDefaultMaxSteps = u64{1} << 27;
constexpr u64 kStepsPerTurn = 1 << 16;  // so that a warp that spins on memory lets the others run
constexpr u32 kTimeoutsBeforeDeadlock = 256;

void merge_paths(std::vector<Path>& paths) {
  std::sort(paths.begin(), paths.end(), [](const Path& a, const Path& b) { return a.pc < b.pc; });
  size_t kept = 0;
  for (const Path& path : paths) {
    if (!path.lanes) continue;
    if (kept && paths[kept - 1].pc == path.pc) paths[kept - 1] = {path.pc, paths[kept - 1].lanes | path.lanes, false};
    else paths[kept++] = path;
  }
  paths.resize(kept);
}

// Runs one path until it splits, waits, ends, meets the next path or uses up the turn.
void run_path(Warp& warp, size_t which, u64 turn_end) {
  Block& block = *warp.block;
  const Op* const ops = block.program.ops.data();
  tcemu_counts* const counts = block.counting ? block.counts.data() : nullptr;
  const Mask lanes = warp.paths[which].lanes;
  const u32 meeting = which + 1 < warp.paths.size() ? warp.paths[which + 1].pc : ~0u;
  u32 pc = warp.paths[which].pc;
  Mask diverted = 0;
  try {
    while (pc < meeting) {
      const Op& op = ops[pc];
      if (const Mask active = lanes & (warp.predicate(op.guard) ^ op.guard_flip)) {
        if (op.near_wgmma) check_against_wgmma(warp, op, active);
        diverted = op.run(warp, op, active);
        if (diverted == active && op.flow == Flow::Wait) break;
        if (counts) ++counts[pc].executed;
      }
      ++block.steps;
      if (!diverted) {
        ++pc;
        continue;
      }
      if (op.flow != Flow::Jump || diverted != lanes) break;
      pc = op.options[0];
      diverted = 0;
      if (block.steps >= turn_end || which > 0) break;
    }
  } catch (const Fault& fault) {
    throw describe(warp, fault, ops[pc].line);
  }
  warp.paths[which] = {diverted ? pc + 1 : pc, lanes & ~diverted, false};
  if (diverted && ops[pc].flow == Flow::Wait) warp.paths.push_back({pc, diverted, true});
  if (diverted && ops[pc].flow == Flow::Jump) warp.paths.push_back({ops[pc].options[0], diverted, false});
  if (diverted && ops[pc].flow == Flow::Exit && !(warp.live &= ~diverted)) retire_warp(warp);
  merge_paths(warp.paths);
}

[[noreturn]] void fail_at_path(const Warp& warp, const char* kind, const std::string& detail) {
  const Path& path = warp.paths.front();
  throw describe(warp, {kind, first_lane(path.lanes), detail}, warp.block->program.ops[path.pc].line);
}

void take_turn(Warp& warp) {
  Block& block = *warp.block;
  const u64 max_steps = block.launch.max_steps ? block.launch.max_steps : kDefaultMaxSteps;
  const u64 turn_end = block.steps + kStepsPerTurn;
  if (block.launch.stop && __atomic_load_n(block.launch.stop, __ATOMIC_RELAXED)) throw std::string("stopped");
  for (Path& path : warp.paths) path.stalled = false;
  while (block.steps < turn_end) {
    const auto ready = std::find_if(warp.paths.begin(), warp.paths.end(), [](const Path& p) { return !p.stalled; });
    if (ready == warp.paths.end()) break;
    run_path(warp, ready - warp.paths.begin(), turn_end);
  }
  if (block.steps > max_steps && warp.live && (block.steps >= turn_end || block.steps > max_steps + kStepsPerTurn))
    fail_at_path(warp, "endless loop", format("the block has run over %" PRIu64 " warp instructions", max_steps));
}

std::string describe_waits(const Block& block) {
  std::map<u32, std::string> warps_by_line;
  for (const Warp& warp : block.warps)
    for (const Path& path : warp.paths) {
      std::string& names = warps_by_line[block.program.ops[path.pc].line];
      names += format("%s%u", names.empty() ? "" : ", ", warp.index);
      if (path.lanes != warp.live) names += format(" (lanes %#x)", path.lanes);
    }
  std::string detail = block.cluster.size > 1 ? format(". In the block of rank %u", block.rank) : "";
  if (block.cluster.size > 1 && !block.live_warps) return detail + ", all warps have exited";
  for (const auto& [line, names] : warps_by_line) detail += format("; at line %u waits warp %s", line, names.c_str());
  for (const auto& [offset, barrier] : block.mbarriers)
    if (barrier.pending != barrier.expected || barrier.pending_bytes || !barrier.in_flight.empty())
      detail +=
          format("; the mbarrier at %#x lacks %u of %u arrivals and %" PRId64 " bytes in phase %u", offset,
                 barrier.pending - barrier.arrivals_in_flight, barrier.expected, barrier.pending_bytes, barrier.phase);
  return detail;
}

[[noreturn]] void report_deadlock(const Cluster& cluster) {
  constexpr size_t kLongestDetail = 3000;  // so that the place still fits in the caller's message
  std::string detail = "no thread can go on";
  for (const Block& block : cluster.blocks) detail += describe_waits(block);
  u32 first = 0;
  while (!cluster.warp(first).live) ++first;
  fail_at_path(cluster.warp(first), "deadlock", detail.substr(0, kLongestDetail));
}

}  // namespace

void run_warps(Cluster& cluster) {
  u64 steps_before = 0, events_before = 0;
  for (const Block& block : cluster.blocks) events_before += block.events;
  for (u32 timeouts = 0;;) {
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps) take_turn(warp);
    u64 steps = 0, events = 0, live_warps = 0;
    for (const Block& block : cluster.blocks)
      steps += block.steps, events += block.events, live_warps += block.live_warps;
    if (!live_warps) return;
    if (events != events_before) timeouts = 0;
    const bool stuck = steps == steps_before && events == events_before;
    if (stuck && ++timeouts > kTimeoutsBeforeDeadlock) report_deadlock(cluster);
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps) warp.timed_out = stuck;
    steps_before = steps, events_before = events;
  }
}

std::string describe_where(const Program& program, Coordinates block, Coordinates thread, u32 line) {
  return "\n  in kernel " + program.name +
         format(", block (%u, %u, %u), thread (%u, %u, %u), PTX line %u", block[0], block[1], block[2], thread[0],
                thread[1], thread[2], line);
}

std::string describe(const Warp& warp, const Fault& fault, u32 line) {
  const Block& block = *warp.block;
  const Coordinates thread = coordinates(warp.index * kLanes + fault.lane, block.launch.block);
  std::string text = std::string(fault.kind) + ": " + fault.detail;
  if (const UnwrittenRead& read = block.cluster.unwritten_read; read.line && std::string(fault.kind) != "race")
    text += format(" (line %u read shared address %#x before anything wrote it)", read.line, read.offset);
  return text + describe_where(block.program, block.index, thread, line);
}

}  // namespace tcemu
