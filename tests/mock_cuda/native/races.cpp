// Finding races: two streams use the same bytes, one of them writes, and nothing orders them.
// Accesses outlive a tensor, so memory that the allocator reuses too early is a race as well.
// A copy's bytes are known here. A kernel's are not, so races.py reports them after its launch.
#include <tuple>

#include "mock.h"

using namespace mock;

namespace {

struct Access {
  long work;
  std::string name;
};
// For each stream, the latest access to each range that may not have finished.
using Range = std::tuple<const char *, const char *, bool>;
struct Unfinished : std::map<const Stream *, std::map<Range, Access>> {};

bool is_watching = false;
thread_local const Stream *last_kernel[MAX_GPUS];

std::string describe(const std::string &name, bool writes, const Stream &stream) {
  std::string place = stream.is_default ? "the default stream" : "a side stream";
  place = stream.gpu == HOST ? "the host" : place + " of GPU " + std::to_string(stream.gpu);
  return name + (writes ? " writes on " : " reads on ") + place;
}

}  // namespace

void mock::note_kernel(const Stream &stream) { last_kernel[stream.gpu] = &stream; }

void mock::access(const Stream &stream, const void *address, size_t bytes, bool writes,
                  const char *name) {
  if (!is_watching) return;
  const char *begin = static_cast<const char *>(address), *end = begin + bytes;
  for (auto &[other, accesses] : forever<Unfinished>()) {
    if (other == &stream) continue;
    long awaited = stream.clock.count(other) ? stream.clock.at(other) : 0;
    for (auto next = accesses.begin(); next != accesses.end();) {
      auto &[low, high, wrote] = next->first;
      const Access &earlier = next->second;
      if (host_has_waited_for(other, earlier.work)) {
        next = accesses.erase(next);
        continue;
      }
      if (earlier.work > awaited && low < end && begin < high && (wrote || writes))
        count("race", describe(earlier.name, wrote, *other) + ", and then " +
                          describe(name, writes, stream));
      ++next;
    }
  }
  if (stream.gpu != HOST)
    forever<Unfinished>()[&stream][{begin, end, writes}] = {stream.clock.at(&stream), name};
}

extern "C" {

void mock_watch_for_races(int watch) {
  Lock lock;
  is_watching = watch;
  forever<Unfinished>().clear();
}

void mock_forget_kernels() {
  for (const Stream *&stream : last_kernel) stream = nullptr;
}

// Whether this thread has launched a kernel on a GPU since `mock_forget_kernels`.
int mock_has_launched() {
  for (const Stream *stream : last_kernel)
    if (stream) return true;
  return false;
}

// This thread's latest kernel on the GPU that holds these bytes uses them.
void mock_kernel_access(const void *begin, size_t bytes, int writes, const char *name) {
  Lock lock;
  if (int gpu = gpu_of(begin); gpu != HOST && last_kernel[gpu])
    access(*last_kernel[gpu], begin, bytes, writes, name);
}

void mock_host_access(const void *begin, size_t bytes, int writes, const char *name) {
  Lock lock;
  access(Stream{HOST, false, {}}, begin, bytes, writes, name);
}

}  // extern "C"
