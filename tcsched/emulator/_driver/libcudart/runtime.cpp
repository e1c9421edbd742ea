// libcudart.so.13: the calls of the CUDA runtime that TVM and tcsched.hpp make, on top of the mock driver.
// The two interfaces number their statuses and device attributes alike.
#include <cstring>

#include "../libcuda/driver.h"

namespace {

thread_local Status last_error = kSuccess;

Status noted(Status status) {
  if (status != kSuccess) last_error = status;
  return status;
}

// The runtime starts the driver by itself, if that is of its own major version or later.
Status start() {
  int version = 0;
  if (Status status = cuDriverGetVersion(&version)) return status;
  return version < 13000 ? kInsufficientDriver : cuInit(0);
}

// The current device is that of the thread's current context. Asking about a device makes no context.
template <class... Parameters, class... Arguments>
Status ask(Status (*function)(Parameters...), Arguments... arguments) {
  Status status = start();
  return noted(status ? status : function(arguments...));
}

bool has_context() {
  Context* context = nullptr;
  return cuCtxGetCurrent(&context) == kSuccess && context;
}

Status enter(int device) {
  Context* context = nullptr;
  if (Status status = cuDevicePrimaryCtxRetain(&context, device)) return status;
  return cuCtxSetCurrent(context);
}

template <class... Parameters, class... Arguments>
Status call(Status (*function)(Parameters...), Arguments... arguments) {
  Status status = start();
  if (!status && !has_context()) status = enter(0);
  return noted(status ? status : function(arguments...));
}

Address on_device(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// The start of cudaDeviceProp, which is all that TVM reads.
struct Properties {
  char name[256], uuid[16], luid[8];
  unsigned node_mask;
  size_t total_memory;
};

}  // namespace

EXPORT Status cudaPeekAtLastError() { return last_error; }

EXPORT Status cudaGetLastError() {
  Status status = last_error;
  last_error = kSuccess;
  return status;
}

EXPORT const char* cudaGetErrorName(Status status) {
  const char* name;
  return cuGetErrorName(status, &name) ? "unrecognized error code" : name;
}

EXPORT const char* cudaGetErrorString(Status status) {
  const char* text;
  return cuGetErrorString(status, &text) ? "unrecognized error code" : text;
}

EXPORT Status cudaSetDevice(int device) { return ask(enter, device); }

EXPORT Status cudaGetDevice(int* device) {
  if (!device) return noted(kInvalidValue);
  *device = 0;
  return has_context() ? ask(cuCtxGetDevice, device) : noted(start());
}

EXPORT Status cudaGetDeviceProperties(Properties* properties, int device) {
  if (!properties) return noted(kInvalidValue);
  Status status = ask(cuDeviceGetName, properties->name, int(sizeof properties->name), device);
  return status ? status : ask(cuDeviceTotalMem_v2, &properties->total_memory, device);
}

EXPORT Status cudaMalloc(Address* address, size_t size) {
  if (size || !address) return call(cuMemAlloc_v2, address, size);
  *address = 0;  // unlike the driver, the runtime accepts a size of 0
  return kSuccess;
}

EXPORT Status cudaMallocHost(void** pointer, size_t size) { return call(cuMemAllocHost_v2, pointer, size ? size : 1); }
EXPORT Status cudaFreeHost(void* pointer) { return call(cuMemFreeHost, pointer); }

EXPORT Status cudaMemcpyAsync(void* target, const void* source, size_t size, int kind, Stream* stream) {
  enum { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };
  switch (kind) {
    case kHostToHost: std::memmove(target, source, size); return kSuccess;
    case kHostToDevice: return call(cuMemcpyHtoDAsync_v2, on_device(target), source, size, stream);
    case kDeviceToHost: return call(cuMemcpyDtoHAsync_v2, target, on_device(source), size, stream);
    case kDeviceToDevice: return call(cuMemcpyDtoDAsync_v2, on_device(target), on_device(source), size, stream);
  }
  return noted(kNotSupported);
}

EXPORT Status cudaMemcpy(void* target, const void* source, size_t size, int kind) {
  if (Status status = cudaMemcpyAsync(target, source, size, kind, nullptr)) return status;
  return call(cuStreamSynchronize, nullptr);
}

EXPORT Status cudaMemsetAsync(Address address, int byte, size_t size, Stream* stream) {
  return call(cuMemsetD8Async, address, byte, size, stream);
}

EXPORT Status cudaMemcpyPeerAsync(Address target, int, Address source, int, size_t size, Stream* stream) {
  return call(cuMemcpyDtoDAsync_v2, target, source, size, stream);
}

EXPORT Status cudaGetDeviceCount(int* count) { return ask(cuDeviceGetCount, count); }
EXPORT Status cudaDeviceGetAttribute(int* value, int key, int device) {
  return ask(cuDeviceGetAttribute, value, key, device);
}
EXPORT Status cudaMemGetInfo(size_t* free, size_t* total) { return call(cuMemGetInfo_v2, free, total); }
EXPORT Status cudaDeviceSynchronize() { return call(cuCtxSynchronize); }
EXPORT Status cudaFree(Address address) { return call(cuMemFree_v2, address); }

EXPORT Status cudaStreamCreate(Stream** stream) { return call(cuStreamCreate, stream, 0u); }
EXPORT Status cudaStreamCreateWithFlags(Stream** stream, unsigned flags) { return call(cuStreamCreate, stream, flags); }
EXPORT Status cudaStreamDestroy(Stream* stream) { return call(cuStreamDestroy_v2, stream); }
EXPORT Status cudaStreamSynchronize(Stream* stream) { return call(cuStreamSynchronize, stream); }
EXPORT Status cudaStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  return call(cuStreamWaitEvent, stream, event, flags);
}
EXPORT Status cudaStreamBeginCapture(Stream* stream, int mode) { return call(cuStreamBeginCapture_v2, stream, mode); }
EXPORT Status cudaStreamEndCapture(Stream* stream, Graph** graph) { return call(cuStreamEndCapture, stream, graph); }

EXPORT Status cudaGraphInstantiate(Graph** runnable, Graph* graph, unsigned long long flags) {
  return call(cuGraphInstantiateWithFlags, runnable, graph, flags);
}
EXPORT Status cudaGraphLaunch(Graph* runnable, Stream* stream) { return call(cuGraphLaunch, runnable, stream); }
EXPORT Status cudaGraphDestroy(Graph* graph) { return call(cuGraphDestroy, graph); }
EXPORT Status cudaGraphExecDestroy(Graph* runnable) { return call(cuGraphExecDestroy, runnable); }

EXPORT Status cudaEventCreate(Event** event) { return call(cuEventCreate, event, 0u); }
EXPORT Status cudaEventCreateWithFlags(Event** event, unsigned flags) { return call(cuEventCreate, event, flags); }
EXPORT Status cudaEventDestroy(Event* event) { return call(cuEventDestroy_v2, event); }
EXPORT Status cudaEventRecord(Event* event, Stream* stream) { return call(cuEventRecord, event, stream); }
EXPORT Status cudaEventSynchronize(Event* event) { return call(cuEventSynchronize, event); }
EXPORT Status cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return call(cuEventElapsedTime_v2, milliseconds, start, end);
}
