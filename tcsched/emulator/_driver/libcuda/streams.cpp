// Streams, graphs and events. Work runs at once unless its stream is being captured, and an event holds no time.
#include "state.h"

struct Graph {
  std::vector<Work> steps;
};
struct Stream {
  Graph* capture = nullptr;
};
struct Event {};

namespace {

constexpr int kRelaxedCapture = 2;
auto& streams = lasting<Handles<Stream>>();
auto& graphs = lasting<Handles<Graph>>();
auto& runnables = lasting<Handles<Graph>>();
auto& events = lasting<Handles<Event>>();
thread_local Stream* strict_capture = nullptr;

// NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
bool is_default(Stream* stream) { return reinterpret_cast<Address>(stream) <= 2; }

Graph* capture_of(Stream* stream) { return is_default(stream) ? nullptr : streams.at(stream).capture; }

}  // namespace

bool is_capturing(Stream* stream) { return capture_of(stream); }

void enqueue(Stream* stream, Work work) {
  if (Graph* graph = capture_of(stream)) {
    graph->steps.push_back(std::move(work));
  } else {
    work();
  }
}

void forbid_during_capture() {
  require(!strict_capture, kCaptureUnsupported, "this call is not allowed while the thread captures a graph");
}

EXPORT Status cuStreamCreate(Stream** stream, unsigned flags) {
  return entry(Needs::kNoFault, [&] {
    require(stream && flags <= 1, kInvalidValue, "a stream needs a result pointer, and flags of 0 or 1");
    *stream = streams.add({});
  });
}

EXPORT Status cuStreamDestroy_v2(Stream* stream) {
  return entry(Needs::kInit, [&] { streams.remove(stream); });
}

EXPORT Status cuStreamSynchronize(Stream* stream) {
  return entry(Needs::kNoFault,
               [&] { require(!capture_of(stream), kCaptureUnsupported, "the stream is being captured"); });
}

EXPORT Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return entry(Needs::kNoFault, [&] {
    events.at(event);
    capture_of(stream);
  });
}

EXPORT Status cuStreamBeginCapture_v2(Stream* stream, int mode) {
  return entry(Needs::kNoFault, [&] {
    require(!is_default(stream), kCaptureUnsupported, "the default stream cannot be captured");
    require(0 <= mode && mode <= kRelaxedCapture, kInvalidValue, "unknown capture mode");
    require(!capture_of(stream), kIllegalState, "the stream is already being captured");
    stream->capture = graphs.add({});
    if (mode != kRelaxedCapture) strict_capture = stream;
  });
}

EXPORT Status cuStreamEndCapture(Stream* stream, Graph** graph) {
  return entry(Needs::kNoFault, [&] {
    require(capture_of(stream), kIllegalState, "the stream is not being captured");
    result(graph) = stream->capture;
    stream->capture = nullptr;
    if (strict_capture == stream) strict_capture = nullptr;
  });
}

EXPORT Status cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long) {
  return entry(Needs::kNoFault, [&] { result(runnable) = runnables.add(graphs.at(graph)); });
}

EXPORT Status cuGraphLaunch(Graph* runnable, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    for (const Work& step : runnables.at(runnable).steps) enqueue(stream, step);
  });
}

EXPORT Status cuGraphDestroy(Graph* graph) {
  return entry(Needs::kInit, [&] { graphs.remove(graph); });
}

EXPORT Status cuGraphExecDestroy(Graph* runnable) {
  return entry(Needs::kInit, [&] { runnables.remove(runnable); });
}

EXPORT Status cuEventCreate(Event** event, unsigned) {
  return entry(Needs::kNoFault, [&] { result(event) = events.add({}); });
}

EXPORT Status cuEventDestroy_v2(Event* event) {
  return entry(Needs::kInit, [&] { events.remove(event); });
}

EXPORT Status cuEventRecord(Event* event, Stream* stream) { return cuStreamWaitEvent(stream, event, 0); }

EXPORT Status cuEventSynchronize(Event* event) {
  return entry(Needs::kNoFault, [&] { events.at(event); });
}

EXPORT Status cuEventElapsedTime_v2(float*, Event*, Event*) {
  return entry(Needs::kNothing, [] { throw Error{kNotSupported, "the tcsched mock driver gives no times"}; });
}
