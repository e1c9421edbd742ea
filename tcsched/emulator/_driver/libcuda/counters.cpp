// What tests ask the mock driver: lines of "name count", which are valid until the same thread asks again.
#include "state.h"

namespace {

using Counts = std::map<std::string, int64_t, std::less<>>;
auto& calls = lasting<Counts>();
auto& kernels = lasting<Counts>();

void add(Counts& counts, const char* name, int64_t amount) {
  auto found = counts.find(name);
  (found == counts.end() ? counts[name] : found->second) += amount;
}

const char* as_lines(const Counts& counts) {
  thread_local std::string lines;
  std::lock_guard<std::mutex> hold(driver_lock);
  lines.clear();
  for (auto& [name, amount] : counts) lines += name + " " + std::to_string(amount) + "\n";
  return lines.c_str();
}

}  // namespace

void count(const char* counter, int64_t amount) { add(calls, counter, amount); }
void count_kernel(const std::string& name) { add(kernels, name.c_str(), 1); }

EXPORT const char* tcsched_mock_driver_launches() { return as_lines(kernels); }
EXPORT const char* tcsched_mock_driver_counters() { return as_lines(calls); }
