// The attributes of launches and of functions, and the occupancy queries that depend on them.
#include "attributes.h"

namespace {

enum LaunchAttributeId {
  kIgnore = 0,
  kCooperative = 2,
  kClusterDimension = 4,
  kClusterSchedulingPolicy = 5,
  kProgrammaticStreamSerialization = 6,
  kPriority = 8,
  kMemorySyncDomain = 10,
  kLaunchCarveout = 14,
};

enum FunctionAttribute {
  kMaxThreads = 0,
  kStaticSharedBytes = 1,
  kMaxDynamicSharedBytes = 8,
  kCarveout = 9,
  kClusterSizeMustBeSet = 10,
  kRequiredClusterWidth = 11,
  kRequiredClusterHeight = 12,
  kRequiredClusterDepth = 13,
  kNonPortableClusterSizeAllowed = 14,
  kFunctionClusterSchedulingPolicy = 15,
};

constexpr uint32_t kPortableClusterSize = 8, kNonPortableClusterSize = 16;
constexpr int kSmsPerGpc = 18;  // the most that any GPU has
constexpr int kReservedSharedBytes = 1024;

const tcemu_directives& directives(const Function& function) { return *tcemu_directives_of(function.program.get()); }

uint64_t product(const uint32_t* sizes) { return uint64_t{sizes[0]} * sizes[1] * sizes[2]; }

uint32_t max_threads(const Function& function) {
  const tcemu_directives& given = directives(function);
  if (given.required_block[0]) return product(given.required_block);
  return given.max_threads ? given.max_threads : kMaxThreadsPerBlock;
}

uint32_t largest_cluster(const Function& function) {
  const Gpu& gpu = function.context->gpu();
  require(gpu.has_clusters(), kInvalidClusterSize, "clusters need compute capability 9.0");
  const bool has_large_clusters = gpu.capability < 110;
  return function.allows_non_portable_clusters && has_large_clusters ? kNonPortableClusterSize : kPortableClusterSize;
}

// The PTX does not say how many registers ptxas gave a thread, so only .maxnreg counts.
int blocks_per_sm(const Function& function, int64_t threads, int64_t dynamic_shared_bytes) {
  require(threads > 0, kInvalidValue, "a block needs at least one thread");
  if (threads > max_threads(function) || dynamic_shared_bytes > function.max_dynamic_shared_bytes) return 0;
  const Gpu& gpu = function.context->gpu();
  const int64_t lanes = (threads + 31) / 32 * 32, registers = std::max(1u, directives(function).max_registers);
  const int64_t shared_bytes = tcemu_static_shared_bytes(function.program.get()) + dynamic_shared_bytes +
                               (gpu.capability >= 80 ? kReservedSharedBytes : 0);
  return std::min<int64_t>({gpu.blocks_per_sm, gpu.threads_per_sm / lanes, 65536 / (lanes * registers),
                            gpu.shared_bytes_per_sm / std::max<int64_t>(shared_bytes, 1)});
}

}  // namespace

LaunchAttributes read_attributes(const Function& function, const LaunchConfig& config) {
  require(config.attributes || !config.attribute_count, kInvalidValue, "the launch attributes are NULL");
  LaunchAttributes read{function.required_cluster};
  for (unsigned index = 0; index < config.attribute_count; ++index) {
    const auto& [id, value] = config.attributes[index];
    switch (id) {
      case kClusterDimension:
        std::copy_n(value, 3, read.cluster.begin());
        require(value[0] && value[1] && value[2], kInvalidClusterSize, "a cluster has no blocks along one axis");
        break;
      case kProgrammaticStreamSerialization:
        read.programmatic = value[0];
        require(!read.programmatic || function.context->gpu().capability >= 90, kNotSupported,
                "programmatic dependent launch needs compute capability 9.0");
        break;
      case kCooperative:
        require(!value[0], kNotSupported, "the mock driver has no cooperative launches");
        break;
      case kIgnore:
      case kClusterSchedulingPolicy:
      case kPriority:
      case kMemorySyncDomain:
      case kLaunchCarveout:
        break;  // only hints
      default:
        throw Error{kNotSupported, "the mock driver has no launch attribute " + std::to_string(id)};
    }
  }
  return read;
}

