/* The C host: how a kernel is described, and how its arguments are checked and launched. */

/* A function of the run-time extents. A grid's may also read the GPU's number of SMs, which follows them. */
typedef int64_t (*Size)(const int32_t* extents);
#define SM_COUNT MAX_EXTENTS
#define DEFINE_SIZE(name, value) \
  static int64_t name(const int32_t* extents) { return (void)extents, value; }

typedef struct {
  const char* name;
  const char* dtype;
  int dlpack_code, bits, rank;
  struct {
    Size size;
    int extent; /* the index of the run-time extent that the axis is, or -1 */
  } shape[MAX_RANK];
} Tensor;

typedef struct {
  int dtype, swizzle;
  uint32_t rank;
  Size dims[5], stride_bytes[5];
  uint32_t box[5];
  Size bits_to_clear; /* of its second word, which drivers up to CUDA 13.1 may get wrong on Blackwell */
  int64_t offset_bytes;
} TensorMap;

/* A scalar if there is one, else a tensor's map if there is one, else its address. */
enum { COUNTERS = -1 }; /* in place of a tensor's index */
typedef struct {
  Size scalar;
  int tensor;
  const TensorMap* map;
} Argument;

typedef struct {
  Size size;
  int64_t greatest;
} Limit;

typedef struct {
  const char* name;
  Size condition; /* the launch is made unless it is 0 */
  Size grid[3];
  unsigned block[3], shared_bytes, cluster, programmatic;
  int argument_count;
  const Argument* arguments;
  const Limit* limits; /* up to the first with no size */
  void* handle;
} Launch;

typedef struct {
  const char* spec;
  const void* image;
  unsigned minor_versions; /* a bit for each minor version of CAPABILITY that runs its machine code */
  int extent_count;
  int32_t least_extents[MAX_EXTENTS], largest_extents[MAX_EXTENTS];
  int input_count;
  const Tensor* tensors; /* the inputs, the output, then the workspace */
  size_t counters;       /* the workspace's last words, which must be zeros before a launch that takes them */
  int launch_count;
  Launch* launches;
  void* library;
} Kernel;

/* A double cannot overflow, and is exact for every size that is accepted. */
static double elements_at(const Kernel* kernel, int index, const int32_t* extents) {
  const Tensor* tensor = &kernel->tensors[index];
  double elements = 1;
  for (int axis = 0; axis < tensor->rank; ++axis) elements *= (double)tensor->shape[axis].size(extents);
  return elements;
}

static size_t bytes_at(const Kernel* kernel, int index, const int32_t* extents) {
  return (size_t)elements_at(kernel, index, extents) * (size_t)(kernel->tensors[index].bits / 8);
}

/* Each check keeps the arithmetic of the next from overflowing. */
static int check_extents(const Kernel* kernel, const int32_t* extents) {
  for (int i = 0; i < kernel->extent_count; ++i) {
    if (extents[i] < kernel->least_extents[i] || extents[i] > kernel->largest_extents[i]) return TCSCHED_BAD_EXTENT;
  }
  for (int i = 0; i <= kernel->input_count; ++i) {
    if (elements_at(kernel, i, extents) > MAX_ELEMENTS) return TCSCHED_BAD_EXTENT;
  }
  for (int i = 0; i < kernel->launch_count; ++i) {
    if (!kernel->launches[i].condition(extents)) continue;
    for (const Limit* limit = kernel->launches[i].limits; limit->size; ++limit) {
      if (limit->size(extents) > limit->greatest) return TCSCHED_BAD_EXTENT;
    }
  }
  return TCSCHED_OK;
}

static int check_addresses(const Kernel* kernel, const void* const* tensors, const int32_t* extents) {
  for (int i = 0; i < kernel->input_count + 2; ++i) {
    uintptr_t start = (uintptr_t)tensors[i], end = start + bytes_at(kernel, i, extents);
    if (start == end) continue; /* there is no workspace */
    if (!start || start % ALIGNMENT) return TCSCHED_BAD_ADDRESS;
    for (int j = 0; i >= kernel->input_count && j < i; ++j) {
      uintptr_t other = (uintptr_t)tensors[j];
      if (other < end && start < other + bytes_at(kernel, j, extents)) return TCSCHED_OVERLAP;
    }
  }
  return TCSCHED_OK;
}

/* On another GPU the driver might compile the PTX instead, into code that was never checked or timed. */
static int check_gpu(const Kernel* kernel, int32_t* sms) {
  enum { MULTIPROCESSOR_COUNT = 16, MAJOR = 75, MINOR = 76 };
  int device, major, minor;
  TRY(cuda.current_device(&device));
  TRY(cuda.attribute(sms, MULTIPROCESSOR_COUNT, device));
  TRY(cuda.attribute(&major, MAJOR, device));
  TRY(cuda.attribute(&minor, MINOR, device));
  return major == CAPABILITY / 10 && kernel->minor_versions >> minor & 1 ? TCSCHED_OK : TCSCHED_WRONG_GPU;
}

