// What loading and launching share.
#pragma once

#include <array>

#include "state.h"

struct Function {
  Context* context;
  std::string name;
  std::shared_ptr<tcemu_program> program;
  int64_t max_dynamic_shared_bytes;
  std::array<uint32_t, 3> required_cluster{};  // compiled in, or set as attributes
  bool allows_non_portable_clusters = false;
};

extern Handles<Function>& functions;
