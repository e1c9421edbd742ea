// Streams and events. Work runs at once or, with the setting `defer`, as late as the order of streams allows.
// An event holds no time.
#include "streams.h"

struct Event {
  std::shared_ptr<Stream> stream;  // null until it is recorded
  uint64_t position = 0;
  std::shared_ptr<Capture> capture;  // if it was last recorded into a graph
};

namespace {

constexpr unsigned kNonBlocking = 1;
auto& streams = lasting<Handles<Stream>>();
auto& events = lasting<Handles<Event>>();
auto& legacy = *new std::shared_ptr<Stream>(new Stream);

// NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
bool is_default(Stream* stream) { return reinterpret_cast<Address>(stream) <= 2; }

void run_until(Stream& stream, uint64_t position) {
  while (stream.finished < position) {
    Work work = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.finished;
    work();
  }
}

void wait_for(Stream& waiting, std::shared_ptr<Stream> other, uint64_t position) {
  if (other->finished < position) waiting.pending.push_back([=] { run_until(*other, position); });
}

// The legacy default stream and every blocking stream wait for each other.
void order_with_legacy(Stream& stream) {
  if (&stream != legacy.get()) {
    if (stream.blocking) wait_for(stream, legacy, legacy->end());
    return;
  }
  streams.for_each([&](Stream& other) {
    if (other.blocking) wait_for(stream, other.shared_from_this(), other.end());
  });
}

}  // namespace

Stream& stream_of(Stream* handle) { return is_default(handle) ? *legacy : streams.at(handle); }

Stream& usable_stream(Stream* handle) {
  if (is_default(handle)) {
    streams.for_each([](Stream& other) {
      if (other.blocking && other.capture) {
        other.capture->refuse(kCaptureImplicit, "the default stream would wait for a stream that is being captured");
      }
    });
  }
  Stream& stream = stream_of(handle);
  require(!stream.capture || stream.capture->valid, kCaptureInvalidated, "an earlier error has ended the capture");
  return stream;
}

void for_each_capture(const std::function<void(Capture&)>& visit) {
  streams.for_each([&](Stream& stream) {
    if (stream.capture) visit(*stream.capture);
  });
}

bool is_capturing(Stream* stream) { return bool(stream_of(stream).capture); }

void enqueue(Stream* handle, const char* counter, Work work) {
  Stream& stream = usable_stream(handle);
  if (stream.capture) return stream.capture->steps.push_back(std::move(work));
  count(counter);
  if (!settings().defer) return work();
  order_with_legacy(stream);
  stream.pending.push_back(std::move(work));
}

void finish(Stream* handle) {
  Stream& stream = usable_stream(handle);
  if (stream.capture) stream.capture->refuse(kCaptureUnsupported, "the stream is being captured");
  order_with_legacy(stream);
  run_until(stream, stream.end());
}

void finish_all() {
  streams.for_each([](Stream& stream) { run_until(stream, stream.end()); });
  run_until(*legacy, legacy->end());
}

EXPORT Status cuCtxSynchronize() {
  return entry(Needs::kNoFault, [] {
    for_each_capture([](Capture& capture) { capture.refuse(kCaptureUnsupported, "a stream is being captured"); });
    finish_all();
  });
}

EXPORT Status cuStreamCreate(Stream** stream, unsigned flags) {
  return entry(Needs::kNoFault, [&] {
    require(stream && flags <= kNonBlocking, kInvalidValue, "a stream needs a result pointer, and flags of 0 or 1");
    *stream = streams.add(Stream(flags != kNonBlocking));
  });
}

EXPORT Status cuStreamDestroy_v2(Stream* stream) {
  return entry(Needs::kInit, [&] {
    require_no_fault();
    run_until(*stream, streams.at(stream).end());
    streams.remove(stream);
  });
}

EXPORT Status cuStreamSynchronize(Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    finish(stream);
    count("synchronizations");
  });
}

EXPORT Status cuStreamWaitEvent(Stream* handle, Event* event, unsigned) {
  return entry(Needs::kNoFault, [&] {
    Stream& stream = usable_stream(handle);
    if (events.at(event).capture) {
      require(event->capture == stream.capture, kNotSupported, "the mock driver captures one stream at a time");
    } else if (event->stream) {
      if (stream.capture) stream.capture->refuse(kCaptureIsolation, "the event was recorded outside the capture");
      wait_for(stream, event->stream, event->position);
    }
  });
}

EXPORT Status cuEventCreate(Event** event, unsigned) {
  return entry(Needs::kNoFault, [&] { result(event) = events.add({}); });
}

EXPORT Status cuEventDestroy_v2(Event* event) {
  return entry(Needs::kInit, [&] {
    require_no_fault();
    events.remove(event);
  });
}

EXPORT Status cuEventRecord(Event* event, Stream* handle) {
  return entry(Needs::kNoFault, [&] {
    Stream& stream = usable_stream(handle);
    order_with_legacy(stream);
    events.at(event) = {stream.shared_from_this(), stream.end(), stream.capture};
  });
}

EXPORT Status cuEventSynchronize(Event* event) {
  return entry(Needs::kNoFault, [&] {
    if (events.at(event).capture) event->capture->refuse(kCapturedEvent, "the event was recorded into a graph");
    if (event->stream) run_until(*event->stream, event->position);
    count("synchronizations");
  });
}

EXPORT Status cuEventElapsedTime_v2(float*, Event*, Event*) {
  return entry(Needs::kNothing, [] { throw Error{kNotSupported, "the tcsched mock driver gives no times"}; });
}
