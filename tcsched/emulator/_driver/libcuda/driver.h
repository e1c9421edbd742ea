// The part of the CUDA driver's interface that the mock driver implements. Values and layouts are those of CUDA 13.
// They are stated here so that the package builds with no CUDA headers.
#pragma once

#include <cstddef>
#include <cstdint>

enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInsufficientDriver = 35,  // the runtime's alone
  kDeviceUnavailable = 46,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidPtx = 218,
  kUnsupportedPtxVersion = 222,
  kOperatingSystem = 304,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kLaunchFailed = 719,
  kNotPermitted = 800,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureIsolation = 905,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
  kCaptureWrongThread = 908,
  kInvalidClusterSize = 912,
};

using Address = uint64_t;
struct Context;
struct Stream;
struct Event;
struct Graph;

struct LaunchAttribute {
  int id;
  alignas(8) uint32_t value[16];  // a union of 64 bytes
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// What the mock libcudart calls.
EXPORT Status cuInit(unsigned flags);
EXPORT Status cuDriverGetVersion(int* version);
EXPORT Status cuGetErrorName(Status status, const char** name);
EXPORT Status cuGetErrorString(Status status, const char** text);
EXPORT Status cuDeviceGetCount(int* count);
EXPORT Status cuDeviceGetName(char* name, int size, int device);
EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int device);
EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int device);
EXPORT Status cuDevicePrimaryCtxRetain(Context** context, int device);
EXPORT Status cuCtxGetCurrent(Context** context);
EXPORT Status cuCtxSetCurrent(Context* context);
EXPORT Status cuCtxGetDevice(int* device);
EXPORT Status cuCtxSynchronize();
EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total);
EXPORT Status cuMemAlloc_v2(Address* address, size_t size);
EXPORT Status cuMemFree_v2(Address address);
EXPORT Status cuMemAllocHost_v2(void** pointer, size_t size);
EXPORT Status cuMemFreeHost(void* pointer);
EXPORT Status cuMemcpyHtoDAsync_v2(Address target, const void* source, size_t size, Stream* stream);
EXPORT Status cuMemcpyDtoHAsync_v2(void* target, Address source, size_t size, Stream* stream);
EXPORT Status cuMemcpyDtoDAsync_v2(Address target, Address source, size_t size, Stream* stream);
EXPORT Status cuMemsetD8Async(Address address, unsigned char byte, size_t count, Stream* stream);
EXPORT Status cuStreamCreate(Stream** stream, unsigned flags);
EXPORT Status cuStreamDestroy_v2(Stream* stream);
EXPORT Status cuStreamSynchronize(Stream* stream);
EXPORT Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags);
EXPORT Status cuStreamBeginCapture_v2(Stream* stream, int mode);
EXPORT Status cuStreamEndCapture(Stream* stream, Graph** graph);
EXPORT Status cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long flags);
EXPORT Status cuGraphLaunch(Graph* runnable, Stream* stream);
EXPORT Status cuGraphDestroy(Graph* graph);
EXPORT Status cuGraphExecDestroy(Graph* runnable);
EXPORT Status cuEventCreate(Event** event, unsigned flags);
EXPORT Status cuEventDestroy_v2(Event* event);
EXPORT Status cuEventRecord(Event* event, Stream* stream);
EXPORT Status cuEventSynchronize(Event* event);
EXPORT Status cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end);