/* A library belongs to no context, so it is loaded once for every GPU. */
static int load_kernel(Kernel* kernel) {
  int status = TCSCHED_OK;
  pthread_mutex_lock(&loading);
  if (!kernel->library) status = cuda.load_library(&kernel->library, kernel->image, NULL, NULL, 0, NULL, NULL, 0);
  for (int i = 0; status == TCSCHED_OK && i < kernel->launch_count; ++i) {
    Launch* launch = &kernel->launches[i];
    if (!launch->handle) status = cuda.get_kernel(&launch->handle, kernel->library, launch->name);
  }
  pthread_mutex_unlock(&loading);
  return status;
}

static int encode_map(uint64_t* encoded, const TensorMap* map, const void* tensor, const int32_t* extents) {
  enum { NO_INTERLEAVE = 0, ZERO_FILL = 0 };
  static const uint32_t unit_strides[5] = {1, 1, 1, 1, 1};
  uint64_t dims[5] = {0}, stride_bytes[5] = {0};
  for (uint32_t i = 0; i < map->rank; ++i) dims[i] = (uint64_t)map->dims[i](extents);
  for (uint32_t i = 0; i + 1 < map->rank; ++i) stride_bytes[i] = (uint64_t)map->stride_bytes[i](extents);
  TRY(cuda.encode_map(encoded, map->dtype, map->rank, (char*)tensor + map->offset_bytes, dims, stride_bytes, map->box,
                      unit_strides, NO_INTERLEAVE, map->swizzle, L2_PROMOTION, ZERO_FILL));
  encoded[1] &= ~(uint64_t)map->bits_to_clear(extents);
  return TCSCHED_OK;
}

static int launch_function(void* function, const Launch* launch, void** parameters, const int32_t* extents,
                           void* stream) {
  enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
  const LaunchAttribute cluster = {CLUSTER_DIMENSION, 0, {launch->cluster, 1, 1}};
  const LaunchAttribute programmatic = {PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}};
  LaunchAttribute attributes[2];
  LaunchConfig config = {{0}, {0}, launch->shared_bytes, stream, attributes, 0};
  for (int i = 0; i < 3; ++i) {
    config.grid[i] = (unsigned)launch->grid[i](extents);
    config.block[i] = launch->block[i];
  }
  if (launch->cluster > 1) attributes[config.attribute_count++] = cluster;
  if (launch->programmatic) attributes[config.attribute_count++] = programmatic;
  return cuda.launch(&config, function, parameters, NULL);
}

static const void* counters_of(const Kernel* kernel, const void* const* tensors, const int32_t* extents) {
  const int workspace = kernel->input_count + 1;
  return (const char*)tensors[workspace] + bytes_at(kernel, workspace, extents) - kernel->counters * sizeof(uint32_t);
}

static int enqueue(const Kernel* kernel, const Launch* launch, const void* const* tensors, const int32_t* extents,
                   void* stream) {
  enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
  /* Each has room for a tensor map. On a little-endian CPU, the first word serves as an int32 too. */
  uint64_t values[MAX_ARGUMENTS][16] __attribute__((aligned(128)));
  void *parameters[MAX_ARGUMENTS], *function;
  for (int i = 0; i < launch->argument_count; ++i) {
    const Argument* argument = &launch->arguments[i];
    const int is_counters = argument->tensor == COUNTERS;
    const void* tensor = is_counters ? counters_of(kernel, tensors, extents) : tensors[argument->tensor];
    if (is_counters) TRY(cuda.fill((uintptr_t)tensor, 0, kernel->counters, stream));
    values[i][0] = argument->scalar ? (uint64_t)argument->scalar(extents) : (uintptr_t)tensor;
    if (argument->map) TRY(encode_map(values[i], argument->map, tensor, extents));
    parameters[i] = values[i];
  }
  TRY(cuda.get_function(&function, launch->handle));
  if (launch->shared_bytes) TRY(cuda.set_attribute(function, MAX_DYNAMIC_SHARED_BYTES, (int)launch->shared_bytes));
  return launch_function(function, launch, parameters, extents, stream);
}

static int run(Kernel* kernel, const void* const* tensors, const int32_t* given_extents, void* stream) {
  int32_t extents[SM_COUNT + 1] = {0};
  memcpy(extents, given_extents, (size_t)kernel->extent_count * sizeof *extents);
  TRY(check_extents(kernel, extents));
  TRY(check_addresses(kernel, tensors, extents));
  TRY(start_driver());
  TRY(check_gpu(kernel, &extents[SM_COUNT]));
  TRY(load_kernel(kernel));
  for (int i = 0; i < kernel->launch_count; ++i) {
    if (kernel->launches[i].condition(extents)) TRY(enqueue(kernel, &kernel->launches[i], tensors, extents, stream));
  }
  return TCSCHED_OK;
}
