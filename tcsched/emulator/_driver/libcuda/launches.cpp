// Launches. Their arguments are checked and copied at once, and the emulator runs them when their stream gets there.
#include <cstring>

#include "attributes.h"
#include "memory.h"
#include "streams.h"

namespace {

void check_shape(const Function& function, const LaunchConfig& config) {
  for (int axis = 0; axis < 3; ++axis) {
    require(config.grid[axis] >= 1 && config.grid[axis] <= kMaxGrid[axis], kInvalidValue, "the grid is out of range");
    require(config.block[axis] >= 1 && config.block[axis] <= kMaxBlock[axis], kInvalidValue,
            "the block is out of range");
  }
  require(config.block[0] * config.block[1] * config.block[2] <= kMaxThreadsPerBlock, kInvalidValue,
          "the block has too many threads");
  require(config.shared_bytes <= function.max_dynamic_shared_bytes, kInvalidValue,
          "the launch takes more shared memory than the function has opted in to");
}

std::string gather(const tcemu_program* program, void** params) {
  std::string packed(tcemu_param_bytes(program), '\0');
  uint64_t offset, size;
  for (uint64_t index = 0; tcemu_param(program, index, &offset, &size); ++index) {
    require(params && params[index], kInvalidValue, "a kernel parameter is missing");
    std::memcpy(&packed[offset], params[index], size);
  }
  return packed;
}

void run(const Function& function, const LaunchConfig& config, const LaunchAttributes& attributes,
         tcemu_stream* earlier, const std::string& params) {
  if (!settings().execute) return;
  std::vector<tcemu_allocation> memory = allocations(*function.context);
  tcemu_launch_args args{};
  std::copy_n(config.grid, 3, args.grid);
  std::copy_n(config.block, 3, args.block);
  std::copy_n(attributes.cluster.begin(), 3, args.cluster);
  args.programmatic = attributes.programmatic;
  args.stream = earlier;
  args.shared_bytes = config.shared_bytes;
  args.max_shared_bytes = function.context->gpu().shared_bytes_per_block;
  args.params = params.data();
  args.param_bytes = params.size();
  args.allocations = memory.data();
  args.allocation_count = memory.size();
  args.checks = settings().checks;
  uint64_t touched_bytes = 0;
  args.touched_bytes = settings().count_touched ? &touched_bytes : nullptr;
  char message[4096];
  int outcome = tcemu_launch(function.program.get(), &args, message, sizeof message);
  if (outcome != TCEMU_OK) fault(message);
  count("touched_bytes", touched_bytes);
}

}  // namespace

EXPORT Status cuLaunchKernelEx(const LaunchConfig* config, Function* handle, void** params, void** extra) {
  return entry(Needs::kNoFault, [&] {
    const Function& function = functions.at(handle);
    require(config && !(params && extra), kInvalidValue, "a launch needs a config, and not both params and extra");
    require(!extra, kNotSupported, "the mock driver takes no extra");
    require_current(function.context, "the function belongs to another context");
    require_current(stream_of(config->stream).context, "the stream belongs to another context");
    check_shape(function, *config);
    LaunchAttributes attributes = read_attributes(function, *config);
    check_cluster(function, config->grid, attributes);
    KernelChain& chain = stream_of(config->stream).chain();
    attributes.programmatic &= chain.ends_in_kernel;
    std::string packed = gather(function.program.get(), params);
    auto later = [handle, function, shape = *config, attributes, earlier = chain.launches, packed] {
      if (!functions.has(handle)) fault("a graph launched " + function.name + ", whose module has been unloaded");
      run(function, shape, attributes, earlier.get(), packed);
    };
    auto tally = [name = function.name, blocks = int64_t{config->grid[0]} * config->grid[1] * config->grid[2]] {
      count_kernel(name);
      count("blocks", blocks);
    };
    enqueue(config->stream, "kernel_launches", {later, tally});
    chain.ends_in_kernel = true;
  });
}

EXPORT Status cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** params,
                             void** extra) {
  LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, params, extra);
}
