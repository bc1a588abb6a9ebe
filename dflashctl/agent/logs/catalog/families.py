"""Families of errors, which name an error that no row of `known_errors` does.

Their signatures are broad, and healthy logs print many of them. So they only name a traceback or
a fatal line, and never make a line an error. The first row that matches wins.
"""

from __future__ import annotations

from functools import partial

from .row import Failure

_family = partial(Failure, family=True)

FAMILIES = (
    _family(
        "nccl-error",
        "NCCL or gloo failed, for a reason that the message does not give.",
        "run it with NCCL_DEBUG=INFO and read the first WARN; at start-up, check /dev/shm, "
        "NCCL_SOCKET_IFNAME and NCCL_P2P_DISABLE=1",
        broad=(
            *("NCCL error", "NCCL failure", "NCCL communicator", "NCCL operation", "NCCL WARN"),
            *("ncclInternalError", "ncclSystemError", "ncclUnhandledCudaError", "ncclInvalid"),
            *("ncclCommInitRank", "ncclAllReduce failed", "DistBackendError", "gloo/transport/"),
            *("Gloo connectFullMesh", "ProcessGroupNCCL", "HorovodInternalError"),
        ),
        restart="progress",
    ),
    _family(
        "gpu-library-error",
        "CUDA, cuDNN, cuBLAS or another GPU library reported an error.",
        "run it with CUDA_LAUNCH_BLOCKING=1 to find the call; a full GPU, an index out of range "
        "and mismatched library versions all show this way",
        broad=(
            *("CUDA error", "CUDA runtime error", "CUDA driver error", "CUDA_ERROR_", "cudaError"),
            *("CUDA failure", "CUDA kernel failed", "cuDNN error", "CUDNN_STATUS_", "cuDNN launch"),
            *("cuDNN Frontend error", "cuDNN failed", "cuDNN algorithm", "cuDNN version incompat"),
            *("CUBLAS_STATUS_", "cuBLAS error", "cuBLAS runtime error", "cublasLt ran into"),
            *("CUSOLVER_STATUS_", "CUSPARSE_STATUS_", "CURAND_STATUS_", "cuFFT error"),
            *("Triton Error [", "HIP error", "hipError", "HIPBLAS_STATUS_", "miopenStatus"),
            *("Blas ...launch failed", "DNN library", "Failed to get convolution algorithm"),
            *("unable to find an engine to execute", "NVML_SUCCESS", "nvrtc: error"),
            "AcceleratorError",
        ),
        restart="progress",
    ),
    _family(
        "ddp-misuse",
        "The ranks differ, or the code breaks a rule of distributed training.",
        "give each rank the same model and the same collectives, and start it with a launcher; "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL names the parameter or the call",
        broad=(
            *("DDP expects", "Expected to have finished reduction", "mark a variable ready only"),
            *("marked as ready twice", "Default process group ...not ...initialized"),
            *("default process group twice", "using env:// rendezvous", "find_unused_parameters"),
            *("mismatch between collectives", "Your training graph has changed"),
            *("appears not to match ...in process 0", "'DistributedDataParallel' object has no"),
            *("DistributedDataParallel is not needed", "DistributedDataParallel device_ids"),
            *("KeyError: 'RANK'", "KeyError: 'LOCAL_RANK'", "KeyError: 'WORLD_SIZE'"),
            *("disagreement between rank", "mixed torch.Tensor and DTensor"),
        ),
    ),
    _family(
        "autograd-error",
        "The backward pass cannot run on the graph that the forward pass built.",
        "torch.autograd.set_detect_anomaly(True) shows the forward line; look for an in-place "
        "change, a detached tensor, or a tensor kept from the last step",
        broad=(
            *("modified by an inplace operation", "backward through the graph a second time"),
            *("does not require grad", "used in an in-place operation", "being modified inplace"),
            *("grad can be implicitly created only", "not have been used in the graph"),
            *("CheckpointError", "No gradients provided for any variable"),
            *("Inference tensors cannot be saved", "on Tensor that requires grad"),
        ),
    ),
    _family(
        "device-mismatch",
        "One operation got tensors that are on different devices.",
        "move the inputs, and tensors that the model makes, to the model's device",
        broad=(
            *("to be on the same device", "on the same device as", "found at least two devices"),
            *("Input type (torch.cuda....weight type (torch.Float", "tensor to numpy. Use Tensor"),
            *("Input type (torch.Float...weight type (torch.cuda", "Expected a '...' device type"),
            *("Expected object of ...cuda but got ...cpu", "Cannot copy out of meta tensor"),
            *("must have its parameters and buffers on device", "must be a CUDA tensor"),
            *("cannot be accessed from Triton", "Tensors must be CUDA and dense"),
        ),
    ),
    _family(
        "dtype-mismatch",
        "An operation got a tensor of a number type that it cannot take.",
        "cast the inputs to the model's dtype, or run under autocast; labels and indexes are long",
        broad=(
            *("expected scalar type", "the same dtype", "Found dtype ...but expected"),
            *("not implemented for '", "Input type ...should be the same", "expected dtype"),
            *("can't be cast to the desired output type", "Attempting to unscale FP16"),
            *("only support fp16 and bf16", "to have one of the following scalar types"),
            *("Expected object of scalar type", "unsupported ScalarType", "dtypes match"),
        ),
    ),
    _family(
        "shape-mismatch",
        "Tensors, or a model and its weights, have shapes or names that do not fit.",
        "compare the shapes in the message with the model's config and the batch",
        broad=(
            *("size mismatch", "shapes cannot be multiplied", "must match the size of tensor"),
            *("must match the existing size", "is invalid for input of size", "shape mismatch"),
            *("Sizes of tensors must match", "expects each tensor to be equal size"),
            *("in loading state_dict", "Dimension out of range", "to match target batch_size"),
            *("to have ...channels, but got", "Incompatible shapes", "Shapes ...are incompatible"),
            *("could not be broadcast", "could not broadcast", "cannot reshape"),
            *("Dimensions must be equal", "must be the same as input size", "shape of the mask"),
            *("match the broadcast shape", "Expected ...D input", "is incompatible with the layer"),
            *("Trying to set a tensor of shape", "doesn't match the size of optimizer's group"),
            *("number of dimensions", "Expected ...-dimensional input"),
        ),
    ),
    _family(
        "missing-module",
        "A Python package that the job imports is not installed.",
        "install it into the job's Python, or add it to `files` if it is yours",
        broad=(
            *("No module named", "ModuleNotFoundError", "PackageNotFoundError"),
            *("DistributionNotFound", "not found in your environment", "ImportError: ...install"),
            "Error locating target",
        ),
    ),
    _family(
        "version-mismatch",
        "Code calls a function or a name that does not exist in that form.",
        "if the call is in a library, install the versions that belong together (`pip check`); "
        "if it is yours, correct it",
        broad=(
            *("cannot import name", "unexpected keyword argument", "takes ...positional argument"),
            *("required positional argument", "required keyword-only argument"),
            *("got multiple values for", "module '...' has no attribute", "binary incompatibility"),
            *("compiled using NumPy 1", "is required for a normal functioning", "GLIBCXX_"),
            *("GLIBC_...not found", "Descriptors cannot", "VersionConflict", "Please upgrade"),
            *("incompatible function arguments", "was removed in ", "incompatible version"),
            *("require users to upgrade", "did not match any variant of untagged enum"),
        ),
    ),
    _family(
        "bad-arguments",
        "The program refused its arguments or its config.",
        "correct the argument that it names; the job's own arguments go after `--`",
        broad=(
            *(".py: error: ", "unrecognized arguments", "arguments are required", "invalid choice"),
            *("error: argument ", "not used by the HfArgumentParser", "No such option"),
            *("Missing option", "Could not override '", "ConfigAttributeError", "ConfigKeyError"),
            *("MissingMandatoryValue", "MissingConfigException", "flags parsing error"),
            *("Unknown command line flag", "Could not consume arg", "MisconfigurationException"),
            *("ArgumentError: argument", "validation error for ", "validation errors for "),
            *("Cannot find primary config", "Error merging override", "Error parsing override"),
        ),
    ),
    _family(
        "permission-denied",
        "The job may not read, write or run a file.",
        "check the owner and the mode of the path that it names, and how its disk is mounted; in "
        "an unprivileged container, only the Proxmox host can chown what `nobody` seems to own",
        broad=("Permission denied", "PermissionError", "Read-only file system", "not permitted"),
    ),
    _family(
        "too-many-files",
        "The job reached its limit on open files.",
        "use fewer data workers, close what the job opens, or raise the hard limit of `ulimit -n` "
        "(for a container: `lxc.prlimit.nofile` in its Proxmox config)",
        broad=("Too many open files", "received 0 items of ancdata"),
        restart="progress",
    ),
    _family(
        "missing-file",
        "A file, a folder or a program that the job needs is not there, or is not of that kind.",
        "check the path on the host: a relative one starts in the tag's folder, and what git "
        "ignores is not deployed",
        broad=(
            *("No such file", "FileNotFoundError", "NotADirectoryError", "IsADirectoryError"),
            *("file ...does not exist", "path ...does not exist", "directory ...does not exist"),
            *("file not found", "no file named", "command not found", "can't open file"),
            *("Failed to find any matching files", "Can't find a valid checkpoint"),
        ),
    ),
    _family(
        "io-error",
        "A disk or a network file system failed to read or write.",
        "check the mount of the path that it names, and `dmesg` (for a container: on the Proxmox "
        "host)",
        broad=("Input/output error", "Stale file handle", "Transport endpoint is not connected"),
        restart="progress",
    ),
    _family(
        "connection-failed",
        "A host name was not resolved, or a connection failed or timed out.",
        "check that the host can resolve and reach the address; for a rendezvous, that the first "
        "rank is up and its name is in /etc/hosts",
        broad=(
            *("Connection refused", "Connection reset", "Connection timed out", "ConnectionError"),
            *("Connection aborted", "Connection closed", "Name or service not known", "gaierror"),
            *("failure in name resolution", "Network is unreachable", "No route to host"),
            *("Max retries exceeded", "ReadTimeout", "Read timed out", "ConnectTimeout"),
            *("connect() timed out", "Socket Timeout", "The client socket has", "DistStoreError"),
            *("DistNetworkError", "RendezvousTimeoutError", "SSLError", "URLError", "ConnectError"),
            *("RemoteDisconnected", "IncompleteRead", "ChunkedEncodingError", "Server Error: "),
            *("Too Many Requests", "failed to connect", "Could not connect", "CommError"),
            "DEADLINE_EXCEEDED",
        ),
        restart="progress",
    ),
    _family(
        "compile-failed",
        "torch.compile, Triton or a just-in-time build could not compile the code.",
        "run it without compiling to see whether the code itself works; TORCH_LOGS=+dynamo "
        "gives details",
        broad=(
            *("BackendCompilerFailed", "InductorError", "torch._dynamo.exc.", "CompilationError"),
            *("torch._inductor.exc.", "Error building extension", "PassManager::run failed"),
            *("ptxas fatal", "nvcc fatal", "ninja: build stopped"),
        ),
    ),
    _family(
        "bad-data",
        "A file or a record of the data cannot be decoded, or the data is empty.",
        "find the record with num_workers=0, and repair or remove it",
        broad=(
            *("UnicodeDecodeError", "JSONDecodeError", "UnidentifiedImageError", "ArrowInvalid"),
            *("image file is truncated", "DatasetGenerationError", "corrupted record"),
            *("num_samples should be a positive integer", "Error tokenizing data", "BadGzipFile"),
        ),
        restart="progress",
    ),
    _family(
        "terminated",
        "A process was told to end, by SIGTERM, SIGINT or SIGHUP. Shown only if nothing else is.",
        "find what sent the signal: a person, a time limit, a closed terminal or a shutdown",
        broad=("SignalException", "CANCELLED AT "),
        restart="progress",
        role="follows",
        secondary=True,
    ),
    _family(
        "worker-died",
        "A launcher or a pool says that one of its processes died. Shown only if nothing else is.",
        "the cause is in that process's own output, above this line or in its own log; if it "
        "printed nothing, look for an OOM kill in `dmesg` (for a container: on the Proxmox host)",
        broad=(
            *("ChildFailedError", "ProcessExitedException", "BrokenProcessPool", "worker died"),
            *("worker ...exited unexpectedly", "actor died", "ActorDiedError", "RayActorError"),
            *("WorkerCrashedError", "process ...was aborted", "has abruptly died", "MPI_ABORT"),
            *("died unexpectedly", "TerminatedWorkerError", "EngineDeadError", "BAD TERMINATION"),
        ),
        restart="progress",
        role="follows",
        secondary=True,
    ),
)
