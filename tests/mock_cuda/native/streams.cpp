// Streams and events, as vector clocks. The GPUs are as slow as can be: no work has finished
// until the host has waited for it, or for work that had to follow it.
#include <algorithm>
#include <vector>

#include "mock.h"

using namespace mock;

namespace {

struct Streams {
  Stream defaults[MAX_GPUS];
  std::vector<Stream *> others;
  Clock host;

  Streams() {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) defaults[gpu] = {gpu, true, {}};
  }
};

Clock &clock_of(cudaEvent_t event) { return *reinterpret_cast<Clock *>(event); }

void join(Clock &into, const Clock &from) {
  for (auto &[stream, work] : from) into[stream] = std::max(into[stream], work);
}

cudaError_t synchronize(const char *kind, const Clock &clock) {
  forbid_while_capturing("a sync");
  count("sync", kind);
  join(forever<Streams>().host, clock);
  return cudaSuccess;
}

cudaError_t query(const Clock &clock) {
  for (auto &[stream, work] : clock)
    if (!host_has_waited_for(stream, work)) return cudaErrorNotReady;
  return cudaSuccess;
}

}  // namespace

Stream &mock::stream_of(void *handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return *static_cast<Stream *>(handle);
  return forever<Streams>().defaults[use_current_gpu()];
}

void mock::enqueue(Stream &stream) { stream.clock[&stream]++; }

bool mock::host_has_waited_for(const Stream *stream, long work) {
  return forever<Streams>().host[stream] >= work;
}

void mock::wait_for_gpu(int gpu) {
  forbid_while_capturing("a sync");
  Streams &streams = forever<Streams>();
  join(streams.host, streams.defaults[gpu].clock);
  for (Stream *stream : streams.others)
    if (stream->gpu == gpu) join(streams.host, stream->clock);
}

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  count("sync", "device");
  wait_for_gpu(use_current_gpu());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// torch's side streams are all non-blocking: they do not wait for the default stream.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned, int) {
  Lock lock;
  Stream *stream = new Stream{use_current_gpu(), false, {}};
  forever<Streams>().others.push_back(stream);
  *handle = reinterpret_cast<cudaStream_t>(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock;
  return synchronize("stream", stream_of(stream).clock);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock;
  return query(stream_of(stream).clock);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock;
  join(stream_of(stream).clock, clock_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  Lock lock;
  use_current_gpu();
  *event = reinterpret_cast<cudaEvent_t>(new Clock);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &clock_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock;
  clock_of(event) = stream_of(stream).clock;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  return synchronize("event", clock_of(event));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  return query(clock_of(event));
}

// Long enough that Inductor's autotuner repeats a kernel only a few times.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 5;
  return cudaSuccess;
}

}  // extern "C"
