// The driver API's streams, events and graphs. They refuse, and block, where a real driver does.
//
// Kernels alternate with libtorch's CPU operations, which cannot be put off, so work is always done when it is
// submitted. What a stream queues is the time that the work took, and events read that timeline. Replaying a graph
// likewise queues the time of the captured work. Each thread has its own null stream.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "api.h"
#include "launch.h"

namespace emulator {

// One recording of an event.
struct Mark {
  bool captured = false;
  std::optional<double> reached = {};
};

struct Event {
  bool timed;
  std::shared_ptr<Mark> mark = {};
};

struct Graph {
  double seconds = 0;
};

// An instantiated graph, which outlives its source.
struct Executable {
  double seconds;
};

struct Operation {
  double submitted, seconds = 0;
  std::shared_ptr<Mark> mark = {};
  std::function<void()> host_function = {};
};

struct Capture {
  Graph graph;
  std::thread::id thread;
  bool relaxed, invalidated = false;
};

struct Queue {
  // If there are any, the first is a host function that is still running.
  std::deque<Operation> waiting;
  double busy_until = 0;
};

struct Stream {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::optional<Capture> capture;
};

namespace {

// Beyond about this many, a real launch waits for the device.
constexpr size_t MOST_WAITING = 1024;

using Lock = std::unique_lock<std::mutex>;
// Never destroyed, since a host function's thread may outlive main.
std::mutex& mutex = *new std::mutex;
std::condition_variable& advanced = *new std::condition_variable;
thread_local Stream null_stream;
thread_local bool in_host_function;

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void advance(const std::shared_ptr<Queue>& queue) {
  for (; !queue->waiting.empty(); queue->waiting.pop_front()) {
    const Operation& next = queue->waiting.front();
    if (next.host_function) {
      std::thread([queue, call = next.host_function] {
        in_host_function = true;
        call();
        const Lock lock(mutex);
        queue->busy_until = std::max(queue->busy_until, now());
        queue->waiting.pop_front();
        advance(queue);
      }).detach();
      break;
    }
    queue->busy_until = std::max(queue->busy_until, next.submitted) + next.seconds;
    if (next.mark) next.mark->reached = queue->busy_until;
  }
  advanced.notify_all();
}

Result enqueue(Lock& lock, Stream& stream, Operation operation) {
  advanced.wait(lock, [&] { return stream.queue->waiting.size() < MOST_WAITING; });
  stream.queue->waiting.push_back(std::move(operation));
  if (stream.queue->waiting.size() == 1) advance(stream.queue);
  return SUCCESS;
}

// A call that a capture does not allow also ruins it.
Result refuse(Stream& stream) {
  stream.capture->invalidated = true;
  return ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

Result check_caller() { return in_host_function ? ERROR_NOT_PERMITTED : has_context() ? SUCCESS : ERROR_INVALID_CONTEXT; }

template <typename Call>
Result with_stream(Stream* handle, Call call) {
  if (const Result result = check_caller()) return result;
  Lock lock(mutex);
  Stream& stream = handle ? *handle : null_stream;
  return stream.capture && stream.capture->invalidated ? ERROR_STREAM_CAPTURE_INVALIDATED : call(lock, stream);
}

template <typename Handle>
Result destroy(Handle* handle) {
  if (!handle) return ERROR_INVALID_HANDLE;
  delete handle;
  return SUCCESS;
}

}  // namespace

Result submit(Stream* handle, const std::function<Result()>& work) {
  return with_stream(handle, [&](Lock& lock, Stream& stream) {
    lock.unlock();
    const double began = now();
    const Result result = work();
    const double seconds = now() - began;
    lock.lock();
    if (result) return result;
    if (!stream.capture) return enqueue(lock, stream, {began, seconds});
    stream.capture->graph.seconds += seconds;
    return SUCCESS;
  });
}

EXPORT Result cuStreamCreate(Stream** stream, unsigned flags) {
  // Streams that synchronise with the null stream are not modelled.
  constexpr unsigned NON_BLOCKING = 1;
  if (const Result result = check_caller()) return result;
  if (flags != NON_BLOCKING) return ERROR_INVALID_VALUE;
  *stream = new Stream;
  return SUCCESS;
}

EXPORT Result cuStreamDestroy_v2(Stream* stream) { return destroy(stream); }

EXPORT Result cuStreamSynchronize(Stream* handle) {
  return with_stream(handle, [](Lock& lock, Stream& stream) {
    if (stream.capture) return refuse(stream);
    advanced.wait(lock, [&] { return stream.queue->waiting.empty(); });
    return SUCCESS;
  });
}

Result wait_for_device() { return cuStreamSynchronize(nullptr); }

EXPORT Result cuCtxSynchronize() { return wait_for_device(); }

EXPORT Result cuStreamQuery(Stream* handle) {
  return with_stream(handle, [](Lock&, Stream& stream) {
    return stream.capture ? refuse(stream) : stream.queue->waiting.empty() ? SUCCESS : ERROR_NOT_READY;
  });
}

EXPORT Result cuLaunchHostFunc(Stream* handle, void (*function)(void*), void* data) {
  return with_stream(handle, [&](Lock& lock, Stream& stream) {
    // A real driver would put it in the graph, where a hold holds nothing back.
    if (stream.capture) return refuse(stream);
    return enqueue(lock, stream, {now(), 0, nullptr, [=] { function(data); }});
  });
}

EXPORT Result cuEventCreate(Event** event, unsigned flags) {
  constexpr unsigned DISABLE_TIMING = 2;
  if (const Result result = check_caller()) return result;
  *event = new Event{!(flags & DISABLE_TIMING)};
  return SUCCESS;
}

EXPORT Result cuEventDestroy_v2(Event* event) { return destroy(event); }

EXPORT Result cuEventRecord(Event* event, Stream* handle) {
  return with_stream(handle, [&](Lock& lock, Stream& stream) {
    event->mark = std::make_shared<Mark>(Mark{stream.capture.has_value()});
    return stream.capture ? SUCCESS : enqueue(lock, stream, {now(), 0, event->mark});
  });
}

EXPORT Result cuEventQuery(const Event* event) {
  if (const Result result = check_caller()) return result;
  const Lock lock(mutex);
  if (!event->mark || event->mark->reached) return SUCCESS;
  return event->mark->captured ? ERROR_CAPTURED_EVENT : ERROR_NOT_READY;
}

EXPORT Result cuEventSynchronize(const Event* event) {
  const Result result = cuEventQuery(event);
  if (result != ERROR_NOT_READY) return result;
  Lock lock(mutex);
  advanced.wait(lock, [mark = event->mark] { return mark->reached.has_value(); });
  return SUCCESS;
}

EXPORT Result cuEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  for (const Event* event : {start, end}) {
    if (!event->timed || !event->mark) return ERROR_INVALID_HANDLE;
    if (const Result result = cuEventQuery(event)) return result;
  }
  *milliseconds = (*end->mark->reached - *start->mark->reached) * 1e3;
  return SUCCESS;
}

EXPORT Result cuStreamBeginCapture_v2(Stream* handle, int mode) {
  constexpr int RELAXED = 2;
  return with_stream(handle, [&](Lock&, Stream& stream) {
    if (!handle) return ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream.capture) return ERROR_ILLEGAL_STATE;
    stream.capture = Capture{{}, std::this_thread::get_id(), mode == RELAXED};
    return SUCCESS;
  });
}

