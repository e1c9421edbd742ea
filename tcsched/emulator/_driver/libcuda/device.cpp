// Start-up, and what each device says of itself.
#include <pthread.h>

#include <cstdio>

#include "memory.h"

namespace {

bool initialised = false, forked = false;

int attribute_value(const Gpu& gpu, int attribute) {
  switch (attribute) {
    case 1: return kMaxThreadsPerBlock;
    case 2: case 3: case 4: return kMaxBlock[attribute - 2];
    case 5: case 6: case 7: return kMaxGrid[attribute - 5];
    case 8: return kSharedBytesWithoutOptIn;
    case 10: return 32;             // warp size
    case 12: case 82: return 65536;  // registers of a block, and of a multiprocessor
    case 13: return 0;              // clock rate: there is no clock
    case 16: return gpu.sms;
    case 20: return settings().lock_folder.empty() ? 0 : 3;  // compute mode: default, or exclusive process
    case 38: return gpu.l2_bytes;
    case 39: return gpu.threads_per_sm;
    case 75: return gpu.capability / 10;
    case 76: return gpu.capability % 10;
    case 81: return gpu.shared_bytes_per_sm;
    case 97: return gpu.shared_bytes_per_block;
    case 106: return gpu.blocks_per_sm;
    case 120: return gpu.has_clusters();
  }
  throw Error{kInvalidValue, "the mock driver has no device attribute " + std::to_string(attribute)};
}

}  // namespace

void require_init() {
  require(initialised, kNotInitialized, "cuInit has not been called");
  require(!forked, kNotInitialized, "this process was forked from one that had called cuInit");
}

const Gpu& gpu_at(int device) {
  require(size_t(device) < settings().gpus.size(), kInvalidDevice, "there is no such device");
  return settings().gpus[device];
}

EXPORT Status cuDriverGetVersion(int* version) {
  return entry(Needs::kNothing, [&] { result(version) = settings().driver_version; });
}

EXPORT Status cuInit(unsigned flags) {
  return entry(Needs::kNothing, [&] {
    require(flags == 0, kInvalidValue, "cuInit's flags must be 0");
    require(!settings().gpus.empty(), kNoDevice, "CUDA_VISIBLE_DEVICES leaves no GPU");
    if (!initialised) pthread_atfork(nullptr, nullptr, [] { forked = true; });
    initialised = true;
    require_init();
  });
}

EXPORT Status cuDeviceGetCount(int* count) {
  return entry(Needs::kInit, [&] { result(count) = settings().gpus.size(); });
}

EXPORT Status cuDeviceGet(int* device, int ordinal) {
  return entry(Needs::kInit, [&] {
    gpu_at(ordinal);
    result(device) = ordinal;
  });
}

EXPORT Status cuDeviceGetName(char* name, int size, int device) {
  return entry(Needs::kInit, [&] {
    require(name && size > 0, kInvalidValue, "there is no room for the name");
    std::snprintf(name, size, "%s", gpu_at(device).name);
  });
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return entry(Needs::kInit, [&] { result(value) = attribute_value(gpu_at(device), attribute); });
}

EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return entry(Needs::kInit, [&] {
    gpu_at(device);
    result(bytes) = memory_capacity();
  });
}
