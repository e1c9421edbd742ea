// What the mock driver's parts share. One lock guards it all.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "../../_core/api.h"
#include "driver.h"

struct Error {
  Status status;
  std::string text;
};

inline void require(bool holds, Status status, const char* text) {
  if (!holds) throw Error{status, text};
}

// State is never destroyed: other libraries free their resources while the process exits.
template <class T>
T& lasting() {
  return *new T;
}

// What a call needs before it may start. Each level includes those above it.
enum class Needs { kNothing, kInit, kContext, kNoFault };

extern std::mutex& driver_lock;
void check_needs(Needs needs);
Status remember(const Error& error);
[[noreturn]] void fault(const std::string& text);  // as on a GPU, all later work fails too
void require_no_fault();

// Runs the body of an entry point, and turns its Error into a status.
template <class Body>
Status entry(Needs needs, Body body) {
  std::lock_guard<std::mutex> hold(driver_lock);
  try {
    check_needs(needs);
    body();
    return kSuccess;
  } catch (const Error& error) {
    return remember(error);
  }
}

template <class T>
T& result(T* pointer) {
  require(pointer, kInvalidValue, "a result pointer is NULL");
  return *pointer;
}

// The live objects of one kind, so that a stale handle is an error and not a crash.
template <class T>
class Handles {
 public:
  T* add(T value) {
    auto owned = std::make_shared<T>(std::move(value));
    return live_.emplace(owned.get(), owned).first->first;
  }
  T& at(T* handle) {
    require(live_.count(handle), kInvalidHandle, "the handle was never made, or has been destroyed");
    return *handle;
  }
  bool has(T* handle) const { return live_.count(handle); }
  void remove(T* handle) { live_.erase(&at(handle)); }

 private:
  std::map<T*, std::shared_ptr<T>> live_;
};

// What `environment.py` describes.
struct Gpu {
  int index;  // in the machine, whichever GPUs are visible
  int capability, sms, shared_bytes_per_block, shared_bytes_per_sm, threads_per_sm, blocks_per_sm, l2_bytes;
  char name[128];

  bool has_clusters() const { return capability >= 90; }
};
struct Settings {
  int driver_version, checks, execute, defer, count_touched;
  std::string lock_folder;  // empty unless the GPUs are in exclusive-process mode
  std::vector<Gpu> gpus;    // those that CUDA_VISIBLE_DEVICES leaves, in its order
};
const Settings& settings();
void require_init();
const Gpu& gpu_at(int device);

// A device's primary context. There are no others.
struct Context {
  int device = 0, references = 0, lock = -1;

  const Gpu& gpu() const { return gpu_at(device); }
};
Context& current_context();
void require_current(const Context* owner, const char* text);

constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
constexpr unsigned kMaxThreadsPerBlock = 1024;
constexpr unsigned kMaxBlock[3] = {1024, 1024, 64};
constexpr unsigned kMaxGrid[3] = {0x7fffffff, 65535, 65535};

void count(const char* counter, int64_t amount = 1);
void count_kernel(const std::string& name);

// The emulator's form of one kernel, from the Python decoder.
std::string decode(const std::string& ptx, const std::string& name);
