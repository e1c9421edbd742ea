// Errors and JSON, for the other parts of tcsched.hpp.
#pragma once

#include <cuda_runtime_api.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>

#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace tcsched {

using Tensor = tvm::ffi::Tensor;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace tcsched

namespace tcsched::detail {

namespace ffi = tvm::ffi;
using List = ffi::json::Array;
using Object = ffi::json::Object;

template <class Value>
Value field(const ffi::Any& object, const char* key) {
  return object.cast<Object>().at(key).cast<Value>();
}

inline std::string in_quotes(const std::string& name) { return "'" + name + "'"; }
inline std::string type_text(const std::string& dtype, const List& shape) {
  return dtype + std::string(ffi::json::Stringify(shape));
}

inline void check(cudaError_t status, const std::string& doing) {
  if (status != cudaSuccess) throw Error("CUDA failed while " + doing + ": " + cudaGetErrorString(status));
}

inline ffi::Function function_of(const ffi::Module& module, const std::string& name) {
  const auto function = module->GetFunction(name);
  if (!function.has_value()) throw Error("the library has no function " + in_quotes(name) + ".");
  return function.value();
}

inline ffi::Any call(const ffi::Function& function, const std::vector<ffi::Any>& arguments) {
  const std::vector<ffi::AnyView> views(arguments.begin(), arguments.end());
  ffi::Any result;
  function.CallPacked(views.data(), views.size(), &result);
  return result;
}

// Calls `function`, and throws TVM's errors as our own, after the words of `context`.
template <class Function>
auto reporting(const std::string& context, Function function) {
  try {
    return function();
  } catch (const ffi::Error& error) {
    throw Error(context + error.message());
  } catch (const std::system_error& error) {
    throw Error(context + error.code().message() + ".");
  }
}

}  // namespace tcsched::detail
