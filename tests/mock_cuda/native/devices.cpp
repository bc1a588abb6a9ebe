// The GPUs: their properties, each thread's current one, and their contexts.
#include <cstdlib>
#include <cstring>

#include "mock.h"

using namespace mock;

namespace {

// nvidia-smi's total, less an allowance for the driver, the context and the loaded kernels.
constexpr size_t usable(size_t mebibytes) { return (mebibytes - 1100) << 20; }

constexpr Card CARDS[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 232448, 233472, usable(81559)},
    {"rtx6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 12, 0, 188, 1536, 101376, 102400,
     usable(97887)},
};
constexpr int CUDA_13 = 13000;

thread_local int current = 0;
bool has_context[MAX_GPUS];

int gpu_count() { return atoi(getenv("MOCK_CUDA_GPUS")); }

// The runtime and the driver number their attributes alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_per_multiprocessor;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads_per_multiprocessor;
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    default: return 0;
  }
}

}  // namespace

const Card &mock::card() {
  for (const Card &card : CARDS)
    if (!strcmp(card.key, getenv("MOCK_CUDA_CARD"))) return card;
  abort();
}

int mock::current_gpu() { return current; }

int mock::use_current_gpu() {
  has_context[current] = true;
  return current;
}

extern "C" {

int mock_has_context(int gpu) { return has_context[gpu]; }

cudaError_t cudaGetDeviceCount(int *count) {
  *count = gpu_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *gpu) {
  *gpu = current;
  return cudaSuccess;
}

// Since CUDA 12, this alone opens a context.
cudaError_t cudaSetDevice(int gpu) {
  if (gpu >= gpu_count()) return cudaErrorInvalidDevice;
  Lock lock;
  current = gpu;
  use_current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int gpu) {
  cudaDeviceProp &p = *properties = {};
  strcpy(p.name, card().name);
  p.uuid.bytes[0] = gpu + 1;
  p.totalGlobalMem = card().bytes;
  p.major = card().major;
  p.minor = card().minor;
  p.multiProcessorCount = card().multiprocessors;
  p.maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
  p.sharedMemPerBlockOptin = card().shared_per_block;
  p.sharedMemPerMultiprocessor = card().shared_per_multiprocessor;
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.warpSize = attribute(cudaDevAttrWarpSize);
  p.regsPerBlock = p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_13;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
const char *cudaGetErrorString(cudaError_t) { return "an error of the mock CUDA runtime"; }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult, const char **text) {
  *text = cudaGetErrorString(cudaErrorUnknown);
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_13;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *gpu, int index) {
  *gpu = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context[gpu];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = reinterpret_cast<CUcontext>(&has_context[current]);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *gpu) { return cuDeviceGet(gpu, current); }

}  // extern "C"
