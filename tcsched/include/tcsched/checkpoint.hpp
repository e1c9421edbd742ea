// The file of a model whose weights are apart.
#pragma once

#include <cctype>
#include <optional>

#include "file.hpp"
#include "memory.hpp"

namespace tcsched::detail {

// A safetensors file: a length, a JSON header of that length, and the tensors' bytes.
class Checkpoint {
 public:
  explicit Checkpoint(const std::string& path) : file_(path, path) {
    const std::string_view header = file_.part(8, file_.record_at<uint64_t>(0));
    entries_ = ffi::json::Parse(std::string(header)).cast<Object>();
    first_byte_ = 8 + header.size();
  }

  // One of the manifest's `weights`, on the GPU.
  Tensor upload(const ffi::Any& weight, DLDevice device) const {
    const auto bytes = find(weight);
    if (!bytes) throw Error(file_.name + " lacks the tensor " + name_of(weight) + ".");
    const Tensor tensor = empty(field<ffi::Shape>(weight, "shape"), field<DLDataType>(weight, "dtype"), device);
    if (bytes->size() != ffi::GetDataSize(tensor)) throw file_.damaged(name_of(weight) + " has the wrong length");
    check(cudaMemcpy(tensor.data_ptr(), bytes->data(), bytes->size(), cudaMemcpyHostToDevice), "copying a weight");
    return tensor;
  }

  // One of the manifest's `fixed_weights` is compiled in, so the file may leave it out but may not change it.
  void require_unchanged(const ffi::Any& weight) const {
    if (const auto bytes = find(weight); bytes && crc32(*bytes) != field<int64_t>(weight, "crc32"))
      throw Error(file_.name + " changes " + name_of(weight) + ", which is compiled into the library.");
  }

 private:
  static std::string name_of(const ffi::Any& weight) {
    return in_quotes(field<List>(weight, "names")[0].cast<std::string>());
  }

  static std::string code_of(const std::string& dtype) {
    if (dtype == "bool" || dtype == "bfloat16") return dtype == "bool" ? "BOOL" : "BF16";
    return char(std::toupper(dtype[0])) + dtype.substr(dtype.find_first_of("123456789"));
  }

  std::optional<std::string_view> find(const ffi::Any& weight) const {
    const std::string wanted = type_text(code_of(field<std::string>(weight, "dtype")), field<List>(weight, "shape"));
    std::optional<std::string_view> found;
    for (const std::string name : field<ffi::Array<ffi::String>>(weight, "names")) {
      const auto entry = entries_.Get(name);
      if (!entry) continue;
      const std::string type = type_text(field<std::string>(*entry, "dtype"), field<List>(*entry, "shape"));
      if (type != wanted)
        throw Error(in_quotes(name) + " in " + file_.name + " is " + type + ", and must be " + wanted + ".");
      const auto offsets = field<ffi::Array<int64_t>>(*entry, "data_offsets");
      if (offsets[0] < 0) throw file_.damaged(in_quotes(name) + " starts before the data");
      const std::string_view bytes = file_.part(first_byte_ + offsets[0], uint64_t(offsets[1]) - offsets[0]);
      if (!field<bool>(weight, "tied")) return bytes;
      if (found && *found != bytes)
        throw Error(in_quotes(name) + " in " + file_.name + " differs from a tensor tied to it.");
      found = bytes;
    }
    return found;
  }

  MappedFile file_;
  Object entries_;
  uint64_t first_byte_;
};

}  // namespace tcsched::detail
