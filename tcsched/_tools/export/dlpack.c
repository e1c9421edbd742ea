/* Running a kernel on DLPack tensors. Those in host memory are copied to GPU 0 and back. */

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13, MAX_GPUS = 64, MESSAGE_BYTES = 1024 };

/* DLPack's DLTensor. */
typedef struct {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} View;

typedef struct {
  Kernel* kernel;
  int count;
  const View* views[MAX_TENSORS]; /* NULL for an argument that is no tensor */
  int32_t extents[MAX_EXTENTS];
  void* stream;
  int waits; /* for the result, even on the GPU */
  void* workspace; /* NULL to take it from the driver */
  char message[MESSAGE_BYTES];
} Call;

static int refuse(Call* call, const char* subject, const char* problem, const char* detail) {
  snprintf(call->message, MESSAGE_BYTES, "%.700s: %s%s%.200s", call->kernel->spec, subject, problem, detail);
  return -1;
}

static int on_host(const View* view) { return view->device_type == DL_CPU || view->device_type == DL_CUDA_HOST; }

static int is_contiguous(const View* view) {
  int64_t stride = 1;
  for (int axis = view->rank - 1; view->strides && axis >= 0; stride *= view->shape[axis--]) {
    if (view->shape[axis] != 1 && view->strides[axis] != stride) return 0;
  }
  return 1;
}

/* The first tensor that has a run-time extent sets it. */
static int fits_shape(Call* call, const Tensor* tensor, const View* view) {
  if (view->rank != tensor->rank) return 0;
  for (int axis = 0; axis < tensor->rank; ++axis) {
    int extent = tensor->shape[axis].extent;
    if (extent >= 0 && !call->extents[extent]) call->extents[extent] = (int32_t)view->shape[axis];
    if (view->shape[axis] != tensor->shape[axis].size(call->extents)) return 0;
  }
  return 1;
}

static int check_views(Call* call) {
  const View* first = call->views[0];
  if (call->count != call->kernel->input_count + 1) return refuse(call, "", "pass the inputs, then the output", "");
  for (int i = 0; i < call->count; ++i) {
    const Tensor* tensor = &call->kernel->tensors[i];
    const View* view = call->views[i];
    if (!view) return refuse(call, tensor->name, " is not a tensor", "");
    if (view->code != tensor->dlpack_code || view->bits != tensor->bits || view->lanes != 1) {
      return refuse(call, tensor->name, " must be ", tensor->dtype);
    }
    if (!fits_shape(call, tensor, view)) return refuse(call, tensor->name, " has the wrong shape", "");
    if (!is_contiguous(view)) return refuse(call, tensor->name, " is not contiguous", "");
    int on_gpu = view->device_type == DL_CUDA || view->device_type == DL_CUDA_MANAGED;
    if (on_host(first) ? !on_host(view) : !on_gpu || view->device_id != first->device_id) {
      return refuse(call, tensor->name, " must be on one CUDA GPU with the other tensors, or all on the host", "");
    }
  }
  int status = check_extents(call->kernel, call->extents);
  return status ? refuse(call, "", status_text(status), "") : 0;
}

/* The primary context is the one that TVM and PyTorch use. It stays retained, so that it outlives the call. */
static int enter_gpu(int ordinal) {
  static void* contexts[MAX_GPUS];
  int device, status = TCSCHED_OK;
  TRY(start_driver());
  TRY(cuda.get_device(&device, ordinal < MAX_GPUS ? ordinal : -1));
  pthread_mutex_lock(&loading);
  if (!contexts[ordinal]) status = cuda.retain_context(&contexts[ordinal], device);
  pthread_mutex_unlock(&loading);
  return status ? status : cuda.push_context(contexts[ordinal]);
}

/* What it allocates goes into `owned`, for the caller to free whatever happens. */
static int stage_and_run(Call* call, Address* owned) {
  Kernel* kernel = call->kernel;
  const int out = kernel->input_count, staged = on_host(call->views[0]);
  const void* tensors[MAX_TENSORS];
  char* given = NULL;
  for (int i = 0; i <= out + 1; ++i) {
    size_t bytes = bytes_at(kernel, i, call->extents);
    if (i <= out) given = (char*)call->views[i]->data + call->views[i]->byte_offset;
    tensors[i] = i <= out ? given : call->workspace;
    if (i <= out ? !staged : !bytes || call->workspace) continue;
    TRY(cuda.allocate(&owned[i], bytes, call->stream));
    if (i < out) TRY(cuda.upload(owned[i], given, bytes, call->stream));
    tensors[i] = (const void*)(uintptr_t)owned[i];
  }
  TRY(run(kernel, tensors, call->extents, call->stream));
  if (!staged) return call->waits ? cuda.synchronize(call->stream) : TCSCHED_OK;
  TRY(cuda.download(given, owned[out], bytes_at(kernel, out, call->extents), call->stream));
  return cuda.synchronize(call->stream);
}

static int run_views(Call* call) {
  int status = enter_gpu(on_host(call->views[0]) ? 0 : call->views[0]->device_id);
  if (status == TCSCHED_OK) {
    Address owned[MAX_TENSORS] = {0};
    void* context;
    status = stage_and_run(call, owned);
    for (int i = 0; i < MAX_TENSORS; ++i) {
      if (owned[i]) cuda.release(owned[i], call->stream);
    }
    cuda.pop_context(&context);
  }
  return status ? refuse(call, "", status_text(status), "") : 0;
}