void check_cluster(const Function& function, const unsigned* grid, const LaunchAttributes& attributes) {
  const std::array<uint32_t, 3> cluster = attributes.cluster, none{};
  require(function.required_cluster == none || function.required_cluster == cluster, kInvalidClusterSize,
          "the cluster differs from the one that the function requires");
  if (const char* rule = tcemu_broken_cluster_rule(function.program.get(), grid, cluster.data())) {
    throw Error{kInvalidClusterSize, rule};
  }
  require(cluster == none || product(cluster.data()) <= largest_cluster(function), kInvalidClusterSize,
          "a cluster of over 8 blocks needs a GPU that has them, and the function's consent to non-portable sizes");
}

EXPORT Status cuFuncSetAttribute(Function* handle, int attribute, int value) {
  return entry(Needs::kNoFault, [&] {
    Function& function = functions.at(handle);
    const Gpu& gpu = function.context->gpu();
    require(attribute < kClusterSizeMustBeSet || gpu.has_clusters(), kInvalidValue, "the GPU has no clusters");
    switch (attribute) {
      case kMaxDynamicSharedBytes:
        require(0 <= value &&
                    value + int64_t(tcemu_static_shared_bytes(function.program.get())) <= gpu.shared_bytes_per_block,
                kInvalidValue, "the GPU has less shared memory for one block");
        function.max_dynamic_shared_bytes = value;
        break;
      case kRequiredClusterWidth:
      case kRequiredClusterHeight:
      case kRequiredClusterDepth:
        require(!directives(function).required_cluster[0], kNotPermitted, "the cluster's size is compiled in");
        require(value >= 0, kInvalidValue, "a cluster's size is negative");
        function.required_cluster[attribute - kRequiredClusterWidth] = value;
        break;
      case kNonPortableClusterSizeAllowed:
        function.allows_non_portable_clusters = value;
        break;
      case kCarveout:
      case kFunctionClusterSchedulingPolicy:
        break;  // only hints
      default:
        throw Error{kInvalidValue, "the mock driver cannot set this attribute"};
    }
  });
}

EXPORT Status cuFuncGetAttribute(int* value, int attribute, Function* handle) {
  const auto find = [attribute](const Function& function) -> int64_t {
    switch (attribute) {
      case kMaxThreads:
        return max_threads(function);
      case kStaticSharedBytes:
        return tcemu_static_shared_bytes(function.program.get());
      case kMaxDynamicSharedBytes:
        return function.max_dynamic_shared_bytes;
      case kClusterSizeMustBeSet:
        return directives(function).explicit_cluster;
      case kRequiredClusterWidth:
      case kRequiredClusterHeight:
      case kRequiredClusterDepth:
        return function.required_cluster[attribute - kRequiredClusterWidth];
      case kNonPortableClusterSizeAllowed:
        return function.allows_non_portable_clusters;
    }
    throw Error{kInvalidValue, "the mock driver has no function attribute " + std::to_string(attribute)};
  };
  return entry(Needs::kNoFault, [&] { result(value) = find(functions.at(handle)); });
}

EXPORT Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* handle, int threads, size_t bytes) {
  return entry(Needs::kNoFault, [&] { result(blocks) = blocks_per_sm(functions.at(handle), threads, bytes); });
}

EXPORT Status cuOccupancyMaxPotentialClusterSize(int* size, Function* handle, const LaunchConfig* config) {
  return entry(Needs::kNoFault, [&] {
    const Function& function = functions.at(handle);
    require(config, kInvalidValue, "the launch config is NULL");
    const uint32_t required = product(function.required_cluster.data()), bound = directives(function).max_cluster_size;
    const uint32_t largest = std::min(largest_cluster(function), bound ? bound : kNonPortableClusterSize);
    const bool fits = blocks_per_sm(function, product(config->block), config->shared_bytes);
    result(size) = !fits ? 0 : required ? required : largest;
  });
}

// A cluster's blocks are on different SMs of one GPC, so some SMs may be left over.
EXPORT Status cuOccupancyMaxActiveClusters(int* clusters, Function* handle, const LaunchConfig* config) {
  return entry(Needs::kNoFault, [&] {
    const Function& function = functions.at(handle);
    require(config, kInvalidValue, "the launch config is NULL");
    const LaunchAttributes attributes = read_attributes(function, *config);
    check_cluster(function, config->grid, attributes);
    const int size = product(attributes.cluster.data()), sms = function.context->gpu().sms;
    require(size, kInvalidClusterSize, "neither the launch config nor the function gives a cluster");
    const int side_by_side = sms / kSmsPerGpc * (kSmsPerGpc / size) + sms % kSmsPerGpc / size;
    result(clusters) = side_by_side * blocks_per_sm(function, product(config->block), config->shared_bytes);
  });
}
