// Launches by torch, cuBLAS and Triton. A kernel is checked and counted, and never runs.
#include "mock.h"

using namespace mock;

namespace {

// The names of torch's kernels, by the address of their host function.
struct Names : std::map<const void *, std::string> {};

// A Triton kernel, which works only on the GPU that it was loaded on.
struct Function {
  std::string name;
  int gpu;
};

struct Configuration {
  dim3 grid, block;
  size_t shared;
  void *stream;
};
thread_local Configuration pushed;

cudaError_t launch(const std::string &name, void *handle) {
  Lock lock;
  Stream &stream = stream_of(handle);
  if (stream.gpu != current_gpu()) count("wrong_gpu", "the stream of " + name);
  if (captures_work(stream, name)) return cudaSuccess;
  enqueue(stream);
  count("kernel", name);
  note_kernel(stream);
  return cudaSuccess;
}

}  // namespace

extern "C" {

void mock_launch(const char *name, void *stream) { launch(name, stream); }

// What nvcc turns `kernel<<<...>>>` into.

void **__cudaRegisterFatBinary(void *) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFunction(void **, const char *function, char *, const char *name) {
  Lock lock;
  forever<Names>()[function] = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return 0;
}

int __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return 0;
}

int __cudaLaunchKernel(const void *function, dim3, dim3, void **, size_t, void *stream) {
  Lock lock;
  return launch(forever<Names>()[function], stream);
}

// The runtime.

cudaError_t cudaLaunchKernel(const void *function, dim3, dim3, void **, size_t,
                             cudaStream_t stream) {
  Lock lock;
  return launch(forever<Names>()[function], stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **) {
  return cudaLaunchKernel(function, {}, {}, nullptr, 0, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->binaryVersion = attributes->ptxVersion = card().major * 10 + card().minor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, 0, 0);
}

// cuBLAS. A handle holds only its stream, and arguments after the last one used are left out.

int cublasCreate_v2(void ***handle) {
  *handle = new void *();
  return 0;
}

int cublasSetStream_v2(void **handle, void *stream) {
  *handle = stream;
  return 0;
}

int cublasGemmEx(void **handle) { return launch(__func__, *handle); }
int cublasSgemm_v2(void **handle) { return launch(__func__, *handle); }
int cublasGemmStridedBatchedEx(void **handle) { return launch(__func__, *handle); }
int cublasSgemmStridedBatched(void **handle) { return launch(__func__, *handle); }

int cublasLtMatmul(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                   void *, void *, void *, void *, size_t, void *stream) {
  return launch(__func__, stream);
}

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *, int *found) {
  *found = 1;
  return 0;
}

// The driver, which Triton and Inductor call. A module holds only its GPU.

CUresult cuModuleLoadData(CUmodule *module, const void *) {
  *module = reinterpret_cast<CUmodule>(new int(current_gpu()));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = reinterpret_cast<CUfunction>(new Function{name, *reinterpret_cast<int *>(module)});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

// The launchers ask this of each tensor that they pass to a kernel.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr address) {
  Lock lock;
  *static_cast<CUdeviceptr *>(value) = address;
  if (gpu_of(reinterpret_cast<void *>(address)) != current_gpu())
    count("wrong_gpu", "a tensor of a Triton kernel");
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned shared, CUstream stream, void **, void **) {
  Lock lock;
  const Function &function = *reinterpret_cast<Function *>(handle);
  if (static_cast<int>(shared) > card().shared_per_block) return CUDA_ERROR_INVALID_VALUE;
  if (function.gpu != current_gpu()) count("wrong_gpu", "the code of " + function.name);
  launch(function.name, stream);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **, void **) {
  return cuLaunchKernel(function, 0, 0, 0, 0, 0, 0, config->sharedMemBytes, config->hStream,
                        nullptr, nullptr);
}

}  // extern "C"
