// Statuses. The text of one is the reason for its latest occurrence, so a caller's own message says what went wrong.
#include <cstdio>
#include <set>

#include "state.h"

std::mutex& driver_lock = lasting<std::mutex>();

namespace {

auto& latest = lasting<std::map<Status, const char*>>();
auto& fault_text = lasting<std::string>();
auto& texts = lasting<std::set<std::string>>();  // callers may keep the pointers

const char* name_of(Status status) {
  switch (status) {
    case kSuccess: return "CUDA_SUCCESS";
    case kInvalidValue: return "CUDA_ERROR_INVALID_VALUE";
    case kOutOfMemory: return "CUDA_ERROR_OUT_OF_MEMORY";
    case kNotInitialized: return "CUDA_ERROR_NOT_INITIALIZED";
    case kInsufficientDriver: return "cudaErrorInsufficientDriver";
    case kDeviceUnavailable: return "CUDA_ERROR_DEVICE_UNAVAILABLE";
    case kNoDevice: return "CUDA_ERROR_NO_DEVICE";
    case kInvalidDevice: return "CUDA_ERROR_INVALID_DEVICE";
    case kInvalidImage: return "CUDA_ERROR_INVALID_IMAGE";
    case kInvalidContext: return "CUDA_ERROR_INVALID_CONTEXT";
    case kNoBinaryForGpu: return "CUDA_ERROR_NO_BINARY_FOR_GPU";
    case kInvalidPtx: return "CUDA_ERROR_INVALID_PTX";
    case kUnsupportedPtxVersion: return "CUDA_ERROR_UNSUPPORTED_PTX_VERSION";
    case kOperatingSystem: return "CUDA_ERROR_OPERATING_SYSTEM";
    case kInvalidHandle: return "CUDA_ERROR_INVALID_HANDLE";
    case kIllegalState: return "CUDA_ERROR_ILLEGAL_STATE";
    case kNotFound: return "CUDA_ERROR_NOT_FOUND";
    case kNotReady: return "CUDA_ERROR_NOT_READY";
    case kLaunchFailed: return "CUDA_ERROR_LAUNCH_FAILED";
    case kNotPermitted: return "CUDA_ERROR_NOT_PERMITTED";
    case kNotSupported: return "CUDA_ERROR_NOT_SUPPORTED";
    case kCaptureUnsupported: return "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    case kCaptureInvalidated: return "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    case kCaptureIsolation: return "CUDA_ERROR_STREAM_CAPTURE_ISOLATION";
    case kCaptureImplicit: return "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT";
    case kCapturedEvent: return "CUDA_ERROR_CAPTURED_EVENT";
    case kCaptureWrongThread: return "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD";
    case kInvalidClusterSize: return "CUDA_ERROR_INVALID_CLUSTER_SIZE";
  }
  return nullptr;
}

}  // namespace

Status remember(const Error& error) {
  latest[error.status] = texts.insert(error.text).first->c_str();
  // Many callers show only a status's name, which says too little about a kernel.
  static std::string printed;
  if ((error.status == kLaunchFailed || error.status == kInvalidPtx) && printed != error.text) {
    printed = error.text;
    std::fprintf(stderr, "tcsched mock driver: %s\n", printed.c_str());
  }
  return error.status;
}

void require_no_fault() { require(fault_text.empty(), kLaunchFailed, fault_text.c_str()); }

void fault(const std::string& text) {
  fault_text = text;
  throw Error{kLaunchFailed, text};
}

EXPORT Status cuGetErrorName(Status status, const char** name) {
  return entry(Needs::kNothing, [&] { require((result(name) = name_of(status)), kInvalidValue, "unknown status"); });
}

EXPORT Status cuGetErrorString(Status status, const char** text) {
  return entry(Needs::kNothing, [&] {
    result(text) = latest.count(status) ? latest[status] : name_of(status);
    require(*text, kInvalidValue, "unknown status");
  });
}
