// The GPU memory of one model.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "base.hpp"

namespace tcsched::detail {

// A contiguous tensor at `data`, which keeps `owner` alive.
template <class Owner>
Tensor tensor_at(void* data, Owner owner, const ffi::Shape& shape, DLDataType dtype, DLDevice device) {
  struct Placement {
    void* data;
    Owner owner;
    void AllocData(DLTensor* tensor) { tensor->data = data; }
    void FreeData(DLTensor*) {}
  };
  return Tensor::FromNDAlloc(Placement{data, std::move(owner)}, shape, dtype, device);
}

inline std::shared_ptr<void> allocate(size_t size) {
  void* data;
  check(cudaMalloc(&data, std::max<size_t>(size, 1)), "allocating " + std::to_string(size) + " bytes");
  return {data, cudaFree};
}

// On the current GPU, which is `device`.
inline Tensor empty(const ffi::Shape& shape, DLDataType dtype, DLDevice device) {
  const auto memory = allocate(ffi::GetDataSize(shape.Product(), dtype));
  return tensor_at(memory.get(), memory, shape, dtype, device);
}

// The buffers of a model's intermediate tensors and results. TVM's own pool serves all models, and would give a buffer
// to a second stream while kernels on the first still use it.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // The buffer comes back when its last tensor is destroyed, which may be after the model.
  std::shared_ptr<void> borrow(size_t size) {
    std::lock_guard lock(mutex_);
    auto fitting = idle_.lower_bound(size);
    if (fitting == idle_.end()) {
      if (!idle_.empty()) idle_.erase(--fitting);  // so that growing shapes do not add to the number of buffers
      fitting = idle_.emplace(size, allocate(size));
    }
    const auto buffer = *fitting;
    idle_.erase(fitting);
    return {buffer.second.get(), [pool = shared_from_this(), buffer](void*) {
              std::lock_guard lock(pool->mutex_);
              pool->idle_.insert(buffer);
            }};
  }

 private:
  std::mutex mutex_;
  std::multimap<size_t, std::shared_ptr<void>> idle_;  // by size
};

// Within its scope, this thread's virtual machines launch on `stream`, and take their GPU memory from `pool`, if any.
struct Running {
  Running(DLDevice device, cudaStream_t stream, Pool* pool) : device(device), pool(pool) {
    TVMFFIEnvSetStream(kDLCUDA, device.device_id, stream, &previous_stream);
    current = this;
  }
  ~Running() {
    TVMFFIEnvSetStream(kDLCUDA, device.device_id, previous_stream, nullptr);
    current = nullptr;
  }

  static inline thread_local const Running* current = nullptr;
  const DLDevice device;
  Pool* const pool;
  TVMFFIStreamHandle previous_stream = nullptr;
};

// Within its scope, the global function `name` asks `ours` first, and does what it did before if that gives nothing.
class Replacing {
 public:
  Replacing(const char* name, std::optional<Tensor> (*ours)(ffi::PackedArgs))
      : name_(name), original_(ffi::Function::GetGlobalRequired(name)) {
    const auto function = [ours, original = original_](ffi::PackedArgs args, ffi::Any* result) {
      if (auto tensor = ours(args))
        *result = *tensor;
      else
        original.CallPacked(args, result);
    };
    ffi::Function::SetGlobal(name, ffi::Function::FromPacked(function), true);
  }
  ~Replacing() { ffi::Function::SetGlobal(name_, original_, true); }

 private:
  const char* name_;
  const ffi::Function original_;
};

// Of a machine, a shape, a device's index and a dtype. A pool's storage is itself a tensor.
inline std::optional<Tensor> alloc_storage(ffi::PackedArgs args) {
  const Running* running = Running::current;
  if (!running || !running->pool || args[2].cast<int>() != 0) return std::nullopt;
  const auto shape = args[1].cast<ffi::Shape>();
  const auto dtype = args[3].cast<DLDataType>();
  const auto buffer = running->pool->borrow(ffi::GetDataSize(shape.Product(), dtype));
  return tensor_at(buffer.get(), buffer, shape, dtype, running->device);
}

// Of a storage, an offset in bytes, a shape and a dtype.
inline std::optional<Tensor> alloc_tensor(ffi::PackedArgs args) {
  const auto storage = args[0].as<Tensor>();
  if (!storage) return std::nullopt;
  const auto offset = args[1].cast<int64_t>();
  const auto shape = args[2].cast<ffi::Shape>();
  const auto dtype = args[3].cast<DLDataType>();
  if (offset + ffi::GetDataSize(shape.Product(), dtype) > ffi::GetDataSize(*storage))
    TVM_FFI_THROW(ValueError) << "a tensor is larger than the model was compiled for.";
  return tensor_at(static_cast<char*>(storage->data_ptr()) + offset, *storage, shape, dtype, storage->device());
}

// A machine looks its builtins up once, as it starts, so they are replaced only for that long.
inline ffi::Module start_machine(const ffi::Module& library, int gpu) {
  constexpr int kNaiveAllocator = 1;  // it keeps no pool
  static std::mutex registry;
  std::lock_guard lock(registry);
  const Replacing storages("vm.builtin.alloc_storage", alloc_storage), tensors("vm.builtin.alloc_tensor", alloc_tensor);
  const auto machine = function_of(library, "vm_load_executable")().cast<ffi::Module>();
  function_of(machine, "vm_initialization")(int(kDLCUDA), gpu, kNaiveAllocator, int(kDLCPU), 0, kNaiveAllocator);
  return machine;
}

}  // namespace tcsched::detail
