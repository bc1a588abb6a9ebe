"""The tuned CUDA path. Each part stands in for plain code, which stays as its reference."""