EXPORT Result cuStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = nullptr;
  if (const Result result = check_caller()) return result;
  const Lock lock(mutex);
  if (!stream || !stream->capture) return ERROR_ILLEGAL_STATE;
  const Capture capture = *stream->capture;
  if (!capture.relaxed && capture.thread != std::this_thread::get_id()) return ERROR_STREAM_CAPTURE_WRONG_THREAD;
  stream->capture.reset();
  if (capture.invalidated) return ERROR_STREAM_CAPTURE_INVALIDATED;
  *graph = new Graph(capture.graph);
  return SUCCESS;
}

EXPORT Result cuGraphInstantiateWithFlags(Executable** executable, const Graph* graph, unsigned long long) {
  if (const Result result = check_caller()) return result;
  if (!graph) return ERROR_INVALID_VALUE;
  *executable = new Executable{graph->seconds};
  return SUCCESS;
}

EXPORT Result cuGraphUpload(const Executable* executable, Stream* handle) {
  return with_stream(handle, [&](Lock&, Stream& stream) {
    return !executable ? ERROR_INVALID_VALUE : stream.capture ? refuse(stream) : SUCCESS;
  });
}

EXPORT Result cuGraphLaunch(const Executable* executable, Stream* handle) {
  return with_stream(handle, [&](Lock& lock, Stream& stream) {
    return !executable ? ERROR_INVALID_VALUE : stream.capture ? refuse(stream) : enqueue(lock, stream, {now(), executable->seconds});
  });
}

EXPORT Result cuGraphDestroy(Graph* graph) { return destroy(graph); }
EXPORT Result cuGraphExecDestroy(Executable* executable) { return destroy(executable); }

}  // namespace emulator
