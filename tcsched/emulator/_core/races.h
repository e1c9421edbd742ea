// Finds races in shared memory: it remembers each byte's last write, and each agent's last read since.
#pragma once

#include <vector>

#include "clock.h"
#include "support.h"

namespace tcemu {

constexpr u32 kSeveralLanes = 32;
constexpr u32 kInFlight = (1u << 26) - 1;  // the epoch of a copy that nobody has waited for

struct Accessor {
  const Clock* clock;  // of the warp that issues the access
  u32 warp, agent, epoch, lane, line;
  bool async_proxy;
};

class RaceDetector {
 public:
  RaceDetector(u32 bytes, const Agents& agents);
  void reset();

  // An access is 1, 2, 4, 8 or 16 aligned bytes. `read` returns whether all of them were ever written.
  bool read(u32 offset, u32 size, const Accessor& who);
  // Writes that leave the value as it is do not race with each other: compilers replicate values across threads.
  void write(u32 offset, u32 size, const Accessor& who, const u8* before, const u8* after);
  // An atomic or volatile write. It races with plain writes only.
  void strong_write(u32 offset, u32 size, const Accessor& who);
  // The copy in flight to these bytes has landed, as an access of `agent`.
  void land(u32 offset, u32 size, u32 agent, u32 epoch, u32 lane);

 private:
  struct Cell;
  Cell& cell(u32 offset);
  template <class Visit>
  void visit(u32 offset, u32 size, Visit visit_cell);
  void check_last_write(const Cell&, u32 offset, const Accessor& who, const char* verb) const;
  void check_reads(const Cell&, u32 offset, const Accessor& who) const;

  const Agents& agents_;
  u32 readers_, cell_words_, chunks_;
  std::vector<u8> grain_;  // for each 16 bytes, how many of them one cell stands for; 0 if untouched
  LazyZeros<u32> cells_;
};

}  // namespace tcemu
