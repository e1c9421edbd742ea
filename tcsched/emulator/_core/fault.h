// What a kernel did wrong. The scheduler adds the kernel, block, thread and line.
#pragma once

#include <string>

#include "program.h"

namespace tcemu {

struct Fault {
  const char* kind;
  u32 lane;
  std::string detail;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::format(printf, 3, 4)]] void fail(const char* kind, u32 lane, const char* pattern, ...);

}  // namespace tcemu
