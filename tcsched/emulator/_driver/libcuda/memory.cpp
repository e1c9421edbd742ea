// Device memory. It is host memory that starts as 0xff bytes, and only what was allocated here counts as such.
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "state.h"

namespace {

constexpr size_t kAlignment = 256;
auto& sizes = lasting<std::map<Address, size_t>>();
size_t bytes_in_use = 0;

size_t capacity() { return size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

bool is_allocated(Address address, size_t size) {
  auto next = sizes.upper_bound(address);
  if (size == 0 || next == sizes.begin()) return size == 0;
  auto [start, length] = *--next;
  return address - start <= length && size <= length - (address - start);
}

// Device memory that work will use later, by when it may have been freed.
struct DeviceBytes {
  Address address;
  size_t size;

  void* get() const {
    if (!is_allocated(address, size)) fault("a copy or a memset uses device memory that has been freed");
    return reinterpret_cast<void*>(address);
  }
};

DeviceBytes on_device(Address address, size_t size) {
  require(is_allocated(address, size), kInvalidValue, "the bytes do not lie within one device allocation");
  return {address, size};
}

Address allocate(size_t size) {
  require(size, kInvalidValue, "an allocation needs at least one byte");
  void* memory = nullptr;
  bool fits = size <= capacity() - bytes_in_use && posix_memalign(&memory, kAlignment, size) == 0;
  require(fits, kOutOfMemory, "out of memory");
  std::memset(memory, 0xff, size);
  sizes[reinterpret_cast<Address>(memory)] = size;
  bytes_in_use += size;
  count("allocations");
  count("bytes_in_use", size);
  return reinterpret_cast<Address>(memory);
}

void release(Address address) {
  if (!address) return;
  require(sizes.count(address), kInvalidValue, "the address is not the start of a device allocation");
  size_t size = sizes.extract(address).mapped();
  bytes_in_use -= size;
  count("bytes_in_use", -int64_t(size));
  std::free(reinterpret_cast<void*>(address));
}

}  // namespace

std::vector<tcemu_allocation> allocations() {
  std::vector<tcemu_allocation> all;
  for (auto [address, size] : sizes) all.push_back({address, size, reinterpret_cast<void*>(address), nullptr, 0});
  return all;
}

EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  return entry(Needs::kNoFault, [&] {
    result(total) = capacity();
    result(free) = capacity() - bytes_in_use;
  });
}

EXPORT Status cuMemAlloc_v2(Address* address, size_t size) {
  return entry(Needs::kNoFault, [&] {
    forbid_during_capture();
    result(address) = allocate(size);
  });
}

EXPORT Status cuMemAllocAsync(Address* address, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    require(!is_capturing(stream), kNotSupported, "the mock driver cannot allocate inside a graph");
    result(address) = allocate(size);
  });
}

EXPORT Status cuMemFree_v2(Address address) {
  return entry(Needs::kInit, [&] {
    require_no_fault();
    forbid_during_capture();
    finish_all();
    release(address);
  });
}

EXPORT Status cuMemFreeAsync(Address address, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    require(!is_capturing(stream), kNotSupported, "the mock driver cannot free inside a graph");
    enqueue(stream, "frees_on_streams", [=] { release(address); });
  });
}

// Host memory counts as pageable. So outside a graph the source is read, or the target written, before the call returns.
EXPORT Status cuMemcpyHtoDAsync_v2(Address target, const void* source, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    require(size == 0 || source, kInvalidValue, "a host pointer is NULL");
    DeviceBytes to = on_device(target, size);
    std::shared_ptr<std::string> staged;
    if (settings().defer && !is_capturing(stream)) {
      staged = std::make_shared<std::string>(static_cast<const char*>(source), size);
    }
    enqueue(stream, "copies", [=] {
      std::memmove(to.get(), staged ? staged->data() : source, size);
      count("bytes_to_device", size);
    });
  });
}

EXPORT Status cuMemcpyDtoHAsync_v2(void* target, Address source, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    require(size == 0 || target, kInvalidValue, "a host pointer is NULL");
    enqueue(stream, "copies", [=, from = on_device(source, size)] {
      std::memmove(target, from.get(), size);
      count("bytes_to_host", size);
    });
    if (!is_capturing(stream)) finish(stream);
  });
}

EXPORT Status cuMemcpyDtoDAsync_v2(Address target, Address source, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    enqueue(stream, "copies", [size, to = on_device(target, size), from = on_device(source, size)] {
      std::memmove(to.get(), from.get(), size);
    });
  });
}

EXPORT Status cuMemcpyHtoD_v2(Address target, const void* source, size_t size) {
  return cuMemcpyHtoDAsync_v2(target, source, size, nullptr);
}

EXPORT Status cuMemcpyDtoH_v2(void* target, Address source, size_t size) {
  return cuMemcpyDtoHAsync_v2(target, source, size, nullptr);
}

EXPORT Status cuMemsetD8Async(Address address, unsigned char byte, size_t count, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    enqueue(stream, "memsets", [=, bytes = on_device(address, count)] { std::memset(bytes.get(), byte, count); });
  });
}

EXPORT Status cuMemsetD32Async(Address address, unsigned word, size_t count, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    require(address % 4 == 0 && count <= SIZE_MAX / 4, kInvalidValue, "the words are misaligned or too many");
    DeviceBytes words = on_device(address, 4 * count);
    enqueue(stream, "memsets", [=] { std::fill_n(static_cast<unsigned*>(words.get()), count, word); });
  });
}

EXPORT Status cuTensorMapEncodeTiled(void* map, unsigned dtype, unsigned rank, void* address, const uint64_t* dims,
                                     const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                                     unsigned interleave, unsigned swizzle, unsigned l2_promotion, unsigned fill) {
  return entry(Needs::kContext, [&] {
    require(settings().capability >= 90, kNotSupported, "tensor maps need sm_90 or later");
    require(map && reinterpret_cast<Address>(map) % 64 == 0, kInvalidValue, "a tensor map must be aligned to 64 bytes");
    require(dims && box && element_strides && (strides || rank < 2), kInvalidValue, "an array is NULL");
    const char* broken = tcemu_encode_tensor_map(map, dtype, rank, reinterpret_cast<Address>(address), dims, strides,
                                                 box, element_strides, interleave, swizzle, l2_promotion, fill);
    require(!broken, kInvalidValue, broken);
    // These drivers may set bit 85 for a tensor under 128 KiB, and Blackwell's TMA then strays outside it. So does the
    // emulator's, which keeps the innermost extent there.
    uint64_t last_line = 0;
    for (unsigned axis = 1; axis < rank; ++axis) last_line += (dims[axis] - 1) * strides[axis - 1];
    const bool is_small = last_line + dims[0] * 8 < 128 * 1024;  // whatever the element's size
    if (settings().capability >= 100 && settings().driver_version <= 13010 && is_small)
      static_cast<uint64_t*>(map)[1] |= uint64_t{1} << 21;
  });
}
