// Modules, functions and launches. A library is a module here, and a kernel is a function.
#include <cstdlib>
#include <cstring>

#include "state.h"

struct Function {
  std::string name;
  std::shared_ptr<tcemu_program> program;
  int64_t max_dynamic_shared_bytes;
};

struct Module {
  std::string ptx;
  std::map<std::string, Function*> functions;
};

namespace {

constexpr int kMaxDynamicSharedAttribute = 8, kCarveoutAttribute = 9;
auto& modules = lasting<Handles<Module>>();
auto& functions = lasting<Handles<Function>>();

template <class T>
T field(const char* start, size_t offset) {
  T value;
  std::memcpy(&value, start + offset, sizeof value);
  return value;
}

// A fatbin is a header, then entries. Both start with their own size and that of what they hold.
std::string ptx_in(const char* image) {
  constexpr char kFatbinMagic[] = "\x50\xed\x55\xba", kElfMagic[] = "\177ELF";
  constexpr uint16_t kPtxEntry = 1;
  require(std::strncmp(image, kElfMagic, 4) != 0, kNoBinaryForGpu, "the mock driver runs PTX, and this is a cubin");
  if (std::strncmp(image, kFatbinMagic, 4) != 0) return image;
  const char* entry = image + field<uint16_t>(image, 6);
  for (const char* end = entry + field<uint64_t>(image, 8); entry < end;) {
    const char* payload = entry + field<uint32_t>(entry, 4);
    uint64_t size = field<uint64_t>(entry, 8);
    require(payload > entry && payload <= end && size <= uint64_t(end - payload), kInvalidImage, "a broken fatbin");
    bool compressed = field<uint32_t>(entry, 16) != 0;
    if (field<uint16_t>(entry, 0) == kPtxEntry && !compressed) return std::string(payload, strnlen(payload, size));
    entry = payload + size;
  }
  throw Error{kNoBinaryForGpu, "the mock driver runs PTX, and this fatbin holds none that is uncompressed"};
}

// PTX runs on its own arch and later ones; that of an `a` arch runs only on its own.
void check_target(const std::string& ptx) {
  constexpr char kTarget[] = ".target sm_";
  size_t offset = ptx.find(kTarget);
  require(offset != std::string::npos, kInvalidImage, "the image is neither PTX nor a fatbin");
  char* suffix;
  long target = std::strtol(&ptx[offset + std::strlen(kTarget)], &suffix, 10), found = settings().capability;
  if (*suffix == 'a' ? target != found : target > found) {
    throw Error{kNoBinaryForGpu, "the code is for sm_" + std::to_string(target) + ", not sm_" + std::to_string(found)};
  }
}

Module* load(const void* image) {
  require(image, kInvalidValue, "the image is NULL");
  std::string ptx = ptx_in(static_cast<const char*>(image));
  check_target(ptx);
  return modules.add({std::move(ptx), {}});
}

Function* find(Module& module, const char* name) {
  require(name, kInvalidValue, "the name is NULL");
  if (!module.functions.count(name)) {
    std::string blob = decode(module.ptx, name);
    char message[1024];
    tcemu_program* program = tcemu_load(blob.data(), blob.size(), message, sizeof message);
    require(program, kInvalidPtx, message);
    int64_t room = kSharedBytesWithoutOptIn - int64_t(tcemu_static_shared_bytes(program));
    module.functions[name] = functions.add({name, {program, tcemu_unload}, room});
  }
  return module.functions[name];
}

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

void run(const Function& function, const LaunchConfig& config, const std::string& params) {
  count_kernel(function.name);
  if (!settings().execute) return;
  std::vector<tcemu_allocation> memory = allocations();
  tcemu_launch_args args{};
  std::copy_n(config.grid, 3, args.grid);
  std::copy_n(config.block, 3, args.block);
  args.shared_bytes = config.shared_bytes;
  args.max_shared_bytes = settings().shared_bytes_per_block;
  args.params = params.data();
  args.param_bytes = params.size();
  args.allocations = memory.data();
  args.allocation_count = memory.size();
  args.checks = settings().checks;
  char message[4096];
  int outcome = tcemu_launch(function.program.get(), &args, message, sizeof message);
  if (outcome == TCEMU_FAULT) fault(message);
  require(outcome == TCEMU_OK, kInvalidValue, message);
}

}  // namespace

EXPORT Status cuModuleLoadData(Module** module, const void* image) {
  return entry(Needs::kNoFault, [&] { result(module) = load(image); });
}

EXPORT Status cuLibraryLoadData(Module** library, const void* image, void*, void*, unsigned, void*, void*, unsigned) {
  return entry(Needs::kInit, [&] { result(library) = load(image); });
}

EXPORT Status cuModuleUnload(Module* module) {
  return entry(Needs::kInit, [&] {
    require_no_fault();
    finish_all();
    for (auto& named : modules.at(module).functions) functions.remove(named.second);
    modules.remove(module);
  });
}

EXPORT Status cuLibraryUnload(Module* library) { return cuModuleUnload(library); }

EXPORT Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return entry(Needs::kNoFault, [&] { result(function) = find(modules.at(module), name); });
}

EXPORT Status cuLibraryGetKernel(Function** kernel, Module* library, const char* name) {
  return entry(Needs::kInit, [&] { result(kernel) = find(modules.at(library), name); });
}

EXPORT Status cuKernelGetFunction(Function** function, Function* kernel) {
  return entry(Needs::kNoFault, [&] { result(function) = &functions.at(kernel); });
}

EXPORT Status cuFuncSetAttribute(Function* handle, int attribute, int value) {
  return entry(Needs::kNoFault, [&] {
    Function& function = functions.at(handle);
    if (attribute == kCarveoutAttribute) return;  // only a hint
    require(attribute == kMaxDynamicSharedAttribute, kInvalidValue, "the mock driver cannot set this attribute");
    int64_t room = settings().shared_bytes_per_block - int64_t(tcemu_static_shared_bytes(function.program.get()));
    require(0 <= value && value <= room, kInvalidValue, "the GPU has less shared memory for one block");
    function.max_dynamic_shared_bytes = value;
  });
}

EXPORT Status cuLaunchKernelEx(const LaunchConfig* config, Function* handle, void** params, void** extra) {
  return entry(Needs::kNoFault, [&] {
    const Function& function = functions.at(handle);
    require(config && !(params && extra), kInvalidValue, "a launch needs a config, and not both params and extra");
    require(!extra && !config->attribute_count, kNotSupported, "the mock driver takes no extra or launch attributes");
    check_shape(function, *config);
    std::string packed = gather(function.program.get(), params);
    enqueue(config->stream, "kernel_launches", [handle, function, shape = *config, packed] {
      if (!functions.has(handle)) fault("a graph launched " + function.name + ", whose module has been unloaded");
      run(function, shape, packed);
    });
  });
}

EXPORT Status cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** params,
                             void** extra) {
  LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, params, extra);
}
