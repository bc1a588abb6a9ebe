"""The checks that scripts/gpu-check runs on a real GPU, with random weights and no network."""
