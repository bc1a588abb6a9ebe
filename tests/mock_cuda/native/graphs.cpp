// CUDA graphs. A captured kernel is counted each time that its graph is launched.
#include <vector>

#include "mock.h"

using namespace mock;

struct mock::Graph {
  unsigned long long id;
  std::vector<std::string> kernels;
};

namespace {

unsigned long long captures = 0;
thread_local const Stream *captured_by_this_thread = nullptr;

}  // namespace

bool mock::captures_work(Stream &stream, const std::string &name) {
  if (stream.capture)
    stream.capture->kernels.push_back(name);
  else
    forbid_while_capturing(name + " on another stream");
  return stream.capture;
}

void mock::forbid_while_capturing(const std::string &name) {
  if (captured_by_this_thread) count("bad_capture", name);
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  Lock lock;
  Stream &stream = stream_of(handle);
  if (stream.is_default || stream.capture) return cudaErrorStreamCaptureUnsupported;
  stream.capture = new Graph{++captures, {}};
  captured_by_this_thread = &stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  Lock lock;
  Stream &stream = stream_of(handle);
  if (captured_by_this_thread != &stream) return cudaErrorStreamCaptureUnmatched;
  *graph = reinterpret_cast<cudaGraph_t>(stream.capture);
  stream.capture = nullptr;
  captured_by_this_thread = nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *) {
  Lock lock;
  Graph *capture = stream_of(handle).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *nodes) {
  *nodes = reinterpret_cast<Graph *>(graph)->kernels.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  Lock lock;
  enqueue(stream_of(handle));
  count("kernel", "cudaGraphLaunch");
  for (auto &name : reinterpret_cast<Graph *>(graph)->kernels) count("replayed", name);
  return cudaSuccess;
}

}  // extern "C"
