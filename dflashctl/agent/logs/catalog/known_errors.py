"""The failures that a log states in known words.

To add a failure, add a row or a signature. A signature is literal text in any letter case, where
`...` stands for any text and `^` and `$` for the ends of a line. The first row that matches wins.
A line that holds a signature is an error wherever it stands, so put a doubtful one under `broad`.
"""

from __future__ import annotations

from .row import Failure

_READ_TRACEBACK = "read its traceback (of a run: dflashctl watch --once --grep Traceback)"

KNOWN_ERRORS = (
    Failure(
        "thread-died",
        "A thread died of a cause that has no id of its own, or only a family's.",
        _READ_TRACEBACK,
        restart="yes",
        generic=True,
    ),
    Failure(
        "exception",
        "Any other traceback that the job did not recover from.",
        _READ_TRACEBACK,
        restart="progress",
        generic=True,
    ),
    Failure(
        "fatal-error",
        "The log ends in an error message of any other kind, with no traceback.",
        "read the end of the log (of a run: dflashctl watch --once)",
        restart="progress",
        generic=True,
    ),
    Failure(
        "fx-trace-race",
        "One thread called compiled code while another was tracing.",
        "call trainer.fx_patch.install() first, and warm up each compiled function before the "
        "threads start",
        ("using FX to symbolically trace a dynamo", "using FX to torch.jit.trace a dynamo"),
        "yes",
    ),
    Failure(
        "cuda-oom",
        "A GPU ran out of memory.",
        "free the GPU if other processes hold it (dflashctl gpus), or lower the batch or the "
        "token budget",
        (
            *("CUDA out of memory", "CUDA error: out of memory", "HIP out of memory"),
            *("Triton Error [CUDA]: out of memory", "CUDA_ERROR_OUT_OF_MEMORY"),
            *("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"),
            *("CUSPARSE_STATUS_ALLOC_FAILED", "CUSOLVER_STATUS_ALLOC_FAILED", "CUFFT_ALLOC_FAILED"),
            *("cuda runtime error (2) : out of memory", "Cuda failure ...'out of memory'"),
            *("CUDA driver error: out of memory", "cudaErrorMemoryAllocation"),
            *("RESOURCE_EXHAUSTED: Out of memory", "OOM when allocating tensor"),
            *("torch.OutOfMemoryError", "cuda.OutOfMemoryError", "cuda.memory.OutOfMemoryError"),
            "cudaSuccess (2 vs. 0)",
        ),
        "freed",
        broad=(
            *(
                "Out of memory error on GPU",
                "ResourceExhaustedError",
                "RESOURCE_EXHAUSTED: ...alloc",
            ),
            *("CUDA...out of memory", "GPU...out of memory", "out of memory...GPU"),
            *("Failed to CUDA calloc", "No available memory for the cache blocks"),
            *("Free memory on device ...is less than", "OutOfMemoryError: CUDA"),
        ),
    ),
    Failure(
        "triton-resources",
        "A Triton kernel needs more on-chip memory than this GPU has.",
        "this is on-chip memory and not VRAM: use smaller blocks, or a lower num_stages",
        ("out of resource: ...Required:", "No valid triton configs"),
    ),
    Failure(
        "cudagraph-threads",
        "CUDA graph trees were used outside the main thread.",
        'compile without mode="reduce-overhead", or with mode="max-autotune-no-cudagraphs"',
        ("assert torch._C._is_key_in_tls",),
    ),
    Failure(
        "cudagraph-overwritten",
        "The output of a CUDA graph was used after the graph ran again.",
        "clone the output, or call torch.compiler.cudagraph_mark_step_begin() before each step",
        ("output of CUDAGraphs that has been overwritten",),
    ),
    Failure(
        "nccl-timeout",
        "A collective timed out waiting for another rank.",
        "find the rank that failed or fell behind first; at start-up, try NCCL_P2P_DISABLE=1",
        (
            *("caught collective operation timeout", "watchdog got stuck for"),
            *("Some NCCL operations have failed or timed out", "Timeout at NCCL work"),
            *("Timed out waiting ...ms for recv operation", "Timed out waiting ...ms for send op"),
            *("failed to pass monitoredBarrier", "Timed out after ...waiting for clients"),
            *("Timed out initializing process group", "retrieving ncclUniqueId from ...timeout"),
            "error: timed out waiting for a peer rank",
        ),
        "yes",
        "follows",
        from_peer=True,
        broad=(*("NCCL ...timeout", "NCCL ...timed out", "Barrier timed out"),),
    ),
    Failure(
        "peer-lost",
        "The connection to another rank broke, since that rank or its host had failed.",
        "the cause is in that rank's log: `dflashctl status` on the group names it",
        (
            *("gloo/transport/...closed by peer", "gloo/transport/...Connection reset by peer"),
            *("gloo/transport/...Broken pipe", "remote process exited or there was a network err"),
            *("DistNetworkError: Failed to recv", "DistNetworkError: Connection reset by peer"),
            *("DistNetworkError: Broken pipe", "RendezvousConnectionError: "),
            *("error: lost a peer rank", "Connection closed by remote peer"),
            *("peer process has unexpectedly disconnected", "lost communication with ...daemon"),
        ),
        "yes",
        "follows",
        from_peer=True,
        broad=(
            *(
                "ncclRemoteError",
                "Socket closed by remote peer",
                "another task died",
                "heartbeat timeout",
            ),
        ),
    ),
    Failure(
        "rank-hung",
        "A rank of the bundled trainer ended itself after waiting too long for the others.",
        "the stacks above this line show where it waited; if the pause is normal, raise "
        "`rank_timeout` or `start_timeout`",
        ("error: this rank hung: ",),
        "yes",
    ),
    Failure(
        "port-in-use",
        "Another process listens on the job's port.",
        "stop the old run, which `ss -ltnp` on the host names, or pick another --master-port",
        ("The server socket has failed to listen on", "Address already in use", "EADDRINUSE"),
        "freed",
    ),
    Failure(
        "device-assert",
        "An assertion failed inside a GPU kernel.",
        "an index is out of range: compare token ids with the vocabulary, and labels with the "
        "classes; CUDA_LAUNCH_BLOCKING=1 shows the line",
        (
            *("device-side assert triggered", "CUDA_ERROR_ASSERT"),
            "block: [...thread: [...Assertion ...failed",
        ),
    ),
    Failure(
        "illegal-access",
        "A GPU kernel touched memory that is not its own.",
        "run it with CUDA_LAUNCH_BLOCKING=1 to find the kernel; if that varies, suspect the GPU",
        (
            *("an illegal memory access was encountered", "CUDA_ERROR_ILLEGAL_ADDRESS"),
            *("an illegal instruction was encountered", "CUDA error: misaligned address"),
            *("unspecified launch failure", "cudaErrorIllegalAddress"),
        ),
        "once",
        broad=(*("illegal memory access", "CUDA_ERROR_LAUNCH_FAILED", "CUDA_ERROR_MISALIGNED"),),
    ),
    Failure(
        "gpu-lost",
        "A GPU stopped answering, or its memory is faulty.",
        "check the GPU's power and cooling, and `dmesg` for Xid, then reboot its machine (for a "
        "container: the Proxmox host)",
        (
            *("fallen off the bus", "Unable to determine the device handle for GPU"),
            *("GPU is lost", "GPU requires reset", "uncorrectable ECC error encountered"),
            "uncorrectable NVLink error detected",
        ),
        role="lingers",
    ),
    Failure(
        "driver-mismatch",
        "The NVIDIA libraries do not match the kernel's driver.",
        "install the libraries in the version of /proc/driver/nvidia/version, or a torch built "
        "for that driver; after a driver upgrade, reboot",
        (
            *("Driver/library version mismatch", "NVIDIA driver on your system is too old"),
            *("CUDA driver version is insufficient", "unsupported display driver / cuda driver"),
            *("forward compatibility was attempted on non", "compiled with an unsupported toolch"),
        ),
        role="lingers",
        broad=(*("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "CUDA_ERROR_UNSUPPORTED_PTX"),),
    ),
    Failure(
        "cuda-unavailable",
        "CUDA cannot start, or this torch was not built for the GPU.",
        "if /dev/nvidia-uvm is missing, run `nvidia-modprobe -c 0 -u` outside any container, and "
        "pass it through as `dflashctl doctor` shows; otherwise install a torch wheel for this GPU",
        (
            *("CUDA unknown error", "Torch not compiled with CUDA enabled"),
            *("no kernel image is available", "Found no NVIDIA driver on your system"),
            *("No CUDA GPUs are available", "no CUDA-capable device is detected"),
            *("CUDA driver initialization failed", "Unexpected error from cudaGetDeviceCount"),
            *("is/are busy or unavailable", "CUDA-capable devices are busy or unavailable"),
            *("CUDA error: invalid device ordinal", "only supported with GPUs, no GPUs found"),
            "on a CUDA device but torch.cuda.is_available() is False",
            "couldn't communicate with the NVIDIA driver",
        ),
        role="lingers",
        broad=(
            *("Failed to initialize NVML", "CUDA_ERROR_NO_DEVICE", "invalid device ordinal"),
            *("CUDA is not available", "No supported gpu backend", "No GPU ...found"),
            *("Unable to initialize backend 'cuda", "system not yet initialized"),
            "could not select device driver",
        ),
    ),
    Failure(
        "cuda-fork",
        "A forked process used CUDA after its parent had.",
        'start workers with "spawn", or keep CUDA out of the dataset',
        ("Cannot re-initialize CUDA in forked subprocess", "CUDA error: initialization error"),
    ),
    Failure(
        "missing-extension",
        "A compiled extension is missing, or was built for another torch.",
        "install or rebuild it against this torch: pip install --no-build-isolation "
        "--no-cache-dir --force-reinstall --no-deps PACKAGE",
        (
            *("has been toggled on, but it cannot be used", "undefined symbol: _Z"),
            *("undefined symbol: __nvJitLink", "undefined symbol: nccl", "undefined symbol: cu"),
            *("ImportError: lib...cannot open shared object", "torchvision::nms does not exist"),
            *("No module named 'flash_attn", "No module named 'causal_conv1d"),
            *("No module named 'selective_scan_cuda", "No module named 'fused_layer_norm_cuda"),
            "No module named 'amp_C",
        ),
        broad=(
            *("undefined symbol", "cannot open shared object file", "CUDA Setup failed"),
            *(
                "does not match the version torch was compiled",
                "mismatches the version that was used",
            ),
            *("compiled with different CUDA", "Not compiled with GPU support"),
        ),
    ),
    Failure(
        "missing-compiler",
        "torch.compile, Triton or an extension found no compiler or headers.",
        "on the host: apt-get install -y build-essential python3-dev, in the job's Python "
        "version; an extension also needs ninja and the CUDA toolkit",
        (
            *("Failed to find C compiler", "No working C++ compiler found"),
            *("Python.h: No such file or directory", "'Python.h' file not found"),
            *("Ninja is required to load C++", "CUDA_HOME environment variable is not set"),
            *("CUDA_HOME does not exist", "cannot execute ...cc1plus", "cannot find -lcuda"),
            *("No such file or directory: ...nvcc'", "No such file or directory: 'gcc'"),
        ),
    ),
    Failure(
        "shm-full",
        "/dev/shm is too small for the data loader or NCCL.",
        "enlarge it (mount --options-mode ignore -o remount,nosuid,nodev,size=16G /dev/shm) and "
        "the container's memory, which its files count against; or use fewer workers",
        (
            *("Unexpected bus error encountered in worker", "unable to allocate shared memory"),
            *("workers are out of shared memory", "is killed by signal: Bus error"),
            *("unable to write to file </torch_", "unable to mmap ...from file </torch_"),
            *("Error while creating shared memory segment", "/dev/shm/...No space left on device"),
            "No space left on device: '/dev/shm",
        ),
    ),
    Failure(
        "killed",
        "A process was ended by SIGKILL: exit 137. No restart if the cgroup counted an OOM kill.",
        "if nobody killed it, it ran out of RAM: give the container more (pct set ID --memory "
        "MB), or use fewer workers",
        (
            *("Out of memory: Killed process", "Detected ...oom_kill event", "oom-kill event"),
            *("killed due to the node running low on memory", "killed due to memory pressure"),
            *("srun: error: ...Out Of Memory", "Exceeded job memory limit", "Reason: ...OOMKilled"),
            "exceeded memory limit ...being killed",
        ),
        "yes",
        "follows",
    ),
    Failure(
        "host-oom",
        "An allocation of ordinary RAM was refused.",
        "check the size that was asked for, then give the container more RAM, or load less at once",
        (
            *("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough mem"),
            *("^MemoryError$", "_ArrayMemoryError", "std::bad_alloc", "[Errno 12] Cannot allocate"),
        ),
        broad=(
            *("Cannot allocate memory", "Unable to allocate ...for an array", "ArrowMemoryError"),
            "^MemoryError",
        ),
    ),
    Failure(
        "crashed",
        "Native code crashed or aborted: SIGSEGV, SIGABRT, SIGBUS, SIGILL or SIGFPE.",
        "set PYTHONFAULTHANDLER=1 in `env` to see where; then suspect an extension that was built "
        "for another torch",
        (
            *("^Segmentation fault", "(core dumped)", "Unexpected segmentation fault"),
            *("double free or corruption", "free(): invalid ", "corrupted size vs. prev_size"),
            *("corrupted double-linked list", "stack smashing detected", "munmap_chunk(): invalid"),
            *("^malloc(): ", "free(): double free", "Memory access fault by GPU"),
            "Attempt to free invalid pointer",
        ),
        "once",
        "follows",
        broad=(*("Segmentation fault", "Process abort signal"),),
    ),
    Failure(
        "disk-full",
        "A write failed for lack of space, or a disk has none left.",
        "free some space: `df -h` and `df -i` on the host show the disks and /dev/shm",
        (
            *("No space left on device", "PytorchStreamWriter failed writing file"),
            *("Disk quota exceeded", "Not enough disk space", "enforce fail ...unexpected pos"),
        ),
        "freed",
    ),
    Failure(
        "bad-checkpoint",
        "A checkpoint is cut short or damaged.",
        "move it away, and resume from the one before",
        (
            *("PytorchStreamReader failed", "Error while deserializing header"),
            *("UnpicklingError: invalid load key", "pickle data was truncated"),
            *("EOFError: Ran out of input", "unexpected EOF, expected ...might be corrupted"),
            *("Invalid magic number; corrupt file", "Unable to load weights from pytorch checkp"),
        ),
        broad=(
            *("UnpicklingError", "Checksum does not match", "DataLossError: ...checkpoint"),
            *(
                "Unable to open table file",
                "SafetensorError: ...Header",
                "file signature not found",
            ),
            *("truncated file: eof", "checkpoint ...corrupt", "storage has wrong size"),
        ),
    ),
    Failure(
        "diverged",
        "The loss is NaN or infinite and stays so, or is 0 beside a NaN gradient norm, or every "
        "step overflows.",
        "resume from a checkpoint before it, with a lower learning rate; prefer bf16 to fp16",
        (
            *("Current loss scale already at minimum", "Minimum loss scale reached"),
            *("for gradients from `parameters` is non-finite", "returned nan values in its"),
            *("found NaN in local forward loss", "found NaN in local grad norm"),
            *("Error: ...loss is nan", "Error: ...loss is not finite", "Loss is nan, stopping"),
            *("Invalid loss, terminating training", "FloatingPointError: ...NaN"),
        ),
        broad=(
            *("NaN ...loss", "loss ...NaN", "non-finite ...loss", "gradient ...NaN", "found NaN"),
            *("NaN ...gradient", "Training has diverged", "Model diverged", "had NaN values"),
            *("probability tensor contains either", "NaN detected", "NaN or Inf", "Inf or NaN"),
        ),
    ),
    Failure(
        "model-access",
        "A model cannot be fetched or is not known to this transformers.",
        "check the model's name, HF_TOKEN in `env`, that you accepted its licence, and the "
        "version of transformers",
        (
            *("Cannot access gated repo", "You are trying to access a gated repo"),
            *("Transformers does not recognize this architecture", "errors.GatedRepoError"),
            *("is not a local folder and is not a valid", "Repository Not Found for url"),
            *("is not a valid git identifier", "Invalid credentials in Authorization header"),
            *("We couldn't connect to ...to load", "LocalEntryNotFoundError: "),
            *("does not appear to have a file named", "Please pass the argument `trust_remote"),
        ),
        broad=(
            *("GatedRepoError", "RepositoryNotFoundError", "HFValidationError"),
            *("Can't load ...huggingface.co/models", "Client Error...huggingface.co"),
        ),
    ),
    Failure(
        "recompile-limit",
        "torch.compile gave up on a function, which now runs eagerly.",
        "fix the shapes, or mark them dynamic; TORCH_LOGS=recompiles says what changes",
        (
            *("torch._dynamo hit config.recompile_limit", "torch._dynamo hit config.cache_size"),
            "torch._dynamo hit config.accumulated_",
        ),
        role="warning",
    ),
    Failure(
        "slow-path",
        "A model runs without its fast kernels.",
        "install the CUDA extension that it names, such as flash-linear-attention or causal-conv1d",
        (
            *("The fast path is not available", "falling back to its reference PyTorch impl"),
            "flex_attention called without torch.compile",
        ),
        role="warning",
    ),
    Failure(
        "tuned-fallback",
        "A tuned part of the bundled trainer failed its check, so slower code runs in its place.",
        "the run is still correct; for its full speed, fix the error that the line names",
        ("using slower reference code in place of",),
        role="warning",
    ),
)
