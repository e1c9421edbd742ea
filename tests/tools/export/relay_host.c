/* What a Relay-era TVM built with CUDA offers a packed function: its stream and its pool. Tests set and read these. */
#include <stdint.h>
#include <string.h>

void *stream, *workspace;
uint64_t bytes_asked;
int frees;

int TVMFuncGetGlobal(const char* name, void** function) {
  *function = strcmp(name, "runtime.get_cuda_stream") ? NULL : &stream;
  return 0;
}

int TVMFuncCall(void* function, void** values, int* codes, int count, void** result, int* result_code) {
  *result = *(void**)function;
  return 0;
}

void* TVMBackendAllocWorkspace(int device_type, int device_id, uint64_t bytes, int code, int bits) {
  bytes_asked = bytes;
  return workspace;
}

int TVMBackendFreeWorkspace(int device_type, int device_id, void* pointer) {
  frees += pointer == workspace;
  return 0;
}
