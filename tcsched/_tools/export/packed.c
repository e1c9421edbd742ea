/* TVM's two calling conventions. Its symbols are weak, so a program without TVM links as well. */

#ifdef __cplusplus
#define C_LINKAGE extern "C"
#else
#define C_LINKAGE
#endif
#define FROM_TVM C_LINKAGE __attribute__((weak))
#define FOR_TVM C_LINKAGE __attribute__((visibility("default")))

FROM_TVM void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);
FROM_TVM void* TVMFFIEnvGetStream(int32_t device_type, int32_t device_id);
FROM_TVM int TVMFFITensorFromDLPack(void* managed, int32_t alignment, int32_t contiguous, void** tensor);
FROM_TVM int TVMFFIObjectDecRef(void* object);
FROM_TVM void TVMAPISetLastError(const char* message);
FROM_TVM int TVMFuncGetGlobal(const char* name, void** function);
FROM_TVM int TVMFuncCall(void* function, void** values, int* codes, int count, void** result, int* result_code);
FROM_TVM void* TVMBackendAllocWorkspace(int device_type, int device_id, uint64_t bytes, int code, int bits);
FROM_TVM int TVMBackendFreeWorkspace(int device_type, int device_id, void* workspace);

/* tvm-ffi's TVMFFIAny. */
typedef struct {
  int32_t type, padding;
  char* pointer;
} Any;

/* tvm-ffi's TVMFFIObject. */
typedef struct {
  uint64_t references;
  int32_t type, padding;
  const void* deleter;
} Object;

/* tvm-ffi knows the stream of TVM's tensors and of PyTorch's. Any other, such as CuPy's, it wraps from a plain DLPack
 * capsule, and only the deleter of the wrapper shows that. */
static const void* capsule_deleter;

static void find_capsule_deleter(void) {
  struct {
    View view;
    void *context, *deleter;
  } managed;
  void* tensor;
  memset(&managed, 0, sizeof managed);
  if (!TVMFFITensorFromDLPack || TVMFFITensorFromDLPack(&managed, 0, 0, &tensor) != 0) return;
  capsule_deleter = ((const Object*)tensor)->deleter;
  TVMFFIObjectDecRef(tensor);
}

static int is_from_capsule(const Object* tensor) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_capsule_deleter);
  return tensor->deleter == capsule_deleter;
}

static void begin_call(Call* call, Kernel* kernel, int count) {
  memset(call, 0, offsetof(Call, message));
  call->kernel = kernel;
  call->count = count;
}

static int call_from_ffi(Kernel* kernel, const Any* args, int32_t count) {
  enum { DLTENSOR_POINTER = 7, TENSOR_OBJECT = 70 };
  Call call;
  int from_capsule = 0;
  begin_call(&call, kernel, count);
  for (int i = 0; i < count && i < MAX_TENSORS; ++i) {
    if (args[i].type == DLTENSOR_POINTER) call.views[i] = (const View*)args[i].pointer;
    if (args[i].type != TENSOR_OBJECT) continue;
    call.views[i] = (const View*)(args[i].pointer + sizeof(Object));
    from_capsule |= is_from_capsule((const Object*)args[i].pointer);
  }
  const char* kind = "ValueError";
  if (check_views(&call) == 0) {
    const View* first = call.views[0];
    if (!on_host(first) && TVMFFIEnvGetStream) call.stream = TVMFFIEnvGetStream(DL_CUDA, first->device_id);
    /* A capsule's producer makes the default stream wait for its own, but nothing makes its own wait for the result. */
    call.waits = from_capsule && !call.stream;
    if (run_views(&call) == 0) return 0;
    kind = "RuntimeError";
  }
  if (TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr(kind, call.message);
  return -1;
}

/* The stream on which a Relay-era TVM runs its own kernels. */
static void* relay_stream(void) {
  static void* get_stream;
  void* stream = NULL;
  int code = 0;
  pthread_mutex_lock(&loading);
  if (!get_stream && TVMFuncGetGlobal) TVMFuncGetGlobal("runtime.get_cuda_stream", &get_stream);
  void* function = get_stream;
  pthread_mutex_unlock(&loading);
  return function && TVMFuncCall(function, NULL, NULL, 0, &stream, &code) == 0 ? stream : NULL;
}

/* Its pool keeps the workspace between calls, which the driver's does not. */
static int run_on_relay_gpu(Call* call) {
  const int device = call->views[0]->device_id;
  size_t bytes = bytes_at(call->kernel, call->kernel->input_count + 1, call->extents);
  call->stream = relay_stream();
  if (bytes && TVMBackendAllocWorkspace) call->workspace = TVMBackendAllocWorkspace(DL_CUDA, device, bytes, 1, 8);
  int status = run_views(call);
  if (call->workspace) TVMBackendFreeWorkspace(DL_CUDA, device, call->workspace);
  return status;
}

static int call_from_relay(Kernel* kernel, void* const* values, const int* codes, int count) {
  enum { DLTENSOR_HANDLE = 7, NDARRAY_HANDLE = 13 };
  Call call;
  begin_call(&call, kernel, count);
  for (int i = 0; i < count && i < MAX_TENSORS; ++i) {
    if (codes[i] == DLTENSOR_HANDLE || codes[i] == NDARRAY_HANDLE) call.views[i] = (const View*)values[i];
  }
  if (check_views(&call) == 0 && (on_host(call.views[0]) ? run_views(&call) : run_on_relay_gpu(&call)) == 0) return 0;
  if (TVMAPISetLastError) TVMAPISetLastError(call.message);
  return -1;
}

#define PACKED_FUNCTION(name, kernel)                                                              \
  FOR_TVM int __tvm_ffi_##name(void* self, const Any* args, int32_t count, Any* result) {          \
    (void)self, (void)result;                                                                      \
    return call_from_ffi(kernel, args, count);                                                     \
  }                                                                                                \
  FOR_TVM int name(void** values, int* codes, int count, void* result, int* code, void* context) { \
    (void)result, (void)code, (void)context;                                                       \
    return call_from_relay(kernel, values, codes, count);                                          \
  }
