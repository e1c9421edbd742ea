/* The CUDA driver. It is loaded on first use, so building needs neither it nor its headers. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

typedef unsigned long long Address;

/* CUlaunchAttribute and CUlaunchConfig. */
typedef struct {
  unsigned id, padding, value[16];
} __attribute__((aligned(8))) LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

static struct {
  int (*init)(unsigned);
  int (*version)(int*);
  int (*error_text)(int, const char**);
  int (*get_device)(int*, int);
  int (*attribute)(int*, int, int);
  int (*current_device)(int*);
  int (*retain_context)(void**, int);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*load_library)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned);
  int (*get_kernel)(void**, void*, const char*);
  int (*get_function)(void**, void*);
  int (*set_attribute)(void*, int, int);
  int (*encode_map)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*,
                    int, int, int, int);
  int (*launch)(const LaunchConfig*, void*, void**, void**);
  int (*allocate)(Address*, size_t, void*);
  int (*release)(Address, void*);
  int (*fill)(Address, unsigned, size_t, void*);
  int (*upload)(Address, const void*, size_t, void*);
  int (*download)(void*, Address, size_t, void*);
  int (*synchronize)(void*);
} cuda;

static int driver_status = TCSCHED_NO_DRIVER;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

#define TRY(call)                     \
  do {                                \
    int failure = (call);             \
    if (failure != 0) return failure; \
  } while (0)

static void load_driver(void) {
  const struct {
    void* slot;
    const char* name;
  } symbols[] = {
      {&cuda.init, "cuInit"},
      {&cuda.version, "cuDriverGetVersion"},
      {&cuda.error_text, "cuGetErrorString"},
      {&cuda.get_device, "cuDeviceGet"},
      {&cuda.attribute, "cuDeviceGetAttribute"},
      {&cuda.current_device, "cuCtxGetDevice"},
      {&cuda.retain_context, "cuDevicePrimaryCtxRetain"},
      {&cuda.push_context, "cuCtxPushCurrent_v2"},
      {&cuda.pop_context, "cuCtxPopCurrent_v2"},
      {&cuda.load_library, "cuLibraryLoadData"},
      {&cuda.get_kernel, "cuLibraryGetKernel"},
      {&cuda.get_function, "cuKernelGetFunction"},
      {&cuda.set_attribute, "cuFuncSetAttribute"},
      {&cuda.encode_map, "cuTensorMapEncodeTiled"},
      {&cuda.launch, "cuLaunchKernelEx"},
      {&cuda.allocate, "cuMemAllocAsync"},
      {&cuda.release, "cuMemFreeAsync"},
      {&cuda.fill, "cuMemsetD32Async"},
      {&cuda.upload, "cuMemcpyHtoDAsync_v2"},
      {&cuda.download, "cuMemcpyDtoHAsync_v2"},
      {&cuda.synchronize, "cuStreamSynchronize"},
  };
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  int version = 0;
  if (!library) return;
  for (size_t i = 0; i < sizeof symbols / sizeof *symbols; ++i) {
    void* function = dlsym(library, symbols[i].name);
    if (!function) return;
    memcpy(symbols[i].slot, &function, sizeof function);
  }
  if (cuda.version(&version) == 0 && version >= OLDEST_DRIVER) driver_status = cuda.init(0);
}

static int start_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_driver);
  return driver_status;
}

static const char* status_text(int status) {
  const char* text = NULL;
  switch (status) {
    case TCSCHED_OK: return "success";
    case TCSCHED_BAD_ADDRESS: return "a tensor's address is NULL, or not aligned to 16 bytes";
    case TCSCHED_BAD_EXTENT: return "a run-time extent is below 1, or too large";
    case TCSCHED_OVERLAP: return "the output or the workspace overlaps another tensor";
    case TCSCHED_NO_DRIVER: return NO_DRIVER_TEXT;
    case TCSCHED_WRONG_GPU: return "the kernel was built for another arch; export it again for this GPU";
  }
  if (start_driver() != TCSCHED_NO_DRIVER) cuda.error_text(status, &text);
  return text ? text : "unknown status";
}
