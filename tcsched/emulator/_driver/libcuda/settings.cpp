// The machine that the environment describes.
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "state.h"

namespace {

constexpr char kNoDescription[] = "the mock driver was loaded, but TCSCHED_MOCK_DRIVER describes no GPU";

__attribute__((constructor)) void announce() {
  std::fprintf(stderr, "tcsched: this process uses the mock CUDA driver. Kernels run on the CPU; nothing is timed.\n");
}

std::string variable(const char* name) {
  const char* text = std::getenv(name);
  return text ? text : "";
}

// The list ends at the first entry that is no GPU's index.
std::vector<Gpu> visible(const std::vector<Gpu>& all) {
  if (!std::getenv("CUDA_VISIBLE_DEVICES")) return all;
  std::istringstream list(variable("CUDA_VISIBLE_DEVICES"));
  std::vector<Gpu> chosen;
  for (size_t index; list >> index && index < all.size(); list.ignore(1)) chosen.push_back(all[index]);
  return chosen;
}

// One line for the driver, then one for each GPU.
Settings read_settings() {
  std::istringstream lines(variable("TCSCHED_MOCK_DRIVER"));
  Settings read{};
  lines >> read.driver_version >> read.checks >> read.execute >> read.defer >> read.count_touched;
  for (Gpu gpu{}; lines >> gpu.capability >> gpu.sms >> gpu.shared_bytes_per_block >> gpu.shared_bytes_per_sm >>
                  gpu.threads_per_sm >> gpu.blocks_per_sm >> gpu.l2_bytes >> std::ws;
       ++gpu.index) {
    lines.get(gpu.name, sizeof gpu.name);
    read.gpus.push_back(gpu);
  }
  require(!read.gpus.empty(), kNoDevice, kNoDescription);
  read.gpus = visible(read.gpus);
  read.lock_folder = variable("TCSCHED_MOCK_DRIVER_LOCKS");
  return read;
}

}  // namespace

const Settings& settings() {
  static const Settings& read = *new Settings(read_settings());
  return read;
}
