"""A training run: its plan, state, threads, steps and metrics."""
