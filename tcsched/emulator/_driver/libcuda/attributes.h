// Launch attributes, and the function attributes that they must agree with.
#pragma once

#include <array>

#include "modules.h"

struct LaunchAttributes {
  std::array<uint32_t, 3> cluster{};  // zeros if neither the launch nor the function has one
  bool programmatic = false;
};

LaunchAttributes read_attributes(const Function& function, const LaunchConfig& config);
void check_cluster(const Function& function, const unsigned* grid, const LaunchAttributes& attributes);
