// What streams and graphs share.
#pragma once

#include <deque>
#include <thread>

#include "state.h"

enum CaptureMode : int { kGlobalCapture, kThreadLocalCapture, kRelaxedCapture };

struct Capture {
  int mode;
  std::thread::id thread;
  bool valid = true;
  std::vector<Work> steps;

  // A call that is not allowed also invalidates the capture.
  [[noreturn]] void refuse(Status status, const char* text) {
    valid = false;
    throw Error{status, text};
  }
};

struct Stream : std::enable_shared_from_this<Stream> {
  explicit Stream(bool blocking = true) : blocking(blocking) {}

  bool blocking;
  std::shared_ptr<Capture> capture;
  std::deque<Work> pending;
  uint64_t finished = 0;

  uint64_t end() const { return finished + pending.size(); }
};

Stream& stream_of(Stream* handle);
Stream& usable_stream(Stream* handle);  // the same, unless a capture forbids using it
void for_each_capture(const std::function<void(Capture&)>& visit);
