// Copies and memsets. Each returns as early as the driver's "API synchronization behavior" allows.
#include <cstring>

#include "memory.h"
#include "streams.h"

namespace {

// Device memory that work will use later, by when it may have been freed.
struct DeviceBytes {
  Address address;
  size_t size;

  void* get() const {
    if (size && !owner_of(address, size)) fault("a copy or a memset uses device memory that has been freed");
    return reinterpret_cast<void*>(address);
  }
};

// Addresses are unified, so a copy may reach any GPU's memory from any stream.
DeviceBytes on_device(Address address, size_t size) {
  require(!size || owner_of(address, size), kInvalidValue, "the bytes do not lie within one device allocation");
  return {address, size};
}

// A memset is a kernel.
DeviceBytes on_device_of(Stream* stream, Address address, size_t size) {
  DeviceBytes bytes = on_device(address, size);
  require(!size || owner_of(address, size) == stream_of(stream).context, kInvalidValue, "the memory is another GPU's");
  return bytes;
}

// Outside a graph, pageable memory is read or written before the call returns. Page-locked memory is not.
bool is_used_at_once(const void* host, size_t size, Stream* stream) {
  require(size == 0 || host, kInvalidValue, "a host pointer is NULL");
  return !stream_of(stream).capture && !is_page_locked(host, size);
}

void upload(Address target, const void* source, size_t size, Stream* stream) {
  DeviceBytes to = on_device(target, size);
  std::shared_ptr<std::string> staged;
  if (is_used_at_once(source, size, stream)) {
    // The driver's staging buffer is small, so a large copy waits for the stream, and leaves only its end for later.
    constexpr size_t kStagingBytes = 1 << 20;
    const size_t now = size - std::min(size, kStagingBytes);
    if (now) finish(stream);
    std::memmove(to.get(), source, now);
    to = {target + now, size - now};
    staged = std::make_shared<std::string>(static_cast<const char*>(source) + now, to.size);
  }
  enqueue(stream, "copies",
          {[=] { std::memmove(to.get(), staged ? staged->data() : source, to.size); },
           [=] { count("bytes_to_device", size); }});
}

void download(void* target, Address source, size_t size, Stream* stream) {
  const bool waits = is_used_at_once(target, size, stream);
  enqueue(stream, "copies",
          {[=, from = on_device(source, size)] { std::memmove(target, from.get(), size); },
           [=] { count("bytes_to_host", size); }});
  if (waits) finish(stream);
}

}  // namespace

EXPORT Status cuMemcpyHtoDAsync_v2(Address target, const void* source, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] { upload(target, source, size, stream); });
}

EXPORT Status cuMemcpyDtoHAsync_v2(void* target, Address source, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] { download(target, source, size, stream); });
}

EXPORT Status cuMemcpyDtoDAsync_v2(Address target, Address source, size_t size, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    DeviceBytes to = on_device(target, size), from = on_device(source, size);
    // The real driver accepts this, and its result is undefined.
    require(std::max(target, source) - std::min(target, source) >= size, kInvalidValue, "a copy overlaps its source");
    enqueue(stream, "copies", {[=] { std::memcpy(to.get(), from.get(), size); }});
  });
}

// From pageable memory it returns once the bytes are staged, so a non-blocking stream may not see them yet.
EXPORT Status cuMemcpyHtoD_v2(Address target, const void* source, size_t size) {
  return entry(Needs::kNoFault, [&] {
    finish(nullptr);
    upload(target, source, size, nullptr);
    if (is_page_locked(source, size)) finish(nullptr);
  });
}

EXPORT Status cuMemcpyDtoH_v2(void* target, Address source, size_t size) {
  return entry(Needs::kNoFault, [&] {
    download(target, source, size, nullptr);
    finish(nullptr);
  });
}

EXPORT Status cuMemsetD8Async(Address address, unsigned char byte, size_t count, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    DeviceBytes bytes = on_device_of(stream, address, count);
    enqueue(stream, "memsets", {[=] { std::memset(bytes.get(), byte, count); }});
  });
}

EXPORT Status cuMemsetD32Async(Address address, unsigned word, size_t count, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    require(address % 4 == 0 && count <= SIZE_MAX / 4, kInvalidValue, "the words are misaligned or too many");
    DeviceBytes words = on_device_of(stream, address, 4 * count);
    enqueue(stream, "memsets", {[=] { std::fill_n(static_cast<unsigned*>(words.get()), count, word); }});
  });
}
