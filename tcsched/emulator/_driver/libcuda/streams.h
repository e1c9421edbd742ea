// Streams, as all that enqueues work sees them.
#pragma once

#include <deque>
#include <thread>

#include "state.h"

struct Work {
  std::function<void()> run;
  std::function<void()> tally = [] {};  // counts it as soon as it is enqueued, so that counts need no wait
};

enum CaptureMode : int { kGlobalCapture, kThreadLocalCapture, kRelaxedCapture };

// A programmatic launch may overlap the kernel just before it, in a stream or in a graph.
struct KernelChain {
  std::shared_ptr<tcemu_stream> launches{tcemu_create_stream(), tcemu_destroy_stream};
  bool ends_in_kernel = false;  // which the host has not waited for
};

struct Capture {
  int mode;
  std::thread::id thread;
  bool valid = true;
  std::vector<Work> steps;
  KernelChain chain;

  // A call that is not allowed also invalidates the capture.
  [[noreturn]] void refuse(Status status, const char* text) {
    valid = false;
    throw Error{status, text};
  }
};

struct Stream : std::enable_shared_from_this<Stream> {
  Stream(Context* context, bool blocking) : context(context), blocking(blocking) {}

  Context* context;
  bool blocking;
  std::shared_ptr<Capture> capture;
  std::deque<std::function<void()>> pending;
  uint64_t finished = 0;
  KernelChain own_chain;

  KernelChain& chain() { return capture ? capture->chain : own_chain; }
  uint64_t end() const { return finished + pending.size(); }
};

// A point in a stream's order.
struct Position {
  std::shared_ptr<Stream> stream;
  uint64_t index;

  bool is_reached() const { return stream->finished >= index; }
  void reach() const;
};

Stream& stream_of(Stream* handle);
Stream& usable_stream(Stream* handle);  // the same, unless a capture forbids using it
Position end_of(Stream& stream);        // of all that later work on it must follow
void wait_for(Stream& waiting, Position position);

void enqueue(Stream* stream, const char* counter, Work work);  // `counter` counts it, unless it is only captured
void finish(Stream* stream);
void finish_all(const Context& context);

void for_each_stream(const std::function<void(Stream&)>& visit);
void forbid_during_capture();  // for the calls that CUDA names "potentially unsafe"
