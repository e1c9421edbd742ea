// Streams. Work runs as late as their order allows or, without the setting `defer`, at once.
#include "streams.h"

namespace {

constexpr unsigned kNonBlocking = 1;
constexpr Address kLegacyHandle = 1, kPerThreadHandle = 2;  // NULL is the legacy default stream too
auto& created = lasting<Handles<Stream>>();
auto& defaults = lasting<std::map<std::pair<const Context*, std::thread::id>, std::shared_ptr<Stream>>>();
auto& all = lasting<std::vector<std::shared_ptr<Stream>>>();  // also the destroyed ones that still have work

// The legacy default stream is that of no thread.
Stream& default_stream(Context* context, std::thread::id thread = {}) {
  auto& stream = defaults[{context, thread}];
  if (!stream) all.push_back(stream = std::make_shared<Stream>(context, true));
  return *stream;
}

// A context's legacy default stream and its blocking streams wait for each other.
void for_each_implied(Stream& stream, const std::function<void(Stream&)>& visit) {
  Stream& legacy = default_stream(stream.context);
  if (&stream != &legacy) {
    if (stream.blocking) visit(legacy);
    return;
  }
  for_each_stream([&](Stream& other) {
    if (other.context == stream.context && other.blocking && &other != &legacy) visit(other);
  });
}

}  // namespace

void Position::reach() const {
  while (!is_reached()) {
    std::function<void()> run = std::move(stream->pending.front());
    stream->pending.pop_front();
    ++stream->finished;
    run();
  }
  if (index == stream->end()) stream->own_chain.ends_in_kernel = false;
}

// The newest first, so that work which nothing orders does not happen to run in the order of its calls.
void for_each_stream(const std::function<void(Stream&)>& visit) {
  for (size_t index = all.size(); index-- > 0;) visit(*all[index]);
}

Stream& stream_of(Stream* handle) {
  const auto number = reinterpret_cast<Address>(handle);
  if (number <= kLegacyHandle) return default_stream(&current_context());
  if (number == kPerThreadHandle) return default_stream(&current_context(), std::this_thread::get_id());
  return created.at(handle);
}

Stream& usable_stream(Stream* handle) {
  Stream& stream = stream_of(handle);
  for_each_implied(stream, [](Stream& other) {
    if (other.capture) other.capture->refuse(kCaptureImplicit, "the default stream would wait for a captured one");
  });
  require(!stream.capture || stream.capture->valid, kCaptureInvalidated, "an earlier error has ended the capture");
  return stream;
}

void wait_for(Stream& waiting, Position position) {
  if (!position.is_reached()) waiting.pending.push_back([=] { position.reach(); });
}

Position end_of(Stream& stream) {
  for_each_implied(stream, [&](Stream& other) { wait_for(stream, {other.shared_from_this(), other.end()}); });
  return {stream.shared_from_this(), stream.end()};
}

void enqueue(Stream* handle, const char* counter, Work work) {
  Stream& stream = usable_stream(handle);
  stream.chain().ends_in_kernel = false;
  if (stream.capture) return stream.capture->steps.push_back(std::move(work));
  count(counter);
  work.tally();
  if (!settings().defer) return work.run();
  end_of(stream).stream->pending.push_back(std::move(work.run));
}

void finish(Stream* handle) {
  Stream& stream = usable_stream(handle);
  if (stream.capture) stream.capture->refuse(kCaptureUnsupported, "the stream is being captured");
  end_of(stream).reach();
}

void finish_all(const Context& context) {
  for_each_stream([&](Stream& stream) {
    if (stream.context == &context) Position{stream.shared_from_this(), stream.end()}.reach();
  });
}

EXPORT Status cuCtxSynchronize() {
  return entry(Needs::kNoFault, [] {
    for_each_stream([](Stream& stream) {
      if (stream.capture && stream.context == &current_context()) {
        stream.capture->refuse(kCaptureUnsupported, "a stream is being captured");
      }
    });
    finish_all(current_context());
  });
}

EXPORT Status cuStreamCreate(Stream** stream, unsigned flags) {
  return entry(Needs::kNoFault, [&] {
    require(stream && flags <= kNonBlocking, kInvalidValue, "a stream needs a result pointer, and flags of 0 or 1");
    *stream = created.add(Stream(&current_context(), flags != kNonBlocking));
    all.push_back((*stream)->shared_from_this());
  });
}

// It does not wait for the stream's work.
EXPORT Status cuStreamDestroy_v2(Stream* stream) {
  return entry(Needs::kInit, [&] {
    require_no_fault();
    created.at(stream).capture = nullptr;
    created.remove(stream);
    auto is_over = [](const auto& each) { return each.use_count() == 1 && each->pending.empty(); };
    all.erase(std::remove_if(all.begin(), all.end(), is_over), all.end());
  });
}

EXPORT Status cuStreamSynchronize(Stream* stream) {
  return entry(Needs::kNoFault, [&] {
    forbid_during_capture();
    finish(stream);
    count("synchronizations");
  });
}
