// Calling a model that `tcsched compile` wrote from C++17, with TVM's runtime libraries and no Python.
//
//   tcsched::Model model("model.so", "weights.safetensors");
//   tcsched::Tensors outputs = model({{"x", tcsched::view(x_on_gpu, {8, 64}, "float16")}}, stream);
//
// `tcsched cpp` prints the compiler's flags. Every failure is thrown as a tcsched::Error.
#pragma once

#include <dlfcn.h>

#include "tcsched/checkpoint.hpp"
#include "tcsched/library.hpp"
#include "tcsched/memory.hpp"

namespace tcsched {

using Tensors = std::map<std::string, Tensor>;

// Your own contiguous GPU memory as a tensor, which does not own it. `dtype` is a name such as "float16" or "int64".
inline Tensor view(void* data, const tvm::ffi::Shape& shape, const std::string& dtype, int gpu = 0) {
  return detail::tensor_at(data, nullptr, shape, tvm::ffi::StringToDLDataType(dtype), {kDLCUDA, gpu});
}

// Threads may share a model, and their calls run one after another.
class Model {
 public:
  // `weights` is the safetensors file of a library that was compiled with `--weights`, and empty for any other.
  explicit Model(const std::string& library, const std::string& weights = "", int gpu = 0) : device_{kDLCUDA, gpu} {
    load(library, weights);
    cudaEvent_t event;
    detail::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "loading");
    last_work_.reset(event);
    reset();
    detail::check(cudaStreamSynchronize(nullptr), "loading");
  }

  ~Model() { cudaEventSynchronize(last_work_.get()); }

  // Enqueues one run on `stream`. Keep the inputs and the results until the work that uses them has ended.
  Tensors operator()(const Tensors& inputs, cudaStream_t stream = nullptr) {
    using namespace detail;
    const std::vector<ffi::Any> arguments = arguments_for(inputs);
    ffi::Any result;
    enqueue(stream, [&](cudaStream_t) { result = call(main_, arguments); });
    std::vector<Tensor> results;
    flatten(result, results);
    const List names = field<List>(manifest_, "outputs");
    Tensors outputs;
    for (size_t at = 0; at < results.size(); ++at)
      outputs[names.size() == results.size() ? names[at].cast<std::string>() : "output_" + std::to_string(at)] =
          results[at];
    return outputs;
  }

  // Puts the model's state back as it was at loading.
  void reset(cudaStream_t stream = nullptr) {
    enqueue(stream, [&](cudaStream_t current) {
      for (const auto& [buffer, initial] : state_) {
        const size_t size = tvm::ffi::GetDataSize(buffer);
        detail::check(
            initial ? cudaMemcpyAsync(buffer.data_ptr(), initial->data_ptr(), size, cudaMemcpyDeviceToDevice, current)
                    : cudaMemsetAsync(buffer.data_ptr(), 0, size, current),
            "resetting the state");
      }
    });
  }

 private:
  void load(const std::string& library, const std::string& weights) {
    using namespace detail;
    check(cudaSetDevice(device_.device_id), "opening the GPU");
    const Running running(device_, nullptr, nullptr);
    reporting("cannot load " + in_quotes(library) + ": ", [&] {
      load_library(library);
      allocate_state();
    });
    if ((manifest_.at("weights_file") == nullptr) != weights.empty())
      throw Error(in_quotes(library) + (weights.empty() ? " needs its file of weights." : " holds its own weights."));
    if (!weights.empty())
      reporting("cannot load " + in_quotes(weights) + ": ", [&] { load_weights(Checkpoint(weights)); });
  }

