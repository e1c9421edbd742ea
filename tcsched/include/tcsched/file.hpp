// Reading a file that may be damaged.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <utility>

#include "base.hpp"

namespace tcsched::detail {

// zlib's CRC-32, eight bytes at a time. Table `n` advances a byte past `n` later ones.
inline uint32_t crc32(std::string_view bytes, uint32_t crc = 0) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t value = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) value = (value >> 1) ^ (value & 1 ? 0xedb88320 : 0);
        table[byte] = value;
      }
    }
    return tables;
  }();
  crc = ~crc;
  for (uint64_t word; bytes.size() >= 8; bytes.remove_prefix(8)) {
    std::memcpy(&word, bytes.data(), 8);
    word ^= std::exchange(crc, 0);
    for (int later = 7; later >= 0; --later, word >>= 8) crc ^= tables[later][word & 0xff];
  }
  for (unsigned char byte : bytes) crc = tables[0][(crc ^ byte) & 0xff] ^ (crc >> 8);
  return ~crc;
}

// A file's bytes. Errors call it by `name`.
class MappedFile {
 public:
  MappedFile(const std::string& path, const std::string& name) : name(in_quotes(name)) {
    const size_t size = std::filesystem::file_size(path);
    if (!size) throw damaged("it is empty");
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* start = file < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    const int cause = errno;
    if (file >= 0) close(file);
    if (start == MAP_FAILED) throw std::system_error(cause, std::generic_category());
    bytes = {static_cast<const char*>(start), size};
  }
  MappedFile(const MappedFile&) = delete;
  ~MappedFile() { munmap(const_cast<char*>(bytes.data()), bytes.size()); }

  Error damaged(const std::string& how) const { return Error(name + " is damaged: " + how + "."); }

  std::string_view part(uint64_t start, uint64_t size) const {
    if (start > bytes.size() || size > bytes.size() - start) throw damaged("it is cut short");
    return bytes.substr(start, size);
  }

  template <class Record>
  Record record_at(uint64_t start) const {
    Record record;
    std::memcpy(&record, part(start, sizeof record).data(), sizeof record);
    return record;
  }

  const std::string name;
  std::string_view bytes;
};

}  // namespace tcsched::detail
