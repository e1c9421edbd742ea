// A library's manifest and checksum, as `_runtime/model` writes them.
#pragma once

#include <elf.h>

#include <algorithm>
#include <cstdio>

#include "file.hpp"

namespace tcsched::detail {

// What the library says about itself, once its checksum has been verified. None of its code runs.
inline Object read_manifest(const MappedFile& file) {
  const std::string_view bytes = file.bytes, marker = "tcsched-model-manifest {\"format\"";
  if (bytes.substr(0, SELFMAG) != ELFMAG) throw Error(file.name + " is not a shared library from `tcsched compile`.");
  const auto header = file.record_at<Elf64_Ehdr>(0);
  file.part(header.e_shoff, header.e_shnum * header.e_shentsize);  // the last thing in a library
  size_t start = bytes.rfind(marker), end = bytes.find('\n', start);
  if (end == bytes.npos) throw file.damaged("it has no manifest");
  start = bytes.find('{', start);
  const auto manifest = ffi::json::Parse(std::string(bytes.substr(start, end - start))).cast<Object>();
  if (field<int>(manifest, "format") != 3) throw Error(file.name + " is from another release. Compile it again.");

  // It covers what the loader maps, but for its own digits, which end the manifest, and what `strip` changes.
  const std::string_view stored = file.part(end - std::strlen("01234567\"}"), 8);
  if (stored == "--------") return manifest;  // as `tvm.compile` leaves it
  uint32_t crc = crc32(file.part(0, offsetof(Elf64_Ehdr, e_shoff)));
  for (int index = 0; index < header.e_phnum; ++index) {
    const auto segment = file.record_at<Elf64_Phdr>(header.e_phoff + index * header.e_phentsize);
    if (segment.p_type != PT_LOAD) continue;
    std::string_view covered = file.part(segment.p_offset, segment.p_filesz);
    if (segment.p_offset == 0) covered.remove_prefix(std::min(sizeof header, covered.size()));
    if (const size_t before = stored.data() - covered.data(); before < covered.size()) {
      crc = crc32(covered.substr(0, before), crc);
      covered.remove_prefix(std::min(before + stored.size(), covered.size()));
    }
    crc = crc32(covered, crc);
  }
  char digits[9];
  std::snprintf(digits, sizeof digits, "%08x", crc);
  if (stored != digits) throw file.damaged("its checksum does not match");
  return manifest;
}

// A process that loads one path twice shares the library's variables, and crashes if that file is overwritten.
struct TemporaryCopy {
  explicit TemporaryCopy(const std::string& original) {
    const int file = mkstemps(path.data(), std::strlen(".so"));
    if (file < 0)
      throw Error("cannot write " + in_quotes(path) + ": " + std::strerror(errno) + ". TMPDIR names another folder.");
    close(file);
    std::error_code error;
    if (std::filesystem::copy_file(original, path, std::filesystem::copy_options::overwrite_existing, error)) return;
    unlink(path.c_str());
    throw std::system_error(error);
  }
  ~TemporaryCopy() { unlink(path.c_str()); }
  std::string path = std::filesystem::temp_directory_path() / "tcsched-XXXXXX.so";
};

}  // namespace tcsched::detail
