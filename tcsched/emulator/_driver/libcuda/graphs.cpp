// Stream capture and graphs. A capture records kernels with their parameters' bytes, and copies with their addresses.
// None of it runs until the graph is launched.
#include "streams.h"

struct Graph {
  std::shared_ptr<const std::vector<Work>> steps;
};

namespace {

auto& graphs = lasting<Handles<Graph>>();
auto& runnables = lasting<Handles<Graph>>();

}  // namespace

void forbid_during_capture() {
  for_each_stream([](Stream& stream) {
    if (!stream.capture) return;
    Capture& capture = *stream.capture;
    bool is_own = capture.thread == std::this_thread::get_id();
    if (capture.mode == kGlobalCapture || (capture.mode == kThreadLocalCapture && is_own)) {
      capture.refuse(kCaptureUnsupported, "this call is not allowed while a graph is being captured");
    }
  });
}

EXPORT Status cuStreamBeginCapture_v2(Stream* handle, int mode) {
  return entry(Needs::kNoFault, [&] {
    Stream& stream = stream_of(handle);
    require(&stream != &stream_of(nullptr), kCaptureUnsupported, "the default stream cannot be captured");
    require(kGlobalCapture <= mode && mode <= kRelaxedCapture, kInvalidValue, "unknown capture mode");
    require(!stream.capture, kIllegalState, "the stream is already being captured");
    stream.capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id()});
  });
}

EXPORT Status cuStreamIsCapturing(Stream* handle, int* status) {
  enum { kNone, kActive, kInvalidated };
  return entry(Needs::kNoFault, [&] {
    const auto& capture = stream_of(handle).capture;
    result(status) = !capture ? kNone : capture->valid ? kActive : kInvalidated;
  });
}

EXPORT Status cuStreamEndCapture(Stream* handle, Graph** graph) {
  return entry(Needs::kNoFault, [&] {
    result(graph) = nullptr;
    std::shared_ptr<Capture> capture = std::move(stream_of(handle).capture);
    require(bool(capture), kIllegalState, "the stream is not being captured");
    require(capture->mode == kRelaxedCapture || capture->thread == std::this_thread::get_id(), kCaptureWrongThread,
            "another thread began the capture");
    require(capture->valid, kCaptureInvalidated, "an earlier error has ended the capture");
    *graph = graphs.add({std::make_shared<const std::vector<Work>>(std::move(capture->steps))});
  });
}

EXPORT Status cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long) {
  return entry(Needs::kNoFault, [&] {
    result(runnable) = runnables.add(graphs.at(graph));
    count("graph_instantiations");
    count("graphs_in_use");
  });
}

EXPORT Status cuGraphLaunch(Graph* runnable, Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    if (const auto& capture = usable_stream(stream).capture) {
      capture->refuse(kCaptureUnsupported, "a graph cannot be launched into a capture");
    }
    auto for_each_step = [steps = runnables.at(runnable).steps](std::function<void()> Work::*part) {
      return [=] {
        for (const Work& step : *steps) (step.*part)();
      };
    };
    enqueue(stream, "graph_launches", {for_each_step(&Work::run), for_each_step(&Work::tally)});
  });
}

EXPORT Status cuGraphDestroy(Graph* graph) {
  return entry(Needs::kInit, [&] { graphs.remove(graph); });
}

// Launches that are in flight still run.
EXPORT Status cuGraphExecDestroy(Graph* runnable) {
  return entry(Needs::kInit, [&] {
    runnables.remove(runnable);
    count("graphs_in_use", -1);
  });
}
