// What the parts of the mock share. Each function that CUDA's callers see takes the one lock.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <string>

namespace mock {

constexpr int MAX_GPUS = 16;
constexpr int HOST = -1;

// torch calls CUDA before this library's constructors run and after its destructors do. So each
// piece of state is made at its first use, and never destroyed.
template <class T>
T &forever() {
  static T *made = new T;
  return *made;
}

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(forever<std::recursive_mutex>()) {}
};

// counters.cpp
void count(const std::string &kind, const std::string &name, long amount = 1);

// devices.cpp
struct Card {
  const char *key, *name;
  int major, minor, multiprocessors, threads_per_multiprocessor;
  int shared_per_block, shared_per_multiprocessor;
  size_t bytes;
};
const Card &card();
int current_gpu();
// Like `current_gpu`, for the calls that make a real runtime open a context there.
int use_current_gpu();

// streams.cpp
struct Stream;
struct Graph;
// A vector clock: for each stream, how many of its pieces of work are known to have finished.
using Clock = std::map<const Stream *, long>;
struct Stream {
  int gpu;
  bool is_default;
  Clock clock;
  Graph *capture = nullptr;
};
Stream &stream_of(void *handle);
// Add one piece of work to a stream.
void enqueue(Stream &stream);
bool host_has_waited_for(const Stream *stream, long work);
void wait_for_gpu(int gpu);

// graphs.cpp
// If the stream is capturing, add this work to its graph and return true.
bool captures_work(Stream &stream, const std::string &name);
// Count a fault if this thread is capturing.
void forbid_while_capturing(const std::string &name);

// memory.cpp
int gpu_of(const void *address);

// races.cpp
// Note that the latest work on `stream` uses these bytes, and count any race with earlier work.
void access(const Stream &stream, const void *begin, size_t bytes, bool writes, const char *name);
void note_kernel(const Stream &stream);

}  // namespace mock
