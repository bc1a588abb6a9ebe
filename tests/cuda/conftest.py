"""These tests run on the mock CUDA runtime, which scripts/test-cuda starts them on."""

import gc
import os

import pytest
import torch

if "MOCK_CUDA_CARD" not in os.environ:
    raise pytest.UsageError("run the tests in tests/cuda with scripts/test-cuda")

from tests.mock_cuda import counters


@pytest.fixture(autouse=True)
def idle_gpus():
    """No test inherits another's tensors, unfinished work or counts."""
    gc.collect()
    for gpu in counters.contexts():
        torch.cuda.synchronize(gpu)
    torch.cuda.empty_cache()
    counters.take()
