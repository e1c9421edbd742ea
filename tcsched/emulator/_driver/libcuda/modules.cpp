// Modules and their functions, which belong to one context; libraries and their kernels, which belong to none.
#include "modules.h"

#include <utility>

#include "images.h"
#include "streams.h"

struct Module {
  Context* context;
  std::shared_ptr<const Image> image;
  Code code;
  std::map<std::string, Function*> functions;
};

struct Kernel;

struct Library {
  std::shared_ptr<const Image> image;
  std::map<Context*, Module> modules;  // each is loaded when its context first needs a function
  std::map<std::string, Kernel*> kernels;
};

struct Kernel {
  Library* library;
  std::string name;
};

Handles<Function>& functions = lasting<Handles<Function>>();

namespace {

auto& modules = lasting<Handles<Module>>();
auto& libraries = lasting<Handles<Library>>();
auto& kernels = lasting<Handles<Kernel>>();
thread_local std::string ptx_of_next_cubin;

std::shared_ptr<const Image> read(const void* bytes) {
  return std::make_shared<const Image>(read_image(bytes, std::exchange(ptx_of_next_cubin, {})));
}

Module load(std::shared_ptr<const Image> image) {
  return {&current_context(), image, choose_code(*image, current_context().gpu()), {}};
}

void unload(Module& module) {
  finish_all(*module.context);
  for (auto& named : module.functions) functions.remove(named.second);
}

Module& module_here(Module* handle) {
  require_current(modules.at(handle).context, "the module belongs to another context");
  return *handle;
}

Function* find(Module& module, const char* name) {
  require(name, kInvalidValue, "the name is NULL");
  if (!module.functions.count(name)) {
    const Cubin* cubin = module.code.cubin;
    if (cubin && !cubin->kernels.count(name)) throw Error{kNotFound, "the cubin has no kernel " + std::string(name)};
    std::string blob = decode(module.code.ptx->text, name);
    char message[1024];
    tcemu_program* program = tcemu_load(blob.data(), blob.size(), message, sizeof message);
    require(program, kInvalidPtx, message);
    int64_t room = kSharedBytesWithoutOptIn - int64_t(tcemu_static_shared_bytes(program));
    const uint32_t* cluster = tcemu_directives_of(program)->required_cluster;
    module.functions[name] =
        functions.add({module.context, name, {program, tcemu_unload}, room, {cluster[0], cluster[1], cluster[2]}});
  }
  return module.functions[name];
}

}  // namespace

// A bare cubin holds no PTX. With this, a host can load the same bytes as it would on a GPU.
EXPORT void tcsched_mock_driver_give_ptx_of_next_cubin(const char* ptx) { ptx_of_next_cubin = ptx; }

EXPORT Status cuModuleLoadData(Module** module, const void* image) {
  return entry(Needs::kNoFault, [&] { result(module) = modules.add(load(read(image))); });
}

EXPORT Status cuModuleUnload(Module* module) {
  return entry(Needs::kNoFault, [&] {
    unload(module_here(module));
    modules.remove(module);
  });
}

EXPORT Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return entry(Needs::kNoFault, [&] { result(function) = find(module_here(module), name); });
}

EXPORT Status cuLibraryLoadData(Library** library, const void* image, void*, void*, unsigned, void*, void*, unsigned) {
  return entry(Needs::kInit, [&] { result(library) = libraries.add({read(image), {}, {}}); });
}

EXPORT Status cuLibraryUnload(Library* library) {
  return entry(Needs::kInit, [&] {
    require_no_fault();
    for (auto& loaded : libraries.at(library).modules) unload(loaded.second);
    for (auto& named : library->kernels) kernels.remove(named.second);
    libraries.remove(library);
  });
}

EXPORT Status cuLibraryGetKernel(Kernel** kernel, Library* library, const char* name) {
  return entry(Needs::kInit, [&] {
    require(name, kInvalidValue, "the name is NULL");
    Kernel*& known = libraries.at(library).kernels[name];
    result(kernel) = known = known ? known : kernels.add({library, name});
  });
}

EXPORT Status cuKernelGetFunction(Function** function, Kernel* kernel) {
  return entry(Needs::kNoFault, [&] {
    Library& library = *kernels.at(kernel).library;
    Context* context = &current_context();
    if (!library.modules.count(context)) library.modules.emplace(context, load(library.image));
    result(function) = find(library.modules.at(context), kernel->name.c_str());
  });
}
