"""A stand-in for CUDA's runtime, its driver and cuBLAS, on which real torch runs its CUDA path.

torch's allocator, its choice of kernels, autograd's threads, Inductor, Triton and ptxas all run.
Kernels are counted and never run, so a value that is read back is made up: false, or 1.
"""