  void load_library(const std::string& path) {
    using namespace detail;
    const TemporaryCopy copy(path);
    manifest_ = read_manifest(MappedFile(copy.path, path));
    require_own_gpu();
    const ffi::Module library = ffi::Module::LoadFromFile(copy.path);
    const auto calls = function_of(library, "stats")().cast<std::string>();
    if (const size_t at = calls.find("relax.run."); at != calls.npos)
      throw Error(in_quotes(path) + " calls " + calls.substr(at, calls.find_first_of(",]", at) - at) +
                  ", which TVM has only in Python.");
    machine_ = start_machine(library, device_.device_id);
    main_ = function_of(*machine_, "main");

    // TVM reads a tensor's values on the default stream, and its workspaces are shared by all streams.
    for (const char* builtin : {"vm.builtin.tensor_to_shape", "vm.builtin.to_device"})
      needs_default_stream_ |= calls.find(builtin) != calls.npos;
    needs_default_stream_ |= field<bool>(manifest_, "reads_conditions");
    void* handle = dlopen(copy.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    needs_default_stream_ |= dlsym(handle, "__TVMBackendAllocWorkspace") != nullptr;
    dlclose(handle);
  }

  void require_own_gpu() const {
    using namespace detail;
    int major, minor;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device_.device_id), "opening the GPU");
    check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device_.device_id), "opening the GPU");
    const auto arch = field<std::string>(manifest_, "arch"), found = "sm_" + std::to_string(10 * major + minor);
    if (arch.substr(0, arch.find_last_of("0123456789") + 1) != found)
      throw Error("the model is compiled for " + arch + ", and the GPU is " + found + ".");
  }

  // The library has a function for each tensor that it reads, which folds, merges, lays out and casts its sources.
  void load_weights(const detail::Checkpoint& checkpoint) {
    using namespace detail;
    for (const ffi::Any& weight : field<List>(manifest_, "fixed_weights")) checkpoint.require_unchanged(weight);
    for (const ffi::Any& transform : field<List>(manifest_, "transforms")) {
      std::vector<ffi::Any> sources;
      for (int64_t index : field<ffi::Array<int64_t>>(transform, "inputs"))
        sources.push_back(checkpoint.upload(field<List>(manifest_, "weights")[index], device_));
      const auto name = field<ffi::Optional<ffi::String>>(transform, "function");
      weights_.push_back(name ? call(function_of(*machine_, *name), sources) : sources.at(0));
    }
  }

  void allocate_state() {
    using namespace detail;
    if (!field<Object>(manifest_, "growth").empty())
      throw Error("the model has a cache that grows by concatenation, which only Python serves.");
    for (const ffi::Any& each : field<List>(manifest_, "state")) {
      const auto shape = each.cast<Object>().at("shape").try_cast<ffi::Shape>();
      if (!shape)
        throw Error("the state " + in_quotes(field<std::string>(each, "name")) +
                    " has a dynamic size, which only Python serves.");
      std::optional<Tensor> initial;
      if (const auto index = field<ffi::Optional<int64_t>>(each, "initial"))
        initial = function_of(*machine_, "tcsched_initial_state")().cast<List>()[*index].cast<Tensor>();
      state_.emplace_back(empty(*shape, field<DLDataType>(each, "dtype"), device_), initial);
    }
  }

  // The library itself checks each axis's size and range, and the relations between axes.
  std::vector<tvm::ffi::Any> arguments_for(const Tensors& inputs) const {
    using namespace detail;
    std::vector<ffi::Any> arguments;
    Tensors others = inputs;
    for (const ffi::Any& wanted : field<List>(manifest_, "inputs")) {
      const auto name = field<std::string>(wanted, "name"), dtype = field<std::string>(wanted, "dtype");
      const auto shape = field<ffi::Optional<List>>(wanted, "shape");
      const auto refusal = [&](const std::string& fault) {
        return Error("the input " + in_quotes(name) + fault + " The model takes " +
                     (shape ? type_text(dtype, *shape) : dtype) + ".");
      };
      const auto entry = others.extract(name);
      if (!entry || !entry.mapped().defined()) throw refusal(" is missing.");
      const Tensor& tensor = entry.mapped();
      if (ffi::DLDataTypeToString(tensor.dtype()) != dtype)
        throw refusal(" is " + std::string(ffi::DLDataTypeToString(tensor.dtype())) + ".");
      if (shape && size_t(tensor.ndim()) != shape.value().size())
        throw refusal(" has rank " + std::to_string(tensor.ndim()) + ".");
      if (tensor.device().device_type != kDLCUDA || tensor.device().device_id != device_.device_id ||
          !tensor.IsContiguous())
        throw refusal(" must be contiguous, and on the model's GPU.");
      arguments.push_back(tensor);
    }
    if (!others.empty()) throw Error("the model has no input " + in_quotes(others.begin()->first) + ".");
    for (const auto& [buffer, initial] : state_) arguments.push_back(buffer);
    if (!weights_.empty()) arguments.push_back(weights_);
    return arguments;
  }

  // All work shares the model's buffers, so each piece waits for an event that ends the last, on whichever stream.
  template <class Work>
  void enqueue(cudaStream_t stream, Work work) {
    using namespace detail;
    std::lock_guard lock(mutex_);
    check(cudaSetDevice(device_.device_id), "opening the GPU");
    if (needs_default_stream_) check(cudaStreamSynchronize(std::exchange(stream, nullptr)), "running the model");
    check(cudaStreamWaitEvent(stream, last_work_.get(), 0), "waiting for the previous call");
    const Running running(device_, stream, pool_.get());
    {
      const auto record = [&](CUevent_st* event) { cudaEventRecord(event, stream); };
      const std::unique_ptr<CUevent_st, decltype(record)> even_after_an_error(last_work_.get(), record);
      reporting("", [&] { work(stream); });
    }
    if (needs_default_stream_) check(cudaStreamSynchronize(stream), "running the model");
  }

  static void flatten(const tvm::ffi::Any& result, std::vector<Tensor>& tensors) {
    if (const auto tensor = result.as<Tensor>()) return tensors.push_back(*tensor);
    const auto parts = result.as<detail::List>();
    if (!parts) throw Error("the model returns " + result.GetTypeKey() + ", and C++ takes only tensors.");
    for (const tvm::ffi::Any& part : *parts) flatten(part, tensors);
  }

  const DLDevice device_;
  const std::shared_ptr<detail::Pool> pool_ = std::make_shared<detail::Pool>();
  detail::Object manifest_;
  std::optional<tvm::ffi::Module> machine_;
  tvm::ffi::Function main_;
  detail::List weights_;
  std::vector<std::pair<Tensor, std::optional<Tensor>>> state_;  // each buffer, and its initial value unless zero
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> last_work_{nullptr, cudaEventDestroy};
  bool needs_default_stream_ = false;
  std::mutex mutex_;
};

}  // namespace tcsched
