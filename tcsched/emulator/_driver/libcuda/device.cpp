// Start-up, the one device and its primary context.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "state.h"

struct Context {
  int references = 0;
};

namespace {

bool initialised = false;
Context primary;
auto& fault_text = lasting<std::string>();
thread_local int context_depth = 0;  // there is one context, so a thread's stack of them is only a height

__attribute__((constructor)) void announce() {
  std::fprintf(stderr, "tcsched: this process uses the mock CUDA driver. Kernels run on the CPU; nothing is timed.\n");
}

void check_context(Context* context) {
  require(context == &primary && primary.references > 0, kInvalidContext, "the context has not been retained");
}

int attribute_value(int attribute) {
  const Settings& gpu = settings();
  switch (attribute) {
    case 1: return kMaxThreadsPerBlock;
    case 2: case 3: case 4: return kMaxBlock[attribute - 2];
    case 5: case 6: case 7: return kMaxGrid[attribute - 5];
    case 8: return kSharedBytesWithoutOptIn;
    case 10: return 32;             // warp size
    case 12: case 82: return 65536;  // registers of a block, and of a multiprocessor
    case 13: return 0;              // clock rate: there is no clock
    case 16: return gpu.sms;
    case 38: return gpu.l2_bytes;
    case 39: return gpu.threads_per_sm;
    case 75: return gpu.capability / 10;
    case 76: return gpu.capability % 10;
    case 81: return gpu.shared_bytes_per_sm;
    case 97: return gpu.shared_bytes_per_block;
  }
  throw Error{kInvalidValue, "the mock driver has no device attribute " + std::to_string(attribute)};
}

}  // namespace

const Settings& settings() {
  static const Settings parsed = [] {
    Settings s{};
    const char* text = std::getenv("TCSCHED_MOCK_DRIVER");
    int fields = std::sscanf(text ? text : "", "%d %d %d %d %d %d %d %d %d %d %127[^\n]", &s.capability, &s.sms,
                             &s.shared_bytes_per_block, &s.shared_bytes_per_sm, &s.threads_per_sm, &s.l2_bytes,
                             &s.driver_version, &s.checks, &s.execute, &s.defer, s.name);
    require(fields == 11, kNoDevice, "the mock driver was loaded, but TCSCHED_MOCK_DRIVER describes no GPU");
    return s;
  }();
  return parsed;
}

void check_device(int device) { require(device == 0, kInvalidDevice, "the mock driver has only device 0"); }

void check_needs(Needs needs) {
  if (needs >= Needs::kInit) require(initialised, kNotInitialized, "cuInit has not been called");
  if (needs >= Needs::kContext) require(context_depth > 0, kInvalidContext, "this thread has no current context");
  if (needs >= Needs::kNoFault) require_no_fault();
}

void require_no_fault() { require(fault_text.empty(), kLaunchFailed, fault_text.c_str()); }

void fault(const std::string& text) {
  fault_text = text;
  throw Error{kLaunchFailed, text};
}

// cuda-bindings finds every function through this one. What the mock driver lacks comes back as NULL.
EXPORT Status cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* missing) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!name || !function) return kInvalidValue;
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (missing) *missing = !*function;
  return kSuccess;
}

EXPORT Status cuDriverGetVersion(int* version) {
  return entry(Needs::kNothing, [&] { result(version) = settings().driver_version; });
}

EXPORT Status cuInit(unsigned flags) {
  return entry(Needs::kNothing, [&] {
    require(flags == 0, kInvalidValue, "cuInit's flags must be 0");
    settings();
    initialised = true;
  });
}

EXPORT Status cuDeviceGetCount(int* count) {
  return entry(Needs::kInit, [&] { result(count) = 1; });
}

EXPORT Status cuDeviceGet(int* device, int ordinal) {
  return entry(Needs::kInit, [&] {
    check_device(ordinal);
    result(device) = ordinal;
  });
}

EXPORT Status cuDeviceGetName(char* name, int size, int device) {
  return entry(Needs::kInit, [&] {
    check_device(device);
    require(name && size > 0, kInvalidValue, "there is no room for the name");
    std::snprintf(name, size, "%s", settings().name);
  });
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return entry(Needs::kInit, [&] {
    check_device(device);
    result(value) = attribute_value(attribute);
  });
}

EXPORT Status cuDevicePrimaryCtxRetain(Context** context, int device) {
  return entry(Needs::kInit, [&] {
    check_device(device);
    result(context) = &primary;
    ++primary.references;
  });
}

EXPORT Status cuDevicePrimaryCtxRelease_v2(int device) {
  return entry(Needs::kInit, [&] {
    check_device(device);
    check_context(&primary);
    --primary.references;
  });
}

EXPORT Status cuCtxGetCurrent(Context** context) {
  return entry(Needs::kInit, [&] { result(context) = context_depth ? &primary : nullptr; });
}

EXPORT Status cuCtxSetCurrent(Context* context) {
  return entry(Needs::kInit, [&] {
    if (context) check_context(context);
    if (context_depth > 0) --context_depth;  // it replaces the top of the stack
    if (context) ++context_depth;
  });
}

EXPORT Status cuCtxPushCurrent_v2(Context* context) {
  return entry(Needs::kInit, [&] {
    check_context(context);
    ++context_depth;
  });
}

EXPORT Status cuCtxPopCurrent_v2(Context** context) {
  return entry(Needs::kContext, [&] {
    --context_depth;
    if (context) *context = &primary;
  });
}

EXPORT Status cuCtxGetDevice(int* device) {
  return entry(Needs::kContext, [&] { result(device) = 0; });
}
