// Memory and copies. A GPU's memory is only address space, so what is read back is made up.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "mock.h"

using namespace mock;

namespace {

struct Block {
  size_t bytes;
  int gpu;  // HOST for pinned memory
};

struct Memory {
  std::map<const char *, Block> blocks;
  size_t used[MAX_GPUS] = {};
};

const Block *block_of(const void *address) {
  auto &blocks = forever<Memory>().blocks;
  auto after = blocks.upper_bound(static_cast<const char *>(address));
  if (after == blocks.begin()) return nullptr;
  auto &[begin, block] = *std::prev(after);
  return address < begin + block.bytes ? &block : nullptr;
}

cudaError_t allocate(void **address, size_t bytes, int gpu) {
  int protection = gpu == HOST ? PROT_READ | PROT_WRITE : PROT_NONE;
  *address = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  forever<Memory>().blocks[static_cast<char *>(*address)] = {bytes, gpu};
  return cudaSuccess;
}

// A bool reads as false, and a float as 1.
void make_up(void *values, size_t bytes) {
  if (bytes % sizeof(float))
    memset(values, 0, bytes);
  else
    std::fill_n(static_cast<float *>(values), bytes / sizeof(float), 1.0f);
}

}  // namespace

int mock::gpu_of(const void *address) {
  const Block *block = block_of(address);
  return block ? block->gpu : HOST;
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  Lock lock;
  *total = card().bytes;
  *free = *total - forever<Memory>().used[use_current_gpu()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  Lock lock;
  size_t &used = forever<Memory>().used[use_current_gpu()];
  if (used + bytes > card().bytes) return cudaErrorMemoryAllocation;
  used += bytes;
  return allocate(address, bytes, current_gpu());
}

// It waits for the GPU, as the real one does. The addresses are never used again.
cudaError_t cudaFree(void *address) {
  Lock lock;
  use_current_gpu();
  if (const Block *block = block_of(address)) {
    count("sync", "cudaFree");
    wait_for_gpu(block->gpu);
    forever<Memory>().used[block->gpu] -= block->bytes;
    forever<Memory>().blocks.erase(static_cast<char *>(address));
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned) {
  Lock lock;
  use_current_gpu();
  return allocate(address, bytes, HOST);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
  Lock lock;
  *attributes = {};
  attributes->device = gpu_of(address);
  attributes->devicePointer = const_cast<void *>(address);
  if (const Block *block = block_of(address))
    attributes->type = block->gpu == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  Lock lock;
  Stream &stream = stream_of(handle);
  // Each replay would use the host's memory again, long after it was freed.
  if (gpu_of(from) == HOST || gpu_of(to) == HOST) forbid_while_capturing("a copy with the host");
  if (captures_work(stream, "a copy")) return cudaSuccess;
  enqueue(stream);
  std::string route = std::to_string(gpu_of(from)) + " " + std::to_string(gpu_of(to));
  count("copy", route);
  count("bytes", route, bytes);
  // The real call is done with pageable memory when it returns.
  if (block_of(from)) access(stream, from, bytes, false, "a copy");
  if (block_of(to)) access(stream, to, bytes, true, "a copy");
  if (gpu_of(to) == HOST) make_up(to, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void *to, int, size_t bytes, cudaStream_t handle) {
  Lock lock;
  Stream &stream = stream_of(handle);
  if (captures_work(stream, __func__)) return cudaSuccess;
  enqueue(stream);
  count("kernel", __func__);
  access(stream, to, bytes, true, "a memset");
  return cudaSuccess;
}

}  // extern "C"
