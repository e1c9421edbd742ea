// Programmatic dependent launch. Launches run one after another here, so each leaves a record of the bytes that it
// touched, and those that might have overlapped it on a GPU are checked against that.
#pragma once

#include <list>

#include "allocation.h"

namespace tcemu {

// What one launch did to one allocation.
struct Footprint {
  std::string kernel;
  const u8* host;
  u64 size;
  std::shared_ptr<const u64> written, read;  // ByteFlags' words, or null
  bool outlasts_wait = false;  // a later launch never waited for it, so waiting for that one says nothing of it
};

// What the blocks of a launch did about the launch before.
struct Waits {
  std::atomic<bool> any{false};
  std::atomic<bool> before_dependents{false};  // one block waited before it let the next launch start
};

class Stream {
 public:
  // Fills in each allocation's `contested`.
  void begin_launch(Allocations&, bool programmatic);
  void end_launch(const std::string& kernel, const Allocations&, const Waits&);

 private:
  std::list<Footprint> unfinished_;  // of the launches that may still be running when a programmatic one starts
};

void check_against_earlier_launches(const Allocation&, u64 address, u32 size, const Warp&, const Op&, u32 lane,
                                    bool writes);

}  // namespace tcemu

struct tcemu_stream : tcemu::Stream {};
